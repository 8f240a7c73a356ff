"""Wires the store, the ledger and batches."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import structlog
from aiohttp import web

from extproc.app.context import AppContext
from extproc.batch.runner import Runner
from extproc.batch.sending import Sender
from extproc.batch.throttle import BatchThrottle
from extproc.domain.ledger import DAY, HOUR
from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Refusal
from extproc.telemetry import export_value
from extproc.usage.ledger import LedgerEntryBuilder, LedgerWriter
from extproc.web.availability import while_available
from extproc.web.batches import BatchesApi
from extproc.web.files import FilesApi
from extproc.web.usage import UsageApi

if TYPE_CHECKING:
    from extproc.store.database import Database

POLL_SECONDS = 0.05
SWEEP_SECONDS = 10
NO_STORE = "neither `dataDir` (--data-dir) nor `database` (--database) is set"

log = structlog.get_logger()


async def attach(context: AppContext) -> None:
    config = context.config.current
    database = await _open(context) if config.ledger.enabled or config.batches.enabled else None
    entry_builder = LedgerEntryBuilder(context.config, context.gateway.catalog, context.labels)
    if database and config.ledger.enabled:
        _attach_ledger(context, database, entry_builder)
    else:
        why = NO_STORE if config.ledger.enabled else "`ledger.enabled` is false"
        log.info("there is no usage ledger", reason=why)
        refusal = ("ledger_disabled", f"This gateway keeps no usage ledger: {why}.")
        _refuse(context.admin, ("/usage", "/v1/organization"), *refusal)
    if database and config.batches.enabled:
        _attach_batches(context, database, entry_builder)
    else:
        why = NO_STORE if config.batches.enabled else "`batches.enabled` is false"
        log.info("there is no Batch API", reason=why)
        refusal = ("batches_disabled", f"This gateway takes no files or batches: {why}.")
        _refuse(context.api, ("/v1/files", "/v1/batches", "/files", "/batches"), *refusal)
        _refuse(context.admin, ("/batches",), *refusal)


async def _open(context: AppContext) -> "Database | None":
    config = context.config.current
    if not (config.database or config.data_dir):
        return None
    from extproc.store import database, drivers  # SQLAlchemy is slow to import

    opened = database.Database(drivers.driver_for(config.database, config.data_dir))
    context.stack.callback(opened.close)
    await opened.check()
    context.spawn(opened.keep_checking)
    for name, help, read in (
        ("extproc_database_up", "1 while the database answers.", lambda: opened.is_up),
        ("extproc_database_errors_total", "Transactions that failed or timed out.", lambda: opened.errors),
    ):
        export_value(context.metrics, name, help, read)
    return opened


def _attach_ledger(context: AppContext, database: "Database", entry_builder: LedgerEntryBuilder) -> None:
    from extproc.store.ledger import SqlLedger

    context.ledger = ledger = SqlLedger(database)
    writer = LedgerWriter(ledger, entry_builder)
    context.gateway.on_settled.append(writer.record)
    context.stack.push_async_callback(writer.close)
    context.spawn(writer.run)
    context.admin.add_routes(while_available(UsageApi(context.config, ledger).routes()))

    def cutoff() -> int:
        return max(0, int(time.time()) - context.config.current.ledger.retention_days * DAY)

    context.spawn(partial(_tidy, lambda: ledger.forget_before(cutoff()), HOUR))
    help = "Rows of usage in memory, waiting for the database."
    export_value(context.metrics, "extproc_ledger_unwritten_rows", help, lambda: writer.unwritten)
    help = "Requests missing from the ledger because too much usage was waiting for the database."
    export_value(context.metrics, "extproc_ledger_dropped_requests_total", help, lambda: writer.dropped)


def _attach_batches(context: AppContext, database: "Database", entry_builder: LedgerEntryBuilder) -> None:
    from extproc.store.batches import SqlBatches
    from extproc.store.files import SqlFiles

    files, store = SqlFiles(database), SqlBatches(database, keeps_ledger=context.ledger is not None)
    throttle = BatchThrottle(context.gateway)
    runner = Runner(
        context.gateway, files, store, Sender(context.gateway, context.http, throttle, entry_builder)
    )

    async def run_when_ready() -> None:
        while any(check() for check in context.readiness):  # until then, no model is known to exist
            await asyncio.sleep(POLL_SECONDS)
        await runner.run(context.draining.is_set)

    context.gateway.on_start.append(throttle.note_arrival)
    context.spawn(throttle.run)
    context.stack.push_async_callback(runner.close)
    context.spawn(run_when_ready)
    context.spawn(partial(_tidy, files.sweep, SWEEP_SECONDS))
    files_api, batches_api = (
        FilesApi(context.config, files),
        BatchesApi(context.config, files, store, runner.wake),
    )
    for prefix in ("/v1", ""):
        context.api.add_routes(while_available(files_api.routes(prefix) + batches_api.routes(prefix)))
    context.admin.add_routes(while_available([web.get("/batches", batches_api.of_all_tenants)]))
    for name, help, read in (
        ("extproc_batches_running", "Batches that this replica has leased.", lambda: len(runner.jobs)),
        (
            "extproc_batch_lines_inflight",
            "This replica's batch lines on model servers.",
            lambda: throttle.lines,
        ),
    ):
        export_value(context.metrics, name, help, read)


async def _tidy(delete_some: Callable[[], Awaitable[bool]], every_seconds: float) -> None:
    while True:
        with suppress(StoreUnavailable):
            while await delete_some():
                pass
        await asyncio.sleep(every_seconds)


def _refuse(app: web.Application, prefixes: tuple[str, ...], code: str, message: str) -> None:
    async def refuse(_request: web.Request) -> web.Response:
        raise Refusal(404, code, message)

    app.add_routes(
        web.route("*", prefix + rest, refuse) for prefix in prefixes for rest in ("", "/{rest:.*}")
    )
