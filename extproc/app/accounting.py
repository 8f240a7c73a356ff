"""Wires what reads each outcome."""

import asyncio
import os
from functools import partial

import structlog

from extproc.app.context import AppContext
from extproc.app.peers import build_with_peers
from extproc.config import ConfigError
from extproc.telemetry import export_value
from extproc.usage.access_log import log_request
from extproc.usage.metrics import UsageMetrics
from extproc.usage.recorder import Recorder
from extproc.web.requests import RecorderApi

_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def add_outcome_readers(context: AppContext) -> None:
    context.outcomes.subscribe(UsageMetrics(context.metrics, context.labels).record)
    context.outcomes.subscribe(partial(log_request, context.config))
    _add_recorder(context)
    _add_tracing(context)


def _add_recorder(context: AppContext) -> None:
    recorder = Recorder(context.config, context.catalog)
    context.outcomes.subscribe_to_arrivals(recorder.start)
    context.outcomes.subscribe(recorder.settle)
    help = "What the recorder holds, as counted against recorder.maxBytes."
    export_value(context.metrics, "extproc_recorder_bytes", help, lambda: recorder.size)
    replica = context.cluster.replica if context.cluster else ""
    build = partial(
        RecorderApi, context.config, context.catalog, context.tenants, context.outcomes, recorder, replica
    )
    api = build_with_peers(context, "recorder", build)
    context.admin.add_routes(api.routes())


def _add_tracing(context: AppContext) -> None:
    settings = context.config.current.tracing
    switched_off = (
        os.getenv("OTEL_SDK_DISABLED", "").lower() == "true" or os.getenv("OTEL_TRACES_EXPORTER") == "none"
    )
    if switched_off or not (settings.endpoint or any(map(os.getenv, _OTLP_VARIABLES))):
        return
    if settings.endpoint and not settings.endpoint.startswith(("http://", "https://")):
        raise ConfigError("tracing.endpoint must be an OTLP/HTTP URL, such as http://collector:4318")
    try:
        from extproc.usage.tracing import Spans
    except ImportError:
        problem = "tracing needs the `tracing` extra: pip install 'llm-extproc[tracing]'"
        if settings.endpoint:
            raise ConfigError(problem) from None
        # A platform may set the variables for every process that it runs.
        structlog.get_logger().warning(problem)
        return
    spans = Spans(settings)
    context.outcomes.subscribe(spans.record)
    context.lifecycle.at_stop(partial(asyncio.to_thread, spans.close))
