"""Wires the probes and routing's timers."""

import asyncio
from collections.abc import Callable

from extproc.app.context import AppContext
from extproc.fleet.probes import Prober

ADMISSION_TICK_SECONDS = 0.025
REVIEW_SECONDS = 1


async def attach(context: AppContext) -> None:
    fleet, router = context.gateway.fleet, context.gateway.router
    prober = Prober(context.config, fleet, context.http, router.is_busy, router.observe)
    context.spawn(prober.run)
    context.readiness.append(
        lambda: "" if all(endpoint.probed for endpoint in fleet.endpoints) else "endpoints are being probed"
    )
    if context.cluster:
        from extproc.app import sharing  # one replica need not import a Valkey client

        sharing.attach(context, context.cluster, prober)
    _every(context, ADMISSION_TICK_SECONDS, context.gateway.admission.tick)
    _every(context, REVIEW_SECONDS, router.books.review)


def _every(context: AppContext, seconds: float, job: Callable[[], None]) -> None:
    async def repeat() -> None:
        while True:
            await asyncio.sleep(seconds)
            job()

    context.spawn(repeat)
