"""The sidecar's metrics about itself."""

import asyncio
import time

from prometheus_client import Histogram, ProcessCollector

from extproc.app.context import AppContext
from extproc.envoy.body_budget import BodyBudget
from extproc.telemetry import LogWriter, export, export_value

LAG_SAMPLE_SECONDS = 0.05
_LAG_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 5)


def add_self_metrics(context: AppContext, logs: LogWriter, budget: BodyBudget) -> None:
    registry = context.metrics
    ProcessCollector(registry=registry)
    help = "Requests that have not settled."
    export_value(registry, "extproc_open_requests", help, lambda: context.outcomes.open_requests)
    help = "Large request bodies in memory."
    export_value(registry, "extproc_buffered_request_bytes", help, lambda: budget.reserved_bytes)
    help = "Lines lost to a slow reader of the log."
    export_value(registry, "extproc_log_lines_dropped_total", help, lambda: logs.dropped)
    help = "0 while the config file has a bad edit."
    export_value(registry, "extproc_config_valid", help, lambda: context.config.last_reload_ok)
    export(
        registry,
        "extproc_parse_failures_total",
        "Requests and replies that could not be fully read.",
        ("reason",),
        lambda: [((reason,), count) for reason, count in context.faults.parse_failures.items()],
    )
    export(
        registry,
        "extproc_engine_controls_total",
        "Engine controls that clients sent, and that were dropped or got their request refused.",
        ("control", "action"),
        lambda: list(context.faults.engine_controls.items()),
    )
    export(
        registry,
        "extproc_internal_faults_total",
        "Unexpected errors in the sidecar.",
        ("stage",),
        lambda: [((stage,), count) for stage, count in context.faults.internal.items()],
    )
    lag = Histogram(
        "extproc_event_loop_lag_seconds", "How late a timer fires.", registry=registry, buckets=_LAG_BUCKETS
    )

    async def sample_lag() -> None:
        while True:
            due = time.monotonic() + LAG_SAMPLE_SECONDS
            await asyncio.sleep(LAG_SAMPLE_SECONDS)
            lag.observe(max(0, time.monotonic() - due))

    context.lifecycle.spawn(sample_lag)
