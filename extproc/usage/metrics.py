"""The metrics that are billed from, and OpenTelemetry's GenAI histograms."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Histogram

from extproc.domain.values import NANOS_PER_UNIT, Outcome
from extproc.formats.apis import DIALECTS
from extproc.telemetry import export
from extproc.usage.labels import Labels

_GEN_AI = ("gen_ai_operation_name", "gen_ai_request_model", "gen_ai_response_model")
# The buckets that OpenTelemetry advises. Those for duration go on doubling, since generations run long.
_TOKEN_BUCKETS = [4**power for power in range(14)]
_DURATION_BUCKETS = [0.01 * 2**power for power in range(17)]
_FIRST_TOKEN_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_PER_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_RATIO_BUCKETS = (0.25, 0.5, 0.75, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)
# A few tokens are a large share of a shorter prompt, and matter to nobody.
_MIN_TOKENS_FOR_RATIO = 100


class UsageMetrics:
    """Counts each outcome in Prometheus metrics."""

    def __init__(self, registry: CollectorRegistry, labels: Labels) -> None:
        self._labels = labels

        # Totals by label values. The library's own counters take a lock for each update.
        def counter(name: str, help: str, *more_labels: str) -> defaultdict[tuple[str, ...], float]:
            totals: defaultdict[tuple[str, ...], float] = defaultdict(float)
            export(registry, name, help, ("model", "tenant", *more_labels), totals.items)
            return totals

        # Gives the series for some label values, cached because `labels` is most of an update's cost.
        def histogram(name: str, help: str, buckets: Sequence[float], *more: str) -> Callable[..., Histogram]:
            return cache(Histogram(name, help, (*_GEN_AI, *more), registry=registry, buckets=buckets).labels)

        self._requests = counter("extproc_requests_total", "Settled requests.", "operation", "outcome")
        self._tokens = counter(
            "extproc_tokens_total",
            "Tokens. input includes cached_input, and output includes reasoning.",
            "type",
            "source",
        )
        self._audio = counter("extproc_audio_seconds_total", "Seconds of uploaded audio.", "source")
        self._cost = counter("extproc_cost_total", "Priced usage, in units of the configured currency.")
        self._estimate_ratio = cache(
            Histogram(
                "extproc_input_estimate_ratio",
                "A prompt's estimated tokens divided by those that its server reported.",
                ("model",),
                registry=registry,
                buckets=_RATIO_BUCKETS,
            ).labels
        )
        self._token_usage = histogram(
            "gen_ai_client_token_usage", "Tokens in one request.", _TOKEN_BUCKETS, "gen_ai_token_type"
        )
        self._duration = histogram(
            "gen_ai_server_request_duration_seconds", "Arrival to last byte.", _DURATION_BUCKETS, "error_type"
        )
        self._first_token = histogram(
            "gen_ai_server_time_to_first_token_seconds",
            "Arrival to a stream's first text.",
            (*_FIRST_TOKEN_BUCKETS, 20, 40, 80),
        )
        self._per_token = histogram(
            "gen_ai_server_time_per_output_token_seconds",
            "Mean time for each token of a stream after its first.",
            _PER_TOKEN_BUCKETS,
        )

    def record(self, outcome: Outcome) -> None:
        request = outcome.request
        usage = outcome.usage
        labels = self._labels
        served = usage is not None and outcome.status < 300
        model = labels.model(outcome.model, served)
        tenant = labels.tenant(request.tenant)
        self._requests[model, tenant, request.operation, outcome.result] += 1

        requested = labels.model(request.model, served) if request.model != outcome.model else model
        gen_ai = (request.operation, requested, model)
        error = labels.error(outcome.error_code) if outcome.error_code else ""
        self._duration(*gen_ai, error).observe(outcome.duration)
        if usage is None:
            return

        counts = {
            "input": usage.input,
            "output": usage.output,
            "cached_input": usage.cached_input,
            "reasoning": usage.reasoning,
        }
        for kind, count in counts.items():
            if count is not None:
                self._tokens[model, tenant, kind, usage.source] += count
        if usage.audio_seconds:
            self._audio[model, tenant, usage.source] += usage.audio_seconds
        if outcome.cost:
            self._cost[model, tenant] += outcome.cost / NANOS_PER_UNIT
        if usage.source == "reported" and usage.input >= _MIN_TOKENS_FOR_RATIO and outcome.input_estimate:
            self._estimate_ratio(model).observe(outcome.input_estimate / usage.input)
        self._token_usage(*gen_ai, "input").observe(usage.input)
        if DIALECTS[request.dialect].generates_text:
            self._token_usage(*gen_ai, "output").observe(usage.output)
        if outcome.first_token is not None:
            self._first_token(*gen_ai).observe(outcome.first_token)
            seconds, tokens = outcome.decoding()
            if tokens > 1:  # the convention leaves out the first token
                self._per_token(*gen_ai).observe(seconds / (tokens - 1))
