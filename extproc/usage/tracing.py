"""One OpenTelemetry span for each request, by the GenAI conventions. Imported only when tracing is on."""

import os
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from extproc.config.tuning import Tracing
from extproc.domain.address import split_address
from extproc.domain.values import Outcome
from extproc.formats.apis import DIALECTS

EXPORT_SECONDS = 2
_PARAMETERS = {
    **{
        name: name
        for name in ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")
    },
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    "n": "choice.count",
}


class Spans:
    """Makes a span of each outcome. The SDK's thread sends them, from a bounded queue."""

    def __init__(self, settings: Tracing) -> None:
        url = settings.endpoint
        if url and not urlsplit(url).path.strip("/"):
            url = url.rstrip("/") + "/v1/traces"
        name = (
            {}
            if OTELResourceDetector().detect().attributes.get("service.name")
            else {"service.name": "llm-extproc"}
        )
        sampler = (
            None if "OTEL_TRACES_SAMPLER" in os.environ else ParentBasedTraceIdRatio(settings.sample_ratio)
        )
        self._provider = TracerProvider(sampler, Resource.create(name), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=EXPORT_SECONDS)))
        self._tracer = self._provider.get_tracer("extproc")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, outcome: Outcome) -> None:
        request = outcome.request
        parent = self._propagator.extract(
            {"traceparent": request.traceparent, "tracestate": request.tracestate}
        )
        operation = "chat" if request.operation == "responses" else request.operation
        start = int(request.received_at * 1e9)
        name = f"{operation} {request.model}".strip()
        span = self._tracer.start_span(name, parent, SpanKind.CLIENT, start_time=start)
        if span.is_recording():
            span.set_attributes(_attributes(outcome, operation))
            if outcome.result != "ok":
                span.set_status(StatusCode.ERROR)
        span.end(start + int(outcome.duration * 1e9))

    def close(self) -> None:
        self._provider.shutdown()


def _attributes(outcome: Outcome, operation: str) -> dict[str, Any]:
    request = outcome.request
    usage = outcome.usage
    pick = outcome.pick
    host, port = split_address(outcome.endpoint) if outcome.endpoint else (None, None)
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": DIALECTS[request.dialect].vendor,
        "gen_ai.request.model": request.model,
        "gen_ai.request.stream": request.stream,
        "gen_ai.response.id": outcome.response_id,
        "gen_ai.response.model": outcome.model,
        "gen_ai.response.finish_reasons": outcome.finish_reasons,
        "gen_ai.response.time_to_first_chunk": outcome.first_token,
        "gen_ai.usage.input_tokens": usage and usage.input,
        "gen_ai.usage.output_tokens": usage and usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage and usage.cached_input,
        "gen_ai.usage.reasoning.output_tokens": usage and usage.reasoning,
        "server.address": host,
        "server.port": port,
        "http.response.status_code": outcome.status,
        "error.type": outcome.error_code,
        "extproc.request.id": request.id,
        "extproc.tenant": request.tenant,
        "extproc.outcome": outcome.result,
        "extproc.pool": outcome.pool,
        "extproc.pick.reason": pick and pick.reason,
        "extproc.queued_seconds": outcome.queued,
        "extproc.usage.source": usage and usage.source,
    }
    for name in request.parameters.keys() & _PARAMETERS:
        attributes[f"gen_ai.request.{_PARAMETERS[name]}"] = request.parameters[name]
    return {name: value for name, value in attributes.items() if value not in (None, "", ())}
