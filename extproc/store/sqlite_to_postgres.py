"""Copies an SQLite store into PostgreSQL, in one transaction."""

from sqlalchemy import Connection, NullPool, Table, create_engine, exc, insert, select

from extproc.domain.ledger import Counts, UsageKey
from extproc.store.database import opened
from extproc.store.drivers import Postgres, Sqlite
from extproc.store.ledger import add_usage
from extproc.store.migrations import REVISION, revision_of
from extproc.store.schema import compatibility, metadata, usage

ROWS_AT_ONCE = 100


async def move(source: Sqlite, target: Postgres) -> dict[str, int]:
    """Gives each table's number of rows. Usage is added to any that the target has."""
    async with opened(source), opened(target) as database:
        return await database.write(lambda db: _copy_all(source, db), seconds=None)


def _copy_all(source: Sqlite, target: Connection) -> dict[str, int]:
    with create_engine(source.url, creator=source.connect, poolclass=NullPool).begin() as db:
        db.exec_driver_sql(source.begin_read)
        if revision_of(db) > REVISION:
            raise OSError("a newer release wrote this store; move it with that release")
        try:
            return {
                table.name: _copy(table, db, target)
                for table in metadata.sorted_tables
                if table is not compatibility
            }
        except exc.IntegrityError:  # every id is random, so a clash means the same rows
            raise OSError("this store is already in that database; nothing was copied") from None


def _copy(table: Table, source: Connection, target: Connection) -> int:
    count = 0
    width = len(UsageKey._fields)
    for rows in source.execute(select(table)).partitions(ROWS_AT_ONCE):
        if table is usage:
            add_usage(target, ((UsageKey(*row[:width]), Counts(*row[width:])) for row in rows))
        else:
            target.execute(insert(table), [row._asdict() for row in rows])
        count += len(rows)
    return count
