"""Wires the console."""

from functools import partial

from aiohttp import web

from extproc.app.context import AppContext
from extproc.app.peers import build_with_peers
from extproc.domain.ledger import Ledger
from extproc.routing.admission import Admission
from extproc.routing.router import Router
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.usage.recent import RecentUsage
from extproc.web.admin import PUBLIC_PATHS
from extproc.web.availability import while_available
from extproc.web.console_api import ConsoleApi, file_routes
from extproc.web.fleet import FleetView
from extproc.web.replies import json_page


def add_console(
    context: AppContext,
    router: Router,
    admission: Admission,
    ledger: Ledger | None,
    entry_builder: LedgerEntryBuilder,
) -> None:
    cluster = context.cluster
    recent = RecentUsage(entry_builder, context.labels)
    context.outcomes.subscribe(recent.record)
    api = build_with_peers(context, "recent-usage", partial(ConsoleApi, context.config, recent, ledger))
    view = FleetView(context.config, context.fleet, router, admission, context.outcomes)

    async def fleet(_request: web.Request) -> web.Response:
        replicas = {
            "replicas": len(cluster.replicas) if cluster else 1,
            "valkey_up": cluster and cluster.is_up,
        }
        return json_page(view.describe() | replicas)

    files = file_routes()
    context.admin[PUBLIC_PATHS].update(route.path for route in files if route.path != "/")
    context.admin.add_routes(files)
    context.admin.add_routes(
        while_available([web.get("/console/fleet", fleet), web.get("/console/usage", api.usage)])
    )
