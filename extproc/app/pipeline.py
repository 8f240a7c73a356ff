"""Wires the request path."""

from functools import partial

from prometheus_client import Counter

from extproc.app.context import AppContext
from extproc.app.splitting import build_splitter
from extproc.domain.values import Outcome
from extproc.exchange.billing import Billing
from extproc.exchange.dispatch import Dispatcher
from extproc.exchange.forwarding import Forwarder
from extproc.exchange.limit_guard import LimitGuard
from extproc.exchange.overload import OverloadGuard
from extproc.exchange.overtime import OvertimeWatch
from extproc.exchange.pipeline import RequestPipeline
from extproc.exchange.recount import Recounter
from extproc.exchange.resolver import Resolver
from extproc.exchange.settler import Settler
from extproc.fleet.tokenizer import count_tokens
from extproc.routing.admission import Admission
from extproc.routing.pool_demand import PoolDemand
from extproc.routing.provider_health import ProviderHealth
from extproc.routing.router import Router
from extproc.routing.waking import PoolWaker
from extproc.telemetry import Samples, export
from extproc.usage.limits import Limiter


def build_pipeline(
    context: AppContext, limiter: Limiter, router: Router, admission: Admission
) -> RequestPipeline:
    waker = PoolWaker(context.config, context.fleet, router)
    demand = PoolDemand(context.config, waker, router.clock)
    providers = ProviderHealth(router.clock)
    _add_metrics(context, demand, providers)
    dispatcher = Dispatcher(
        fleet=context.fleet,
        catalog=context.catalog,
        resolver=Resolver(context.config, context.fleet, context.catalog, router.responses),
        router=router,
        admission=admission,
        waker=waker,
        demand=demand,
        providers=providers,
    )
    overload = OverloadGuard(context.config, router.clock)
    billing = Billing(context.config, context.catalog, partial(count_tokens, context.config, context.http))
    context.lifecycle.at_stop(billing.recounter.finish)
    overtime = OvertimeWatch(router)
    context.lifecycle.at_stop(overtime.finish)
    _add_recount_metrics(context, billing.recounter)
    return RequestPipeline(
        config=context.config,
        clock=router.clock,
        tenants=context.tenants,
        catalog=context.catalog,
        overload=overload,
        billing=billing,
        limits=LimitGuard(limiter, billing, router.clock, context.faults),
        dispatcher=dispatcher,
        forwarder=Forwarder(context.catalog, overload),
        splitter=build_splitter(context, router),
        settler=Settler(billing, overtime, context.outcomes, context.faults),
        outcomes=context.outcomes,
        faults=context.faults,
    )


def _add_recount_metrics(context: AppContext, recounter: Recounter) -> None:
    def by_result() -> Samples:
        return [((result,), count) for result, count in recounter.results.items()]

    help = "Estimated prompts whose sample a pod was to count. result is counted, failed or skipped."
    export(context.metrics, "extproc_recounts_total", help, ("result",), by_result)


def _add_metrics(context: AppContext, demand: PoolDemand, providers: ProviderHealth) -> None:
    def demand_by_pool() -> Samples:
        return [((pool,), requests) for pool, requests in demand.by_pool().items()]

    def failing_by_model() -> Samples:
        members = (each for alias in context.config.current.models for each in alias.members)
        return {
            (member.provider, member.model): providers.is_failing(member.full_name)
            for member in members
            if member.provider
        }.items()

    def count_fallback(outcome: Outcome) -> None:
        request = outcome.request
        if request.fallback_reason and outcome.was_sent:
            fallbacks.labels(request.model, request.served_model, request.fallback_reason).inc()

    help = "This replica's live requests for a pool, open and waiting."
    export(context.metrics, "extproc_pool_demand", help, ("pool",), demand_by_pool)
    help = "1 while a provider's model has failed its last requests from this replica."
    export(context.metrics, "extproc_provider_failing", help, ("provider", "model"), failing_by_model)
    help = "Requests that left an alias's own targets."
    labels = ("model", "target", "reason")
    fallbacks = Counter("extproc_fallbacks_total", help, labels, registry=context.metrics)
    context.outcomes.subscribe(count_fallback)
