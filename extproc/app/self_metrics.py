"""The sidecar's metrics about itself."""

import asyncio
import time

from prometheus_client import Histogram, ProcessCollector

from extproc.app.context import AppContext
from extproc.telemetry import LogWriter, export, export_value

LAG_SAMPLE_SECONDS = 0.05
_LAG_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 5)


def attach(context: AppContext, logs: LogWriter) -> None:
    registry, gateway = context.metrics, context.gateway
    ProcessCollector(registry=registry)
    for name, help, read in (
        ("extproc_open_requests", "Requests that have not settled.", lambda: gateway.open_exchanges),
        ("extproc_buffered_request_bytes", "Large request bodies in memory.", lambda: gateway.buffered_bytes),
        ("extproc_log_lines_dropped_total", "Lines lost to a slow reader of the log.", lambda: logs.dropped),
        (
            "extproc_config_valid",
            "0 while the config file has a bad edit.",
            lambda: context.config.last_reload_ok,
        ),
    ):
        export_value(registry, name, help, read)
    export(
        registry,
        "extproc_parse_failures_total",
        "Requests and replies that could not be fully read.",
        ("reason",),
        lambda: [((reason,), count) for reason, count in gateway.parse_failures.items()],
    )
    export(
        registry,
        "extproc_internal_faults_total",
        "Unexpected errors in the sidecar.",
        ("stage",),
        lambda: [((stage,), count) for stage, count in gateway.faults.items()],
    )
    lag = Histogram(
        "extproc_event_loop_lag_seconds", "How late a timer fires.", registry=registry, buckets=_LAG_BUCKETS
    )

    async def sample_lag() -> None:
        while True:
            due = time.monotonic() + LAG_SAMPLE_SECONDS
            await asyncio.sleep(LAG_SAMPLE_SECONDS)
            lag.observe(max(0, time.monotonic() - due))

    context.spawn(sample_lag)
