"""Wires the store, the ledger and batches."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import structlog
from aiohttp import web

from extproc.app.parts import Parts
from extproc.batch.pace import Pace
from extproc.batch.runner import Runner
from extproc.batch.sending import Sender
from extproc.domain.ledger import DAY, HOUR
from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Refusal
from extproc.telemetry import export_value
from extproc.usage.ledger import Bookkeeper, LedgerWriter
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


async def attach(parts: Parts) -> None:
    config = parts.config.current
    database = await _open(parts) if config.ledger.enabled or config.batches.enabled else None
    bookkeeper = Bookkeeper(parts.config, parts.gateway.catalog, parts.labels)
    if database and config.ledger.enabled:
        _attach_ledger(parts, database, bookkeeper)
    else:
        why = NO_STORE if config.ledger.enabled else "`ledger.enabled` is false"
        log.info("there is no usage ledger", reason=why)
        refusal = ("ledger_disabled", f"This gateway keeps no usage ledger: {why}.")
        _refuse(parts.admin, ("/usage", "/v1/organization"), *refusal)
    if database and config.batches.enabled:
        _attach_batches(parts, database, bookkeeper)
    else:
        why = NO_STORE if config.batches.enabled else "`batches.enabled` is false"
        log.info("there is no Batch API", reason=why)
        refusal = ("batches_disabled", f"This gateway takes no files or batches: {why}.")
        _refuse(parts.api, ("/v1/files", "/v1/batches", "/files", "/batches"), *refusal)
        _refuse(parts.admin, ("/batches",), *refusal)


async def _open(parts: Parts) -> "Database | None":
    config = parts.config.current
    if not (config.database or config.data_dir):
        return None
    from extproc.store import database, drivers  # SQLAlchemy is slow to import

    opened = database.Database(drivers.driver_for(config.database, config.data_dir))
    parts.stack.callback(opened.close)
    await opened.check()
    parts.spawn(opened.keep_checking)
    for name, help, read in (
        ("extproc_database_up", "1 while the database answers.", lambda: opened.is_up),
        ("extproc_database_errors_total", "Transactions that failed or timed out.", lambda: opened.errors),
    ):
        export_value(parts.metrics, name, help, read)
    return opened


def _attach_ledger(parts: Parts, database: "Database", bookkeeper: Bookkeeper) -> None:
    from extproc.store.ledger import SqlLedger

    parts.ledger = ledger = SqlLedger(database)
    writer = LedgerWriter(ledger, bookkeeper)
    parts.gateway.on_settled.append(writer.record)
    parts.stack.push_async_callback(writer.close)
    parts.spawn(writer.run)
    parts.admin.add_routes(while_available(UsageApi(parts.config, ledger).routes()))

    def cutoff() -> int:
        return max(0, int(time.time()) - parts.config.current.ledger.retention_days * DAY)

    parts.spawn(partial(_tidy, lambda: ledger.forget_before(cutoff()), HOUR))
    help = "Rows of usage in memory, waiting for the database."
    export_value(parts.metrics, "extproc_ledger_unwritten_rows", help, lambda: writer.unwritten)
    help = "Requests missing from the ledger because too much usage was waiting for the database."
    export_value(parts.metrics, "extproc_ledger_dropped_requests_total", help, lambda: writer.dropped)


def _attach_batches(parts: Parts, database: "Database", bookkeeper: Bookkeeper) -> None:
    from extproc.store.batches import SqlBatches
    from extproc.store.files import SqlFiles

    files, store = SqlFiles(database), SqlBatches(database, keeps_ledger=parts.ledger is not None)
    pace = Pace(parts.gateway)
    runner = Runner(parts.gateway, files, store, Sender(parts.gateway, parts.http, pace, bookkeeper))

    async def run_when_ready() -> None:
        while any(check() for check in parts.readiness):  # until then, no model is known to exist
            await asyncio.sleep(POLL_SECONDS)
        await runner.run(parts.draining.is_set)

    parts.gateway.on_start.append(pace.note_arrival)
    parts.spawn(pace.run)
    parts.stack.push_async_callback(runner.close)
    parts.spawn(run_when_ready)
    parts.spawn(partial(_tidy, files.sweep, SWEEP_SECONDS))
    files_api, batches_api = (
        FilesApi(parts.config, files),
        BatchesApi(parts.config, files, store, runner.wake),
    )
    for prefix in ("/v1", ""):
        parts.api.add_routes(while_available(files_api.routes(prefix) + batches_api.routes(prefix)))
    parts.admin.add_routes(while_available([web.get("/batches", batches_api.of_all_tenants)]))
    for name, help, read in (
        ("extproc_batches_running", "Batches that this replica has leased.", lambda: len(runner.jobs)),
        ("extproc_batch_lines_inflight", "This replica's batch lines on model servers.", lambda: pace.lines),
    ):
        export_value(parts.metrics, name, help, read)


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
