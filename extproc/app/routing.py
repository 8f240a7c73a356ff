"""Builds the router, its queue and the probes."""

import asyncio

from extproc.app.context import AppContext
from extproc.app.routing_metrics import add_routing_metrics
from extproc.fleet.canary import CanarySender
from extproc.fleet.probes import Prober
from extproc.routing.admission import Admission
from extproc.routing.replication.interface import NO_REPLICATION
from extproc.routing.router import Router

ADMISSION_TICK_SECONDS = 0.025
ROUTER_TICK_SECONDS = 1


def build_routing(context: AppContext) -> tuple[Router, Admission]:
    fleet = context.fleet
    if context.cluster:
        from extproc.app.replication import build_replicated_router  # one replica needs no Valkey client

        router, prober = build_replicated_router(context, context.cluster)
    else:
        router = Router(context.config, fleet)
        prober = Prober(context.config, fleet, context.http, router, NO_REPLICATION)
    admission = _build_admission(context, router)
    context.lifecycle.spawn(prober.run)
    context.lifecycle.spawn(CanarySender(context.config, context.http, router.watchdog).run)
    context.lifecycle.add_readiness_check(
        lambda: "" if all(endpoint.probed for endpoint in fleet.endpoints) else "endpoints are being probed"
    )
    context.lifecycle.every(ROUTER_TICK_SECONDS, router.tick)
    add_routing_metrics(context, router, admission)
    return router, admission


def _build_admission(context: AppContext, router: Router) -> Admission:
    was_queued = asyncio.Event()
    admission = Admission(context.config, router, was_queued.set)

    async def tick_while_any_waits() -> None:
        while True:
            while admission.has_tickets:
                await asyncio.sleep(ADMISSION_TICK_SECONDS)
                admission.tick()
            was_queued.clear()
            await was_queued.wait()

    context.lifecycle.spawn(tick_while_any_waits)
    return admission
