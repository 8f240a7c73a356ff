"""Carries routing's news between replicas."""

import asyncio
import time
from contextlib import suppress

from extproc.app.context import AppContext
from extproc.cluster.broadcast import ValkeyBroadcast
from extproc.cluster.connection import Cluster
from extproc.fleet.probes import Prober
from extproc.routing.news import TOPIC
from extproc.routing.router import Router
from extproc.routing.sharing import HEARTBEAT_SECONDS, Sharing
from extproc.telemetry import export, export_value

BATCH_SECONDS = 0.01
MAX_CATCH_UP_SECONDS = 10


def attach(context: AppContext, cluster: Cluster, router: Router, prober: Prober) -> None:
    sharing = Sharing(cluster.replica, context.fleet, router, prober)
    broadcast = ValkeyBroadcast(cluster, TOPIC)
    has_news, is_urgent = asyncio.Event(), asyncio.Event()

    def on_news(urgent: bool) -> None:
        has_news.set()
        if urgent:
            is_urgent.set()

    async def flush() -> None:
        has_news.clear()
        is_urgent.clear()
        await broadcast.publish(sharing.next_message())
        while sharing.has_backlog:
            await asyncio.sleep(0)
            await broadcast.publish(sharing.next_message())

    async def publish() -> None:
        while True:
            await flush()
            await _wait(is_urgent, BATCH_SECONDS)
            if not has_news.is_set():
                await _wait(has_news, HEARTBEAT_SECONDS)

    async def listen() -> None:
        await broadcast.listen(sharing.receive)

    def why_unready() -> str:
        is_behind = set(cluster.replicas) - sharing.peers_in_step - {cluster.replica}
        is_worth_waiting = cluster.is_up and time.monotonic() < give_up_at
        return "catching up with the other replicas" if is_behind and is_worth_waiting else ""

    sharing.on_news = on_news
    give_up_at = time.monotonic() + MAX_CATCH_UP_SECONDS
    context.lifecycle.add_readiness_check(why_unready)
    context.lifecycle.at_stop(flush)
    context.lifecycle.spawn(listen)
    context.lifecycle.spawn(publish)
    help = "Other replicas whose requests this one has heard of in full."
    export_value(context.metrics, "extproc_peers_in_step", help, lambda: len(sharing.peers_in_step))
    export(
        context.metrics,
        "extproc_sharing_losses_total",
        "Times that messages between replicas were lost: a gap, an overflow of our outbox, or unreadable.",
        ("reason",),
        lambda: [((reason,), count) for reason, count in sharing.problems.items()],
    )


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
