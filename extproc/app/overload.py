"""Samples the event loop's lag, for its histogram and for the guard against overload."""

import asyncio
import time

from prometheus_client import Histogram

from extproc.app.context import AppContext
from extproc.envoy.service import ProcessorServer
from extproc.exchange.overload import OverloadGuard
from extproc.telemetry import Samples, export, export_value

LAG_SAMPLE_SECONDS = 0.05
_LAG_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 5)


def add_lag_sampling(context: AppContext, guard: OverloadGuard, processor: ProcessorServer) -> None:
    registry = context.metrics
    lags = Histogram(
        "extproc_event_loop_lag_seconds",
        "How long work waits its turn.",
        registry=registry,
        buckets=_LAG_BUCKETS,
    )

    async def sample_lag() -> None:
        while True:
            started_at = time.monotonic()
            cpu_at_start = time.process_time()
            await asyncio.sleep(LAG_SAMPLE_SECONDS)
            lag = max(0, time.monotonic() - started_at - LAG_SAMPLE_SECONDS)
            lag += await processor.measure_wait()
            elapsed = time.monotonic() - started_at
            lags.observe(lag)
            guard.note_sample(lag, elapsed, time.process_time() - cpu_at_start)

    def shed_by_priority() -> Samples:
        return [((priority,), count) for priority, count in guard.shed_by_priority.items()]

    context.lifecycle.spawn(sample_lag)
    help = "1 while the replica has lacked CPU for some seconds."
    export_value(registry, "extproc_short_of_cpu", help, lambda: guard.is_short_of_cpu)
    help = "Streams whose server was asked to put several tokens in a chunk."
    export_value(
        registry, "extproc_larger_chunk_streams_total", help, lambda: guard.streams_with_larger_chunks
    )
    help = "Requests refused for lack of CPU."
    export(registry, "extproc_shed_requests_total", help, ("priority",), shed_by_priority)
