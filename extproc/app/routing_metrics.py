"""The metrics of endpoints, the queue and picks."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable

from prometheus_client import Histogram

from extproc.app.context import AppContext
from extproc.domain.values import Outcome
from extproc.fleet.endpoint import Endpoint
from extproc.routing.admission import Admission
from extproc.routing.router import Router
from extproc.routing.steering import SteeringWatch
from extproc.telemetry import Samples, export, export_value

_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


def add_routing_metrics(context: AppContext, router: Router, admission: Admission) -> None:
    _export_endpoints(context, router)
    _export_queue(context, admission)
    _export_picks(context)
    help = "Cold turns for which no cache had room, by whether they were confined, held or refused."
    shortages = router.cache_room.shortages
    export(context.metrics, "extproc_cache_shortage_turns_total", help, ("pool", "action"), shortages.items)


def _export_endpoints(context: AppContext, router: Router) -> None:
    fleet = context.fleet
    caches = router.index.caches
    live_tokens = router.load.conversations.live_tokens

    def inflight() -> Samples:
        # A pod's successor may have its address while its last requests finish.
        totals: Tally[tuple[str, str]] = Tally()
        for endpoint, count in router.inflight().items():
            totals[endpoint.pool, endpoint.address] += count
        return totals.items()

    def problems() -> Samples:
        found = {(each.pool, each.address): router.status(each).problem for each in fleet.endpoints}
        return [((*endpoint, problem), 1) for endpoint, problem in found.items() if problem]

    def is_busy_unseen(endpoint: Endpoint) -> bool:
        load = endpoint.fresh_load(router.clock())
        # One request can be many to an engine, so we compare only with none. Metering tracks no endpoint.
        is_busy = bool(load and load.running) and not context.config.current.meter_only
        return is_busy and not router.status(endpoint).requests

    def for_each(name: str, help: str, read: Callable[[Endpoint], float]) -> None:
        def samples() -> Samples:
            return {(each.pool, each.address): read(each) for each in fleet.endpoints}.items()

        export(context.metrics, name, help, ("pool", "endpoint"), samples)

    help = "Requests that this replica has open on an endpoint."
    export(context.metrics, "extproc_inflight_requests", help, ("pool", "endpoint"), inflight)
    for_each(
        "extproc_endpoint_requests",
        "Requests that all replicas have open on an endpoint, as this replica sees it.",
        lambda endpoint: router.status(endpoint).requests,
    )
    for_each(
        "extproc_endpoint_busy_unseen",
        "1 while an endpoint's engine runs requests though no replica has one open on it.",
        is_busy_unseen,
    )
    for_each(
        "extproc_endpoint_full",
        "1 while an endpoint's engine queues requests or turns them away, or is at the configured cap.",
        lambda endpoint: router.status(endpoint).full,
    )
    for_each(
        "extproc_endpoint_out",
        "1 while an endpoint is ejected, unreachable or silent, and gets only what no other can take.",
        lambda endpoint: router.status(endpoint).is_out,
    )
    for_each(
        "extproc_endpoint_ejected",
        "1 while an endpoint is ejected for failing.",
        lambda endpoint: router.status(endpoint).health == "ejected",
    )
    for_each(
        "extproc_endpoint_ejections_total",
        "Times that an endpoint was ejected for failing.",
        lambda endpoint: router.status(endpoint).ejections,
    )
    for_each(
        "extproc_endpoint_turned_away_total",
        "Requests that an endpoint answered with 429 or, when full, 503, or that Envoy retried elsewhere.",
        lambda endpoint: router.status(endpoint).turned_away,
    )
    for_each(
        "extproc_endpoint_cache_tokens",
        "The size of an endpoint's prefix cache: its engine's figure, corrected by the hits that it reports.",
        lambda endpoint: sum(caches[each.server].size.tokens for each in endpoint.ranks or [endpoint]),
    )
    for_each(
        "extproc_endpoint_conversation_tokens",
        "The tokens of an endpoint's live conversations, through all replicas.",
        lambda endpoint: sum(live_tokens(each.server) for each in endpoint.ranks or [endpoint]),
    )
    help = "1 for the reason that an endpoint is out or gets few requests. A sound one has no series."
    export(context.metrics, "extproc_endpoint_problem", help, ("pool", "endpoint", "reason"), problems)
    for_each(
        "extproc_endpoint_load_known",
        "1 while there is a fresh reading of a known engine's metrics from an endpoint.",
        lambda endpoint: endpoint.fresh_load(router.clock()) is not None,
    )


def _export_queue(context: AppContext, admission: Admission) -> None:
    registry = context.metrics
    help = "Live requests waiting in this replica because no endpoint for them has room."
    export_value(registry, "extproc_queued_requests", help, lambda: admission.queued)
    export_value(
        registry, "extproc_queued_bytes", "The bodies of those requests.", lambda: admission.queued_bytes
    )
    help = "Requests past a bound of the queue (count, bytes or time), sent anyway or rejected."
    export(registry, "extproc_queue_overflows_total", help, ("bound", "action"), admission.overflows.items)
    help = "How long live requests waited in the queue, of those that did."
    waits = Histogram("extproc_queue_wait_seconds", help, registry=registry, buckets=_WAIT_BUCKETS)

    def record(outcome: Outcome) -> None:
        if outcome.queued and not outcome.request.batch:
            waits.observe(outcome.queued)

    context.outcomes.subscribe(record)


def _export_picks(context: AppContext) -> None:
    steering = SteeringWatch()
    help = "Requests that Envoy sent elsewhere than we picked, beyond what its retries explain."
    export_value(context.metrics, "extproc_picks_ignored_total", help, lambda: steering.ignored)
    help = "Prompt tokens found in the server's cache: as routing predicted, and as the server reported."
    hits: defaultdict[tuple[str, str], int] = defaultdict(int)
    export(context.metrics, "extproc_cache_hit_tokens_total", help, ("pool", "source"), hits.items)

    def record_hits(outcome: Outcome) -> None:
        pick, usage = outcome.pick, outcome.usage
        if pick is None or usage is None or not pick.prompt_tokens or outcome.endpoint != pick.endpoint:
            return
        matched = (pick.split if pick.split and pick.split.result == "ok" else pick).matched_tokens
        # The pick counted estimated tokens, so its share is applied to the real count.
        hits[pick.pool, "predicted"] += round(usage.input * matched / pick.prompt_tokens)
        if usage.cached_input is not None:
            hits[pick.pool, "reported"] += usage.cached_input

    context.outcomes.subscribe(steering.record)
    context.outcomes.subscribe(record_hits)
