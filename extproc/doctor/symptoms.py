"""What a running sidecar's metrics say is wrong with it. Each of these has an alert too."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from extproc.doctor.findings import Finding, not_checked, problem, warning

# A replica that has just joined, or a request that has just ended, looks like a fault for a moment.
SECOND_LOOK_SECONDS = 2
MAX_STALLED_SECONDS = 60
MAX_UNWRITTEN_ROWS = 50_000
MAX_STALE_SECONDS = 180
# Envoy learns of a new pod a little after we do, so a few picks are always ignored.
USUAL_IGNORED_PICKS = 10
USUAL_IGNORED_SHARE = 0.01
# A few clients always hang up.
USUAL_ESTIMATED_TOKENS = 100_000
USUAL_ESTIMATED_SHARE = 0.1


class Metrics:
    """One reading of a /metrics page. Raises ValueError if the page is something else."""

    def __init__(self, page: str) -> None:
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                self._samples[sample.name].append(sample)

    def has(self, name: str) -> bool:
        return bool(self._samples[name])

    def total(self, name: str, **labels: str) -> float:
        return sum(sample.value for sample in self._samples[name] if labels.items() <= sample.labels.items())

    def is_zero(self, name: str) -> bool:
        """False also for a series that is absent, as those of a part that is not in use are."""
        return self.has(name) and not self.total(name)

    def labels_above(self, name: str, label: str, threshold: float = 0) -> str:
        """That label's values in the series above the threshold, as a list to print."""
        return ", ".join(
            sorted({each.labels[label] for each in self._samples[name] if each.value > threshold})
        )


async def ask_sidecar(
    subject: str, read_page: Callable[[], Awaitable[str]], ready_replicas: int = 1
) -> list[Finding]:
    """Examines one running sidecar. `read_page` gives its /metrics, or raises OSError."""

    async def look() -> list[Finding]:
        metrics = Metrics(await read_page())
        if not metrics.has("extproc_open_requests"):
            raise ValueError
        return list(symptoms(subject, metrics, ready_replicas))

    try:
        found = await look()
        if any(each.verdict == "problem" for each in found):
            await asyncio.sleep(SECOND_LOOK_SECONDS)
            found = await look()
    except OSError as error:
        return [not_checked(subject, f"Its running state: {error}")]
    except ValueError:
        return [not_checked(subject, "Its running state: what answers at /metrics is not the sidecar.")]
    return found or [Finding("ok", subject, "It is running, and reports nothing wrong.")]


def symptoms(subject: str, metrics: Metrics, ready_replicas: int = 1) -> Iterator[Finding]:
    yield from _losing_usage(subject, metrics)
    yield from _alone(subject, metrics, ready_replicas)
    yield from _ignored(subject, metrics)
    yield from _out_of_date(subject, metrics)


def _losing_usage(subject: str, metrics: Metrics) -> Iterator[Finding]:
    if metrics.is_zero("extproc_database_up"):
        text = "Its database takes no writes. Usage waits in memory, so do not restart it."
        yield problem(subject, text, _runbook("Its log names the cause", "ExtprocDatabaseDown"))
    elif (
        metrics.total("extproc_ledger_stalled_seconds") > MAX_STALLED_SECONDS
        or metrics.total("extproc_ledger_unwritten_rows") > MAX_UNWRITTEN_ROWS
    ):
        text = "Usage is piling up in its memory, so do not restart it."
        yield problem(subject, text, _runbook("Look for a lock or a slow database", "ExtprocLedgerStalled"))
    if dropped := metrics.total("extproc_ledger_dropped_requests_total"):
        text = f"Since it started, {dropped:,.0f} requests are missing from the ledger."
        yield problem(subject, text, _runbook("Bill them from its log", "ExtprocLedgerLosingUsage"))
    if metrics.total("extproc_ledger_gaps_total"):
        text = "Since it started, the database has lost usage that it had stored."
        yield problem(subject, text, _runbook("Bill it from the log", "ExtprocLedgerGap"))
    if metrics.total("extproc_database_free_bytes") < 1.5 * metrics.total("extproc_database_reserve_bytes"):
        text = "Its volume is nearly full. Uploads stop first, and then the ledger."
        yield problem(subject, text, _runbook("Enlarge it", "ExtprocVolumeNearlyFull"))
    if stages := metrics.labels_above("extproc_internal_faults_total", "stage"):
        text = f"Since it started, it has hit bugs in: {stages}. Requests may have gone uncounted."
        yield warning(subject, text, _runbook("Report the log's traceback", "ExtprocInternalFaults"))
    tokens = metrics.total("extproc_tokens_total", type="input")
    estimated = metrics.total("extproc_tokens_total", type="input", source="estimated")
    if estimated > max(USUAL_ESTIMATED_TOKENS, USUAL_ESTIMATED_SHARE * tokens):
        text = f"Since it started, {estimated / tokens:.0%} of the input tokens that it billed are estimates."
        yield warning(subject, text, _runbook("Find why replies lack counts", "ExtprocUsageEstimated"))
    if gaps := metrics.labels_above("extproc_billing_gaps", "subject"):
        text = f"A price or a limit does not do what it seems to, for: {gaps}."
        yield problem(subject, text, _runbook("Its log's `billing gap` lines say how", "ExtprocBillingGap"))


