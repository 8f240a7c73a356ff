"""Wires what reads each outcome."""

from functools import partial

from extproc.app import limits
from extproc.app.parts import Parts
from extproc.usage.access_log import log_request
from extproc.usage.metrics import UsageMetrics


async def attach(parts: Parts) -> None:
    await limits.attach(parts)
    parts.gateway.on_settled += [
        UsageMetrics(parts.metrics, parts.labels).record,
        partial(log_request, parts.config),
    ]
