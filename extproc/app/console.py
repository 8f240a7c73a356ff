"""Wires the console. The routes under `/console/` serve only it, and may change with it."""

from functools import partial

from aiohttp import web

from extproc.app.context import AppContext
from extproc.app.peers import build_with_peers
from extproc.app.tenants import TenantSources
from extproc.domain.ledger import Ledger
from extproc.exchange.dispatch import Dispatcher
from extproc.exchange.pipeline import RequestPipeline
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.usage.limits import Limiter
from extproc.usage.recent import RecentRefusals, RecentUsage
from extproc.web.admin import PUBLIC_PATHS
from extproc.web.availability import while_available
from extproc.web.console_files import file_routes
from extproc.web.console_tenants import ConsoleTenantsApi
from extproc.web.console_usage import ConsoleUsageApi, RefusalsApi
from extproc.web.fleet import FleetView
from extproc.web.organization.scope import ProjectScope
from extproc.web.replies import json_page


def add_console(
    context: AppContext,
    pipeline: RequestPipeline,
    limiter: Limiter,
    sources: TenantSources,
    ledger: Ledger | None,
    entry_builder: LedgerEntryBuilder,
) -> None:
    files = file_routes()
    context.admin[PUBLIC_PATHS].update(route.path for route in files if route.path != "/")
    context.admin.add_routes(files)
    context.admin.add_routes(_fleet_routes(context, pipeline.dispatcher))
    usage = _build_usage(context, ledger, entry_builder)
    scope = ProjectScope(context.tenants, sources.stored)
    tenants = ConsoleTenantsApi(context.config, context.tenants, scope, limiter, sources.key_use)
    context.admin.add_routes(while_available([web.get("/console/usage", usage.usage), *tenants.routes()]))


def _build_usage(
    context: AppContext, ledger: Ledger | None, entry_builder: LedgerEntryBuilder
) -> ConsoleUsageApi:
    recent = RecentUsage(entry_builder, context.labels)
    refusals = RecentRefusals(context.labels)
    context.outcomes.subscribe(recent.record)
    context.outcomes.subscribe(refusals.record)
    refusals_api = build_with_peers(context, "recent-refusals", partial(RefusalsApi, refusals))
    build = partial(ConsoleUsageApi, context.config, context.tenants, recent, refusals_api, ledger)
    return build_with_peers(context, "recent-usage", build)


def _fleet_routes(context: AppContext, dispatcher: Dispatcher) -> list[web.RouteDef]:
    cluster = context.cluster
    view = FleetView(
        config=context.config,
        fleet=context.fleet,
        router=dispatcher.router,
        admission=dispatcher.admission,
        waker=dispatcher.waker,
        demand=dispatcher.demand,
        providers=dispatcher.providers,
        outcomes=context.outcomes,
    )

    async def summary(_request: web.Request) -> web.Response:
        replicas = {
            "replicas": len(cluster.replicas) if cluster else 1,
            "valkey_up": cluster and cluster.is_up,
        }
        return json_page(view.summarise() | replicas)

    async def fleet(_request: web.Request) -> web.Response:
        return json_page(view.describe())

    return [web.get("/console/summary", summary), web.get("/console/fleet", fleet)]
