"""Runs transactions on threads, each under a deadline, and knows whether the database answers."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

import structlog
from sqlalchemy import Connection, QueuePool, create_engine, event, exc

from extproc.domain.storage import StoreUnavailable
from extproc.store.drivers import Driver, Unusable
from extproc.store.migrations import migrate
from extproc.store.space import Space
from extproc.telemetry import is_due_for_log

READERS = 3
REPORTERS = 2
CHECK_EVERY_SECONDS = 1
CHECK_SECONDS = 5
FAILED_WRITE_SECONDS = 2  # for how long a failed write shows in `takes_writes`
TRANSACTION_SECONDS = 60

T = TypeVar("T")
P = ParamSpec("P")

log = structlog.get_logger()


@dataclass(eq=False)
class _Call:
    """One transaction on its way through a thread."""

    connection: Any = None  # the driver's, while a thread uses it
    abandoned: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)  # keeps an interrupt from the next user


class Database:
    """A connection pool with its threads. Every failure becomes StoreUnavailable."""

    def __init__(self, driver: Driver) -> None:
        self.is_up = False
        self.errors = 0
        self.problem = ""
        self.space: Space | None = None  # at the last check
        self._driver = driver
        self._wrote_at = -math.inf
        self._write_failed_at = -math.inf
        self._readers = ThreadPoolExecutor(READERS, "sql-read")
        self._reporters = ThreadPoolExecutor(REPORTERS, "sql-report")
        self._urgent_reader = ThreadPoolExecutor(1, "sql-urgent")
        self._writers = ThreadPoolExecutor(driver.writers, "sql-write")
        # On SQLite, a check from another thread would compete with our own writes for the lock.
        self._checker = self._writers if driver.writers == 1 else ThreadPoolExecutor(1, "sql-check")
        self._calls: set[_Call] = set()
        self._thread = threading.local()
        self._engine = create_engine(
            driver.url,
            creator=lambda: self._track_connection(driver.connect()),
            poolclass=QueuePool,
            pool_size=READERS + REPORTERS + driver.writers + 2,  # one for each thread
            hide_parameters=True,
        )
        event.listen(self._engine, "checkout", lambda connection, *_: self._track_connection(connection))
        event.listen(self._engine, "checkin", lambda *_: self._track_connection(None))
        event.listen(self._engine, "before_cursor_execute", lambda *_: self._stop_if_abandoned())

    @property
    def takes_writes(self) -> bool:
        """On a full disk it does not, though it `is_up`: reads still work, and a delete may."""
        return self.is_up and time.monotonic() - self._write_failed_at > FAILED_WRITE_SECONDS

    def measure_space(self, db: Connection) -> Space | None:
        return self._driver.space(db)

    async def read(self, work: Callable[[Connection], T]) -> T:
        self.require_up()
        return await self._run(self._readers, self._driver.begin_read, work, TRANSACTION_SECONDS)

    async def read_urgently(self, work: Callable[[Connection], T]) -> T:
        """For a short read that must not wait behind downloads."""
        self.require_up()
        return await self._run(self._urgent_reader, self._driver.begin_read, work, TRANSACTION_SECONDS)

    async def report(self, work: Callable[[Connection], T]) -> T:
        """For a read that may be long. It waits only for other reports, and holds up nothing else."""
        self.require_up()
        return await self._run(self._reporters, self._driver.begin_report, work, TRANSACTION_SECONDS)

    async def write(self, work: Callable[[Connection], T], seconds: float | None = TRANSACTION_SECONDS) -> T:
        self.require_up()
        try:
            result = await self._run(self._writers, self._driver.begin_write, work, seconds)
        except StoreUnavailable:
            self._write_failed_at = time.monotonic()
            raise
        self._wrote_at = time.monotonic()
        return result

    def require_up(self) -> None:
        if not self.is_up:
            raise StoreUnavailable(f"cannot use {self._driver.name}: {self.problem}")

    async def check(self) -> None:
        """Updates `is_up`. The first check to get through, at the start or after an outage, migrates."""
        begin = self._driver.begin_write
        try:
            self.space = await self._run(self._checker, begin, self._examine, CHECK_SECONDS)
            if not self.is_up:
                await self._run(self._checker, begin, migrate, TRANSACTION_SECONDS)
        except StoreUnavailable as error:
            if not isinstance(error, Unusable) and time.monotonic() - self._wrote_at < CHECK_EVERY_SECONDS:
                return  # busy, not down: the check waited behind writes that got through
            self.is_up = False
            self.problem = str(error)
            for call in self._calls:
                self._abandon(call)
        else:
            self.is_up = True
            self.problem = ""

    async def keep_checking(self) -> None:
        logged = None
        while True:
            if self.is_up and logged != "":
                log.info("the database is up", database=self._driver.name)
            elif self.problem and self.problem != logged:
                log.error("the database is down", database=self._driver.name, error=self.problem)
            logged = self.problem
            await asyncio.sleep(CHECK_EVERY_SECONDS)
            await self.check()

    def close(self) -> None:
        for threads in (self._readers, self._reporters, self._urgent_reader, self._writers, self._checker):
            threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    def _examine(self, db: Connection) -> Space | None:
        self._driver.check(db)
        return self._driver.space(db)

    async def _run(
        self, threads: ThreadPoolExecutor, begin: str, work: Callable[[Connection], T], seconds: float | None
    ) -> T:
        call = _Call()
        self._calls.add(call)
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(threads.submit(self._transact, call, begin, work))
        except (TimeoutError, exc.DBAPIError) as error:
            self.errors += 1
            # Only the first line: the rest may quote what was being stored.
            cause = str(getattr(error, "orig", f"no answer in {seconds} s")).partition("\n")[0]
            if is_due_for_log(self.errors):
                log.warning("a database transaction failed", error=cause, count=self.errors)
            raise StoreUnavailable(cause) from None
        finally:
            self._calls.remove(call)
            self._abandon(call)

    def _transact(self, call: _Call, begin: str, work: Callable[[Connection], T]) -> T:
        self._thread.call = call
        self._stop_if_abandoned()
        with self._engine.connect() as db, self._kept_from_reuse_if_abandoned(call, db):
            # A new connection may have reached a standby, while the older ones are to the primary.
            if not db.info.get("is_checked"):
                self._driver.check(db)
                db.rollback()
                db.info["is_checked"] = True
            db.exec_driver_sql(begin)
            result = work(db)
            db.commit()
            return result

    @contextmanager
    def _kept_from_reuse_if_abandoned(self, call: _Call, db: Connection) -> Iterator[None]:
        """An interrupt that comes as a transaction ends breaks its connection without failing it."""
        try:
            yield
        finally:
            with call.lock:
                call.connection = None
            if call.abandoned:
                db.invalidate()

    def _stop_if_abandoned(self) -> None:
        """SQLite ignores an interrupt that comes between two statements."""
        if self._thread.call.abandoned:
            raise StoreUnavailable(self.problem)

    def _track_connection(self, connection: Any) -> Any:
        """Remembers which connection this thread's call is using, so that it can be interrupted."""
        self._thread.call.connection = connection
        if connection and self._thread.call.abandoned:
            self._abandon(self._thread.call)
        return connection

    def _abandon(self, call: _Call) -> None:
        """Frees the call's thread, if it is still waiting for the database."""
        call.abandoned = True
        with call.lock, suppress(Exception):  # the connection may have closed in the meantime
            if call.connection:
                self._driver.interrupt(call.connection)


@asynccontextmanager
async def opened(driver: Driver) -> AsyncIterator[Database]:
    """Opens a database for a command, which fails at once where a server would wait."""
    with closing(Database(driver)) as database:
        await database.check()
        database.require_up()
        yield database


class Tables:
    """A class whose methods are transactions."""

    def __init__(self, database: Database) -> None:
        self.database = database


S = TypeVar("S", bound=Tables)


def reads(
    method: Callable[Concatenate[S, Connection, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Makes a coroutine of a method whose first argument is the connection."""
    return lambda self, /, *args, **named: self.database.read(lambda db: method(self, db, *args, **named))


def writes(
    method: Callable[Concatenate[S, Connection, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    return lambda self, /, *args, **named: self.database.write(lambda db: method(self, db, *args, **named))
