"""Wires what reads each outcome."""

import asyncio
import os
from functools import partial

import structlog

from extproc.app import limits
from extproc.app.parts import Parts
from extproc.config import ConfigError
from extproc.telemetry import export_value
from extproc.usage.access_log import log_request
from extproc.usage.metrics import UsageMetrics
from extproc.usage.recorder import Recorder
from extproc.web.requests import RecorderApi

_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


async def attach(parts: Parts) -> None:
    await limits.attach(parts)
    parts.gateway.on_settled += [
        UsageMetrics(parts.metrics, parts.labels).record,
        partial(log_request, parts.config),
    ]
    _attach_recorder(parts)
    _attach_tracing(parts)


def _attach_recorder(parts: Parts) -> None:
    recorder, cluster = Recorder(parts.config), parts.cluster
    parts.gateway.on_start.append(recorder.start)
    parts.gateway.on_settled.append(recorder.settle)
    help = "What the recorder holds, as counted against recorder.maxBytes."
    export_value(parts.metrics, "extproc_recorder_bytes", help, lambda: recorder.size)
    api = RecorderApi(parts.gateway, recorder, cluster.replica if cluster else "")
    parts.admin.add_routes(api.routes())
    if cluster:
        from extproc.cluster.peers import Peers

        peers = Peers(cluster, "recorder", api.answer_replica)
        api.ask_others = peers.ask
        parts.spawn(peers.run)


def _attach_tracing(parts: Parts) -> None:
    settings, variable = parts.config.current.tracing, os.environ.get
    switched_off = (
        variable("OTEL_SDK_DISABLED", "").lower() == "true" or variable("OTEL_TRACES_EXPORTER") == "none"
    )
    if switched_off or not (settings.endpoint or any(map(variable, _OTLP_VARIABLES))):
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
    parts.gateway.on_settled.append(spans.record)
    parts.stack.push_async_callback(asyncio.to_thread, spans.close)
