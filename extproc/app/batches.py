"""Wires the Files and Batch API, and the running of batches."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

import structlog
from aiohttp import web

from extproc.app.context import AppContext
from extproc.app.storage import NO_STORE, keep_tidy, refuse_routes
from extproc.batch.runner import Runner
from extproc.batch.sending import Sender
from extproc.batch.throttle import BatchThrottle
from extproc.domain.batches import API_PREFIXES
from extproc.exchange.pipeline import RequestPipeline
from extproc.telemetry import export_value
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.web.availability import while_available
from extproc.web.batches import BatchesApi
from extproc.web.files import FilesApi

if TYPE_CHECKING:
    from extproc.store.database import Database

POLL_SECONDS = 0.05
SWEEP_SECONDS = 10

log = structlog.get_logger()


def add_batches(
    context: AppContext,
    database: "Database | None",
    pipeline: RequestPipeline,
    entry_builder: LedgerEntryBuilder,
) -> None:
    config = context.config
    lifecycle = context.lifecycle
    if database is None or not config.current.batches.enabled:
        _refuse_batches(context)
        return
    from extproc.store.batches import SqlBatches
    from extproc.store.files import SqlFiles

    files = SqlFiles(database)
    store = SqlBatches(database, keeps_ledger=config.current.ledger.enabled)
    throttle = BatchThrottle(
        config, context.catalog, pipeline.dispatcher.router, pipeline.dispatcher.admission
    )
    sender = Sender(pipeline, context.http, throttle, entry_builder)
    runner = Runner(config, context.faults, files, store, sender)

    async def run_when_ready() -> None:
        while lifecycle.why_unready():  # until then, no model is known to exist
            await asyncio.sleep(POLL_SECONDS)
        await runner.run(lifecycle.draining.is_set)

    context.outcomes.subscribe_to_arrivals(throttle.note_arrival)
    lifecycle.spawn(throttle.run)
    lifecycle.at_stop(runner.close)
    lifecycle.spawn(run_when_ready)
    lifecycle.spawn(partial(keep_tidy, files.sweep, SWEEP_SECONDS))

    files_api = FilesApi(config, context.tenants, files)
    batches_api = BatchesApi(config, context.tenants, files, store, runner.wake)
    for prefix in ("/v1", ""):
        context.api.add_routes(while_available(files_api.routes(prefix) + batches_api.routes(prefix)))
    context.admin.add_routes(while_available([web.get("/batches", batches_api.of_all_tenants)]))
    help = "Batches that this replica has leased."
    export_value(context.metrics, "extproc_batches_running", help, lambda: len(runner.jobs))
    help = "This replica's batch lines on model servers."
    export_value(context.metrics, "extproc_batch_lines_inflight", help, lambda: throttle.lines)


def _refuse_batches(context: AppContext) -> None:
    why = NO_STORE if context.config.current.batches.enabled else "`batches.enabled` is false"
    log.info("there is no Batch API", reason=why)
    message = f"This gateway takes no files or batches: {why}."
    refuse_routes(context.api, API_PREFIXES, "batches_disabled", message)
    refuse_routes(context.admin, ("/batches",), "batches_disabled", message)
