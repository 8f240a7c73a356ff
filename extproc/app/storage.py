"""Wires the database and the usage ledger."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from extproc.app.context import AppContext
from extproc.app.lifecycle import Lifecycle
from extproc.config import Config
from extproc.domain.ledger import DAY, HOUR, MINUTE, Ledger
from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Refusal
from extproc.telemetry import export, export_value
from extproc.usage.ledger import LedgerEntryBuilder, LedgerWriter
from extproc.web.availability import while_available
from extproc.web.usage import UsageApi

if TYPE_CHECKING:
    from extproc.store.database import Database
    from extproc.store.space import Space

NO_STORE = "neither `dataDir` (--data-dir) nor `database` (--database) is set"

# By then most of a minute's requests have ended. One that ends later costs a few more writes.
ROLL_UP_AFTER_SECONDS = 10 * MINUTE

log = structlog.get_logger()


def build_database(config: Config, lifecycle: Lifecycle, metrics: CollectorRegistry) -> "Database | None":
    is_wanted = config.ledger.enabled or config.batches.enabled or config.auth in ("keys", "header")
    if not (is_wanted and (config.database or config.data_dir)):
        return None
    from extproc.store.database import Database  # SQLAlchemy is slow to import
    from extproc.store.drivers import driver_for

    database = Database(driver_for(config.database, config.data_dir))

    async def close() -> None:
        database.close()

    lifecycle.at_start(database.check)
    lifecycle.at_stop(close)
    lifecycle.spawn(database.keep_checking)
    help = "1 while the database answers and takes writes."
    export_value(metrics, "extproc_database_up", help, lambda: database.takes_writes)
    help = "Transactions that failed or timed out."
    export_value(metrics, "extproc_database_errors_total", help, lambda: database.errors)
    _export_space(metrics, database)
    return database


def _export_space(metrics: CollectorRegistry, database: "Database") -> None:
    """PostgreSQL's space is unknown, and has no series."""

    def export_bytes(name: str, help: str, read: Callable[["Space"], int]) -> None:
        export(metrics, name, help, (), lambda: [((), read(database.space))] if database.space else [])

    help = "What an SQLite store can still grow by."
    export_bytes("extproc_database_free_bytes", help, lambda space: space.free)
    help = "The part of SQLite's volume that is kept for the ledger. Uploads stop there."
    export_bytes("extproc_database_reserve_bytes", help, lambda space: space.reserve)


def build_ledger(
    context: AppContext, database: "Database | None", entry_builder: LedgerEntryBuilder
) -> Ledger | None:
    is_enabled = context.config.current.ledger.enabled
    if database is None or not is_enabled:
        why = NO_STORE if is_enabled else "`ledger.enabled` is false"
        log.info("there is no usage ledger", reason=why)
        message = f"This gateway keeps no usage ledger: {why}."
        refuse_routes(context.admin, ("/usage", "/v1/organization"), "ledger_disabled", message)
        return None
    from extproc.store.ledger import SqlLedger

    ledger = SqlLedger(database)
    writer = LedgerWriter(ledger, entry_builder)
    context.outcomes.subscribe(writer.record)
    context.lifecycle.at_stop(writer.close)
    context.lifecycle.spawn(writer.run)
    context.admin.add_routes(while_available(UsageApi(context.config, ledger, context.tenants).routes()))

    def cutoff() -> int:
        return max(0, int(time.time()) - context.config.current.ledger.retention_days * DAY)

    async def roll_up() -> bool:
        return await ledger.roll_up(int(time.time() - ROLL_UP_AFTER_SECONDS) // MINUTE * MINUTE)

    context.lifecycle.spawn(partial(keep_tidy, lambda: ledger.forget_before(cutoff()), HOUR))
    context.lifecycle.spawn(partial(keep_tidy, roll_up, 5 * MINUTE))
    help = "Rows of usage in memory, waiting for the database."
    export_value(context.metrics, "extproc_ledger_unwritten_rows", help, lambda: writer.unwritten)
    help = "Requests missing from the ledger because too much usage was waiting for the database."
    export_value(context.metrics, "extproc_ledger_dropped_requests_total", help, lambda: writer.dropped)
    help = "For how long usage has waited with no write getting through."
    export_value(context.metrics, "extproc_ledger_stalled_seconds", help, lambda: writer.stalled_seconds)
    help = "Times that the database lost stored usage, as in a failover, and it could not be written again."
    export_value(context.metrics, "extproc_ledger_gaps_total", help, lambda: writer.gaps)
    return ledger


async def keep_tidy(do_some: Callable[[], Awaitable[bool]], every_seconds: float) -> None:
    """Calls `do_some` for as long as it finds more to do, and again after each pause.

    It rests for as long as it has worked, so that other processes get the database's locks in between.
    """
    while True:
        with suppress(StoreUnavailable):
            began_at = time.monotonic()
            while await do_some():
                await asyncio.sleep(time.monotonic() - began_at)
                began_at = time.monotonic()
        await asyncio.sleep(every_seconds)


def refuse_routes(app: web.Application, prefixes: tuple[str, ...], code: str, message: str) -> None:
    """Answers every route of a feature that is off with a 404 that says why."""

    async def refuse(_request: web.Request) -> web.Response:
        raise Refusal(404, code, message)

    app.add_routes(
        web.route("*", prefix + rest, refuse) for prefix in prefixes for rest in ("", "/{rest:.*}")
    )
