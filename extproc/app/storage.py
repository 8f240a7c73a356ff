"""Wires the store and the ledger."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog
from aiohttp import web

from extproc.app.parts import Parts
from extproc.domain.ledger import DAY, HOUR
from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Refusal
from extproc.telemetry import export_value
from extproc.usage.ledger import Bookkeeper, LedgerWriter
from extproc.web.availability import while_available
from extproc.web.usage import UsageApi

if TYPE_CHECKING:
    from extproc.store.database import Database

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

    async def apply_retention() -> None:
        while True:
            cutoff = max(0, int(time.time()) - parts.config.current.ledger.retention_days * DAY)
            with suppress(StoreUnavailable):
                while await ledger.forget_before(cutoff):
                    pass
            await asyncio.sleep(HOUR)

    parts.spawn(apply_retention)
    help = "Rows of usage in memory, waiting for the database."
    export_value(parts.metrics, "extproc_ledger_unwritten_rows", help, lambda: writer.unwritten)
    help = "Requests missing from the ledger because too much usage was waiting for the database."
    export_value(parts.metrics, "extproc_ledger_dropped_requests_total", help, lambda: writer.dropped)


def _refuse(app: web.Application, prefixes: tuple[str, ...], code: str, message: str) -> None:
    async def refuse(_request: web.Request) -> web.Response:
        raise Refusal(404, code, message)

    app.add_routes(
        web.route("*", prefix + rest, refuse) for prefix in prefixes for rest in ("", "/{rest:.*}")
    )
