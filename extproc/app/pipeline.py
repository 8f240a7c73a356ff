"""Wires the request path."""

from extproc.app.context import AppContext
from extproc.exchange.billing import Billing
from extproc.exchange.pipeline import RequestPipeline
from extproc.exchange.resolver import Resolver
from extproc.routing.admission import Admission
from extproc.routing.router import Router
from extproc.usage.limits import Limiter


def build_pipeline(
    context: AppContext, limiter: Limiter, router: Router, admission: Admission
) -> RequestPipeline:
    return RequestPipeline(
        config=context.config,
        tenants=context.tenants,
        fleet=context.fleet,
        catalog=context.catalog,
        resolver=Resolver(context.config, context.fleet, context.catalog, router.responses),
        billing=Billing(context.config, context.catalog),
        limiter=limiter,
        router=router,
        admission=admission,
        outcomes=context.outcomes,
        faults=context.faults,
    )
