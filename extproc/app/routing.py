"""Wires the probes and routing's timers."""

import asyncio
from collections.abc import Callable

from extproc.app.parts import Parts
from extproc.fleet.probes import Prober

ADMISSION_TICK_SECONDS = 0.025
REVIEW_SECONDS = 1


async def attach(parts: Parts) -> None:
    fleet, router = parts.gateway.fleet, parts.gateway.router
    prober = Prober(parts.config, fleet, parts.http, router.is_busy, router.observe)
    parts.spawn(prober.run)
    parts.readiness.append(
        lambda: "" if all(endpoint.probed for endpoint in fleet.endpoints) else "endpoints are being probed"
    )
    if parts.cluster:
        from extproc.app import sharing  # one replica need not import a Valkey client

        sharing.attach(parts, parts.cluster, prober)
    _every(parts, ADMISSION_TICK_SECONDS, parts.gateway.admission.tick)
    _every(parts, REVIEW_SECONDS, router.books.review)


def _every(parts: Parts, seconds: float, job: Callable[[], None]) -> None:
    async def repeat() -> None:
        while True:
            await asyncio.sleep(seconds)
            job()

    parts.spawn(repeat)
