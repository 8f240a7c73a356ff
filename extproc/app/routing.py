"""Wires the probes and routing's timers."""

from extproc.app.context import AppContext
from extproc.app.routing_metrics import add_routing_metrics
from extproc.fleet.probes import Prober
from extproc.routing.admission import Admission
from extproc.routing.router import Router

ADMISSION_TICK_SECONDS = 0.025
REVIEW_SECONDS = 1


def build_routing(context: AppContext) -> tuple[Router, Admission]:
    fleet = context.fleet
    router = Router(context.config, fleet)
    admission = Admission(context.config, router)
    prober = Prober(context.config, fleet, context.http, router.is_busy, router.observe)
    context.lifecycle.spawn(prober.run)
    context.lifecycle.add_readiness_check(
        lambda: "" if all(endpoint.probed for endpoint in fleet.endpoints) else "endpoints are being probed"
    )
    if context.cluster:
        from extproc.app import sharing  # one replica need not import a Valkey client

        sharing.attach(context, context.cluster, router, prober)
    context.lifecycle.every(ADMISSION_TICK_SECONDS, admission.tick)
    context.lifecycle.every(REVIEW_SECONDS, router.books.review)
    add_routing_metrics(context, router, admission)
    return router, admission
