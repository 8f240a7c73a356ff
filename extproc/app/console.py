"""Wires the console."""

from aiohttp import web

from extproc.app.context import AppContext
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.usage.recent import RecentUsage
from extproc.web.admin import PUBLIC_PATHS
from extproc.web.availability import while_available
from extproc.web.console_api import ConsoleApi, file_routes
from extproc.web.replies import json_page


def attach(context: AppContext) -> None:
    gateway, cluster = context.gateway, context.cluster
    recent = RecentUsage(LedgerEntryBuilder(context.config, gateway.catalog, context.labels), context.labels)
    gateway.on_settled.append(recent.record)
    api = ConsoleApi(gateway, recent, context.ledger)
    if cluster:
        from extproc.cluster.peers import Peers

        peers = Peers(cluster, "recent-usage", api.answer_replica)
        api.ask_others = peers.ask
        context.spawn(peers.run)

    async def fleet(_request: web.Request) -> web.Response:
        replicas = {
            "replicas": len(cluster.replicas) if cluster else 1,
            "valkey_up": cluster and cluster.is_up,
        }
        return json_page(api.fleet() | replicas)

    files = file_routes()
    context.admin[PUBLIC_PATHS].update(route.path for route in files if route.path != "/")
    context.admin.add_routes(files)
    context.admin.add_routes(
        while_available([web.get("/console/fleet", fleet), web.get("/console/usage", api.usage)])
    )
