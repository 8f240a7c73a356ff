"""Builds the sidecar, starts it, says when it is ready, and drains it."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
import prometheus_client
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from extproc.app.accounting import add_outcome_readers
from extproc.app.batches import add_batches
from extproc.app.cluster import build_cluster
from extproc.app.config_map import add_config_reloading
from extproc.app.console import add_console
from extproc.app.context import AppContext
from extproc.app.discovery import add_discovery
from extproc.app.lifecycle import Lifecycle
from extproc.app.limits import build_limiter
from extproc.app.overload import add_lag_sampling
from extproc.app.pipeline import build_pipeline
from extproc.app.process import StopSignals
from extproc.app.routing import build_routing
from extproc.app.self_metrics import add_self_metrics
from extproc.app.storage import build_database, build_ledger
from extproc.app.tenants import add_tenant_routes, build_tenant_sources
from extproc.config import LiveConfig
from extproc.domain.address import join_address, split_address
from extproc.envoy.body_budget import BodyBudget
from extproc.envoy.requirements import WEBSOCKET_PATH
from extproc.envoy.service import ProcessorServer
from extproc.envoy.stream import serve_stream
from extproc.exchange.outcomes import OutcomeBus
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.telemetry import Faults, LogWriter
from extproc.tenants.directory import TenantDirectory
from extproc.usage.labels import Labels
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.web.admin import admin_app
from extproc.web.errors import refusals_as_json, refuse_websocket

POLL_SECONDS = 0.02

log = structlog.get_logger()


class Sidecar:
    """The whole object graph. The constructor builds it and does no I/O; `start` sets it going."""

    def __init__(self, config: LiveConfig, logs: LogWriter, stack: AsyncExitStack) -> None:
        self.grpc_address = self.api_address = self.admin_address = ""
        self._why_not_yet = "starting"
        faults = Faults()
        lifecycle = Lifecycle(stack, faults)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        metrics = prometheus_client.CollectorRegistry()

        # Parts stop in the reverse of this order, so each comes after those that it uses.
        database = build_database(config.current, lifecycle, metrics)
        tenants = build_tenant_sources(config, lifecycle, metrics, database)
        self.context = context = self._build_context(config, lifecycle, faults, metrics, tenants.directory)
        entry_builder = LedgerEntryBuilder(context.tenants, context.catalog, context.labels)
        ledger = build_ledger(context, database, entry_builder)
        limiter = build_limiter(context, ledger)
        add_tenant_routes(context, tenants, limiter, ledger)
        add_discovery(context)
        router, admission = build_routing(context)
        add_outcome_readers(context)
        context.lifecycle.at_stop(self._flush_outcomes)
        pipeline = build_pipeline(context, limiter, router, admission)
        add_console(context, pipeline, limiter, tenants, ledger, entry_builder)
        add_batches(context, database, pipeline, entry_builder)
        context.api.add_routes([web.get(WEBSOCKET_PATH, refuse_websocket)])
        budget = BodyBudget(config)
        self._processor = ProcessorServer(
            partial(serve_stream, pipeline=pipeline, budget=budget), config.current
        )
        add_lag_sampling(context, pipeline.overload, self._processor)
        add_self_metrics(context, logs, budget)
        add_config_reloading(context)
        context.admin.middlewares.append(self._with_fresh_outcomes)

    async def start(self) -> None:
        context = self.context
        config = context.config.current
        await context.lifecycle.start()
        self.admin_address = await self._listen(context.admin, config.admin_listen)
        self.api_address = await self._listen(context.api, config.api_listen)
        self.grpc_address = await self._processor.start()
        context.lifecycle.at_stop(self._processor.stop)

    def why_unready(self) -> str:
        return "draining" if self.context.lifecycle.draining.is_set() else self._why_not_yet

    async def become_ready(self) -> None:
        """Once ready, ready until the drain: a new pod or a lost watch must not take the gateway down."""
        while reason := self.context.lifecycle.why_unready():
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
        self.context.lifecycle.draining.set()
        hand_over_seconds = await self._processor.begin_drain()
        log.info("draining", open_streams=self._processor.open_streams)
        await asyncio.sleep(min(settings.delay_seconds + hand_over_seconds, settings.timeout_seconds))
        while self._processor.open_streams and time.monotonic() < give_up_at:
            await asyncio.sleep(POLL_SECONDS)

    def _build_context(
        self,
        config: LiveConfig,
        lifecycle: Lifecycle,
        faults: Faults,
        metrics: prometheus_client.CollectorRegistry,
        tenants: TenantDirectory,
    ) -> AppContext:
        fleet = Fleet()
        catalog = Catalog(config, fleet)
        http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        lifecycle.at_stop(http.close)
        return AppContext(
            config=config,
            lifecycle=lifecycle,
            faults=faults,
            metrics=metrics,
            labels=Labels(config, catalog, tenants),
            fleet=fleet,
            catalog=catalog,
            tenants=tenants,
            outcomes=OutcomeBus(faults),
            http=http,
            admin=admin_app(config, metrics, self.why_unready),
            api=web.Application(middlewares=[refusals_as_json]),
            cluster=build_cluster(config.current.valkey, lifecycle, metrics),
        )

    async def _flush_outcomes(self) -> None:
        self.context.outcomes.flush()

    @web.middleware
    async def _with_fresh_outcomes(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        await self._flush_outcomes()
        return await handler(request)

    async def _listen(self, app: web.Application, address: str) -> str:
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=10)
        await runner.setup()
        self.context.lifecycle.at_stop(runner.cleanup)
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
        sidecar = Sidecar(config, logs, stack)
        await sidecar.start()
        yield sidecar


async def serve(config: LiveConfig, logs: LogWriter) -> None:
    signals = StopSignals()
    async with running_sidecar(config, logs) as sidecar:
        if await signals.unless_stopped(sidecar.become_ready()):
            await signals.wait()
        await signals.unless_stopped(sidecar.drain())
