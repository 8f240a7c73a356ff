"""Starts the sidecar, says when it is ready, and drains it."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import prometheus_client
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from extproc.app import accounting, console, discovery, routing, routing_metrics, self_metrics, storage
from extproc.app.context import AppContext
from extproc.app.process import StopSignals
from extproc.config import LiveConfig
from extproc.domain.address import join_address, split_address
from extproc.envoy.service import ProcessorServer
from extproc.exchange.gateway import Gateway
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.router import Router
from extproc.telemetry import LogWriter, export_value
from extproc.usage.labels import Labels
from extproc.web.admin import admin_app
from extproc.web.errors import refusals_as_json

POLL_SECONDS = 0.02

log = structlog.get_logger()


class Sidecar:
    def __init__(self, config: LiveConfig, stack: AsyncExitStack) -> None:
        fleet = Fleet()
        catalog, router = Catalog(config, fleet), Router(config, fleet)
        gateway = Gateway(config, fleet, catalog, router, Admission(config, router))
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = prometheus_client.CollectorRegistry()
        http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        stack.push_async_callback(http.close)
        admin = admin_app(config, registry, self.why_unready)
        api = web.Application(middlewares=[refusals_as_json])
        self.context = AppContext(config, gateway, registry, Labels(config, catalog), http, admin, api, stack)
        self.grpc_address = self.api_address = self.admin_address = ""
        self._processor = ProcessorServer(gateway)
        self._why_not_yet = "starting"

    async def start(self, logs: LogWriter) -> None:
        context, config = self.context, self.context.config.current
        self_metrics.attach(context, logs)
        if config.valkey:
            await self._join_cluster(config.valkey)
        discovery.attach(context)
        await routing.attach(context)
        routing_metrics.attach(context)
        await storage.attach(context)
        await accounting.attach(context)
        console.attach(context)
        context.spawn(context.config.follow_file)
        context.admin.middlewares.append(self._flush_outcomes)
        context.stack.callback(context.gateway.flush)

        self.admin_address = await self._listen(context.admin, config.admin_listen)
        self.api_address = await self._listen(context.api, config.api_listen)
        self.grpc_address = await self._processor.start(config.grpc_listen, config.tls)
        context.stack.push_async_callback(self._processor.stop)

    def why_unready(self) -> str:
        return "draining" if self.context.draining.is_set() else self._why_not_yet

    async def become_ready(self) -> None:
        """Once ready, ready until the drain: a new pod or a lost watch must not take the gateway down."""
        while reason := next(filter(None, (check() for check in self.context.readiness)), ""):
            self._why_not_yet = reason
            await asyncio.sleep(POLL_SECONDS)
        await self._processor.set_ready(True)
        self._why_not_yet = ""
        gc.freeze()  # what start-up made lives for ever, and need not be walked again
        log.info("ready", grpc=self.grpc_address, api=self.api_address, admin=self.admin_address)

    async def drain(self) -> None:
        """Turns unready but serves on, new streams too, until none is open."""
        settings = self.context.config.current.drain
        give_up_at = time.monotonic() + settings.timeout_seconds
        self.context.draining.set()
        await self._processor.set_ready(False)
        log.info("draining", open_streams=self._processor.open_streams)
        await asyncio.sleep(min(settings.delay_seconds, settings.timeout_seconds))
        while self._processor.open_streams and time.monotonic() < give_up_at:
            await asyncio.sleep(POLL_SECONDS)

    @web.middleware
    async def _flush_outcomes(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.context.gateway.flush()
        return await handler(request)

    async def _join_cluster(self, url: str) -> None:
        from extproc.cluster.connection import Cluster  # one replica need not import a Valkey client

        context = self.context
        context.cluster = cluster = Cluster(url)
        context.stack.push_async_callback(cluster.close)
        await cluster.beat()
        context.spawn(cluster.run)
        export_value(context.metrics, "extproc_valkey_up", "1 while Valkey answers.", lambda: cluster.is_up)
        export_value(
            context.metrics, "extproc_replicas", "Replicas seen alive.", lambda: len(cluster.replicas)
        )

    async def _listen(self, app: web.Application, address: str) -> str:
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=10)
        await runner.setup()
        self.context.stack.push_async_callback(runner.cleanup)
        host, port = split_address(address)
        try:
            # No host is every address of both families; asyncio would make `::` IPv6 alone.
            await web.TCPSite(runner, None if host == "::" and port else host, port).start()
        except OSError as error:
            raise OSError(f"cannot listen on {address}: {error.strerror or error}") from None
        return join_address(host, runner.addresses[0][1])


@asynccontextmanager
async def running_sidecar(config: LiveConfig, logs: LogWriter) -> AsyncIterator[Sidecar]:
    async with AsyncExitStack() as stack:
        sidecar = Sidecar(config, stack)
        await sidecar.start(logs)
        yield sidecar


async def serve(config: LiveConfig, logs: LogWriter) -> None:
    signals = StopSignals()
    async with running_sidecar(config, logs) as sidecar:
        if await signals.unless_stopped(sidecar.become_ready()):
            await signals.wait()
        await signals.unless_stopped(sidecar.drain())
