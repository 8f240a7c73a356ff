"""Carries routing's events between replicas, over Valkey."""

import asyncio
import time
from contextlib import suppress

from extproc.app.context import AppContext
from extproc.cluster.broadcast import ValkeyBroadcast
from extproc.cluster.connection import Cluster
from extproc.domain.membership import HEARTBEAT_SECONDS
from extproc.fleet.probes import Prober
from extproc.routing.replication.events import TOPIC
from extproc.routing.replication.outbox import Outbox
from extproc.routing.replication.replicator import Replicator
from extproc.routing.router import Router
from extproc.telemetry import export, export_value

BATCH_SECONDS = 0.01
MAX_CATCH_UP_SECONDS = 10


class SendSchedule:
    """Says when to publish: at once after a quiet spell or if urgent, and otherwise in batches."""

    def __init__(self) -> None:
        self._is_pending = asyncio.Event()
        self._is_urgent = asyncio.Event()

    def on_pending(self, urgent: bool) -> None:
        self._is_pending.set()
        if urgent:
            self._is_urgent.set()

    async def wait(self) -> None:
        await _wait(self._is_urgent, BATCH_SECONDS)
        if not self._is_pending.is_set():
            await _wait(self._is_pending, HEARTBEAT_SECONDS)
        self._is_pending.clear()
        self._is_urgent.clear()


def build_replicated_router(context: AppContext, cluster: Cluster) -> tuple[Router, Prober]:
    schedule = SendSchedule()
    outbox = Outbox(cluster, schedule.on_pending, time.monotonic)
    router = Router(context.config, context.fleet, replication=outbox)
    prober = Prober(context.config, context.fleet, context.http, router, outbox)
    replicator = Replicator(cluster, outbox, context.fleet, router, prober)
    _add_jobs(context, replicator, ValkeyBroadcast(cluster, TOPIC), schedule)
    _add_metrics(context, replicator)
    return router, prober


def _add_jobs(
    context: AppContext, replicator: Replicator, broadcast: ValkeyBroadcast, schedule: SendSchedule
) -> None:
    give_up_at = time.monotonic() + MAX_CATCH_UP_SECONDS

    async def flush() -> None:
        await broadcast.publish(replicator.next_message())
        while replicator.has_backlog:
            await asyncio.sleep(0)
            await broadcast.publish(replicator.next_message())

    async def publish() -> None:
        while True:
            await flush()
            await schedule.wait()

    async def listen() -> None:
        await broadcast.listen(replicator.receive)

    def why_unready() -> str:
        is_done = replicator.is_in_step or time.monotonic() > give_up_at
        return "" if is_done else "catching up with the other replicas"

    context.lifecycle.add_readiness_check(why_unready)
    context.lifecycle.at_stop(flush)
    context.lifecycle.spawn(listen)
    context.lifecycle.spawn(publish)


def _add_metrics(context: AppContext, replicator: Replicator) -> None:
    help = "Other replicas whose requests this one has heard of in full."
    export_value(context.metrics, "extproc_peers_in_step", help, lambda: len(replicator.peers_in_step))
    export(
        context.metrics,
        "extproc_sharing_losses_total",
        "Times that messages between replicas were lost: a gap, an overflow of our outbox, or unreadable.",
        ("reason",),
        lambda: [((reason,), count) for reason, count in replicator.losses.items()],
    )


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
