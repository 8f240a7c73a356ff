"""All that differs between SQLite and PostgreSQL."""

import os
import socket
import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, Table, cast, extract, func
from sqlalchemy.dialects import postgresql, sqlite

from extproc.config import ConfigError

SQLITE_FILE = "extproc.db"
WAIT_SECONDS = 3  # for a connection, or for SQLite's lock

# Settings last for one transaction, because a pooler gives the session to others afterwards.
# A replica that freezes in a transaction must not keep its locks.
_POSTGRES_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '15s'"
# With the last, the server notices that we have hung up. It is unknown before version 14, and on Windows.
_POSTGRES_REPORT = """SET LOCAL jit = off; SET LOCAL work_mem = '64MB';
DO $$ BEGIN
    SET LOCAL client_connection_check_interval = '250ms';
EXCEPTION WHEN undefined_object OR invalid_parameter_value THEN NULL;
END $$"""


class Sqlite:
    """A store in one file of the data directory."""

    url = "sqlite://"
    writers = 1
    begin_write = "BEGIN IMMEDIATE"
    begin_read = "BEGIN"
    begin_report = "BEGIN"

    def __init__(self, directory: str, *, create: bool = True) -> None:
        self._path = Path(directory).expanduser() / SQLITE_FILE
        self.name = str(self._path)
        if self._path.is_file():
            return
        if not create:
            raise ConfigError(f"there is no store in {directory}: {SQLITE_FILE} is missing")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)  # batches hold prompts
        except OSError as error:
            raise ConfigError(f"cannot use the data directory {directory}: {error.strerror}") from None

    def connect(self) -> Any:
        connection = sqlite3.connect(
            self._path, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA journal_size_limit=67108864"
        )
        return connection

    def interrupt(self, connection: Any) -> None:
        connection.interrupt()


class Postgres:
    """A store on a PostgreSQL server."""

    url = "postgresql+psycopg://"
    writers = 3
    begin_write = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {_POSTGRES_LIMIT}"
    begin_read = f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; {_POSTGRES_LIMIT}"
    begin_report = f"{begin_read}; {_POSTGRES_REPORT}"

    def __init__(self, url: str) -> None:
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
        self._settings: dict[str, Any] = {"connect_timeout": WAIT_SECONDS, "application_name": "llm-extproc"}
        self._settings |= given | {"client_encoding": "utf8"}

    def connect(self) -> Any:
        import psycopg

        # A pooler may run the next transaction in a session that lacks our prepared statements.
        return psycopg.connect(**self._settings, prepare_threshold=None)

    def interrupt(self, connection: Any) -> None:
        """Shuts the socket, since a server that hangs would not answer a request to cancel either."""
        with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


Driver = Sqlite | Postgres


def insert_or(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that takes an ON CONFLICT clause."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def month_of(db: Connection, time: ColumnElement[int]) -> ColumnElement[int]:
    """The start of a Unix time's UTC month."""
    if db.dialect.name == "sqlite":
        return cast(func.strftime("%s", time, "unixepoch", "start of month"), BigInteger)
    in_utc = func.timezone("UTC", func.to_timestamp(time))
    return cast(extract("epoch", func.date_trunc("month", in_utc)), BigInteger)


def driver_for(database: str | None, data_dir: str | None, *, create: bool = True) -> Driver:
    return Postgres(database) if database else Sqlite(data_dir or "", create=create)
