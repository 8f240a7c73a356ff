"""What the core of the sidecar offers to the features wired around it."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import aiohttp
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from extproc.config import LiveConfig
from extproc.domain.ledger import Ledger
from extproc.exchange.gateway import Gateway
from extproc.usage.labels import Labels

if TYPE_CHECKING:
    from extproc.cluster.connection import Cluster

RESTART_SECONDS = 1

log = structlog.get_logger()


@dataclass
class AppContext:
    config: LiveConfig
    gateway: Gateway
    metrics: CollectorRegistry
    labels: Labels
    http: aiohttp.ClientSession  # for requests to model servers; it has no timeout of its own
    admin: web.Application  # routes added here need the admin token
    api: web.Application
    # Closed in reverse order, after the last request has settled.
    stack: AsyncExitStack
    cluster: "Cluster | None" = None
    ledger: Ledger | None = None
    # Each says why the sidecar is not ready yet, or gives an empty string.
    readiness: list[Callable[[], str]] = field(default_factory=list)
    # Set on SIGTERM, while open requests finish.
    draining: asyncio.Event = field(default_factory=asyncio.Event)

    def spawn(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs a background job until shutdown, and starts it again if it fails."""

        async def supervise() -> None:
            while True:
                try:
                    return await job()
                except Exception:
                    log.exception("a background job failed", job=getattr(job, "__qualname__", job))
                    self.gateway.faults["background"] += 1
                    await asyncio.sleep(RESTART_SECONDS)

        async def stop() -> None:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        task = asyncio.create_task(supervise())
        self.stack.push_async_callback(stop)