def _alone(subject: str, metrics: Metrics, ready_replicas: int) -> Iterator[Finding]:
    seen = int(metrics.total("extproc_replicas"))
    heard = int(metrics.total("extproc_peers_in_step"))
    if metrics.is_zero("extproc_valkey_up"):
        text = "Valkey is unreachable or refuses its password, so it routes and limits by itself."
        yield problem(subject, text, _runbook("Its log names the cause", "ExtprocValkeyDown"))
    elif heard < seen - 1:
        text = (
            f"It hears {heard} of the {seen - 1} other replicas, so it routes without knowing their requests."
        )
        fix = _runbook("Let Valkey's user publish and subscribe on `extproc:*`", "ExtprocPeersUnheard")
        yield problem(subject, text, fix)
    elif max(seen, 1) < ready_replicas:
        text = (
            f"{ready_replicas} replicas are ready but it knows of {max(seen, 1)}, so limits are not shared."
        )
        yield problem(subject, text, _runbook("Give all the same `valkey`", "ExtprocReplicasApart"))
    elif metrics.total("extproc_ledger_other_writers"):
        text = "Another process writes its ledger with no Valkey between them, so limits are loose."
        yield warning(subject, text, _runbook("Stop it, or set `valkey`", "ExtprocLimitsNotShared"))


def _ignored(subject: str, metrics: Metrics) -> Iterator[Finding]:
    ignored = metrics.total("extproc_picks_ignored_total")
    if ignored > max(USUAL_IGNORED_PICKS, USUAL_IGNORED_SHARE * metrics.total("extproc_requests_total")):
        text = f"Since it started, Envoy has ignored {ignored:,.0f} of its picks."
        fix = _runbook("Check the route's endpoint override and routingType", "ExtprocPicksIgnored")
        yield problem(subject, text, fix)
    if pools := metrics.labels_above("extproc_endpoint_busy_unseen", "pool"):
        text = f"Pods of {pools} are running requests that it has not seen, and so cannot bill."
        yield warning(subject, text, _runbook("Find the route or the client", "ExtprocTrafficUnseen"))


def _out_of_date(subject: str, metrics: Metrics) -> Iterator[Finding]:
    if metrics.is_zero("extproc_config_valid"):
        text = "It has refused its new config and runs on the old one."
        yield problem(subject, text, _runbook("Its log names the key", "ExtprocConfigInvalid"))
    if metrics.total("extproc_limits_restoring"):
        text = "It cannot read earlier usage from the ledger, so it cannot enforce some limits."
        yield problem(subject, text, _runbook("Check the database", "ExtprocLimitsNotRestored"))
    if pools := metrics.labels_above("extproc_discovery_staleness_seconds", "pool", MAX_STALE_SECONDS):
        text = f"It has had no news of the pods of {pools} for minutes."
        yield problem(subject, text, _runbook("Its log names the cause", "ExtprocDiscoveryStale"))


def _runbook(advice: str, alert: str) -> str:
    return f"{advice}. See {alert} in the runbook."
