"""All that differs between SQLite and PostgreSQL."""

import os
import shutil
import socket
import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, Table, cast, extract, func
from sqlalchemy.dialects import postgresql, sqlite

from extproc.config import ConfigError
from extproc.domain.storage import StoreUnavailable
from extproc.store.space import Space

SQLITE_FILE = "extproc.db"
WAIT_SECONDS = 3  # for a connection, or for SQLite's lock
LOG_BYTES = 8 * 1024 * 1024  # what SQLite's write-ahead log shrinks back to

# Settings last for one transaction, because a pooler gives the session to others afterwards.
# A replica that freezes in a transaction must not keep its locks.
_POSTGRES_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '15s'"
# With the last, the server notices that we have hung up. It is unknown before version 14, and on Windows.
_POSTGRES_REPORT = """SET LOCAL jit = off; SET LOCAL work_mem = '64MB';
DO $$ BEGIN
    SET LOCAL client_connection_check_interval = '250ms';
EXCEPTION WHEN undefined_object OR invalid_parameter_value THEN NULL;
END $$"""


class Unusable(StoreUnavailable):
    """The database answers, but is not one that keeps what we write."""


class Sqlite:
    """A store in one file of the data directory."""

    url = "sqlite://"
    writers = 1
    begin_write = "BEGIN IMMEDIATE"
    begin_read = "BEGIN"
    begin_report = "BEGIN"

    def __init__(self, directory: str, *, create: bool = True) -> None:
        self._path = Path(directory).expanduser().absolute() / SQLITE_FILE
        self.name = str(self._path)
        if not (create or self._path.is_file()):
            raise ConfigError(f"there is no store in {directory}: {SQLITE_FILE} is missing")
        try:
            if not self._path.is_file():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(0o600)  # batches hold prompts
            self._opened = self._path.stat()
        except OSError as error:
            raise ConfigError(f"cannot use the data directory {directory}: {error.strerror}") from None

    def connect(self) -> Any:
        is_new = self._stat().st_size == 0
        connection = sqlite3.connect(
            self._path, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        if is_new:  # only then can it be made to give deleted pages back to the volume
            connection.execute("PRAGMA auto_vacuum=FULL")
        connection.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA journal_size_limit={LOG_BYTES}"
        )
        return connection

    def check(self, _db: Connection) -> None:
        """Raises Unusable if what is written through this connection would not be kept."""
        self._stat()

    def space(self, db: Connection) -> Space:
        used_bytes = db.exec_driver_sql(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).scalar_one()
        # Negative while new pages are only in the log.
        unused_bytes = self._stat().st_size - used_bytes
        volume = shutil.disk_usage(self._path)
        return Space(volume.total, max(0, volume.free + unused_bytes))

    def interrupt(self, connection: Any) -> None:
        connection.interrupt()

    def _stat(self) -> os.stat_result:
        """Raises if the file that we opened has left its place. SQLite would write on, for nobody to read."""
        try:
            found = self._path.stat()
        except OSError as error:
            raise Unusable(f"its file is gone: {error.strerror}") from None
        if not os.path.samestat(found, self._opened):
            raise Unusable("its file was replaced; restart to use the new one")
        return found


class Postgres:
    """A store on a PostgreSQL server."""

    url = "postgresql+psycopg://"
    writers = 3
    begin_write = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {_POSTGRES_LIMIT}"
    begin_read = f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; {_POSTGRES_LIMIT}"
    begin_report = f"{begin_read}; {_POSTGRES_REPORT}"

    def __init__(self, url: str, *, needs_writes: bool = True) -> None:
        import psycopg

        try:
            given = psycopg.conninfo.conninfo_to_dict(url.replace(self.url, "postgresql://", 1))
        except (psycopg.Error, UnicodeError):
            given = {}
        # The messages leave the URL out. With an unescaped @ or /, part of a password lands in these fields.
        place = "{host}:{port}/{dbname}".format_map({"host": "", "port": 5432, "dbname": ""} | given)
        if not given or "@" in place:
            raise ConfigError(
                "`database` must be a URL like postgresql://USER:PASSWORD@HOST:PORT/NAME, with the password "
                "percent-encoded. For SQLite, set `dataDir` instead."
            )
        self.name = f"PostgreSQL at {place}"
        self._needs_writes = needs_writes
        self._settings: dict[str, Any] = {"connect_timeout": WAIT_SECONDS, "application_name": "llm-extproc"}
        # Not for a single host: a pooler may go on saying that it is a standby after its promotion.
        if needs_writes and "," in str(given.get("host")):
            self._settings["target_session_attrs"] = "read-write"
        self._settings |= given | {"client_encoding": "utf8"}

    def connect(self) -> Any:
        import psycopg

        # A pooler may run the next transaction in a session that lacks our prepared statements.
        return psycopg.connect(**self._settings, prepare_threshold=None)

    def check(self, db: Connection) -> None:
        if self._needs_writes and db.exec_driver_sql("SHOW transaction_read_only").scalar() == "on":
            # New connections look the name up again, and may find the new primary.
            db.invalidate()
            db.engine.dispose()
            raise Unusable("it takes no writes: it is a standby, or is set to read-only")

    def space(self, _db: Connection) -> None:
        """A server does not tell its clients how full its disk is."""

    def interrupt(self, connection: Any) -> None:
        """Shuts the socket, since a server that hangs would not answer a request to cancel either."""
        with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


Driver = Sqlite | Postgres


def insert_or(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that takes an ON CONFLICT clause."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def database_time(db: Connection) -> ColumnElement[int]:
    """The Unix time by the database's clock, on which replicas agree even if their own clocks do not."""
    if db.dialect.name == "sqlite":
        return cast(func.strftime("%s", "now"), BigInteger)
    return cast(func.floor(extract("epoch", func.statement_timestamp())), BigInteger)


def month_of(db: Connection, time: ColumnElement[int]) -> ColumnElement[int]:
    """The start of a Unix time's UTC month."""
    if db.dialect.name == "sqlite":
        return cast(func.strftime("%s", time, "unixepoch", "start of month"), BigInteger)
    in_utc = func.timezone("UTC", func.to_timestamp(time))
    return cast(extract("epoch", func.date_trunc("month", in_utc)), BigInteger)


def driver_for(database: str | None, data_dir: str | None, *, only_to_read: bool = False) -> Driver:
    if database:
        return Postgres(database, needs_writes=not only_to_read)
    return Sqlite(data_dir or "", create=not only_to_read)
