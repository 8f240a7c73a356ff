"""Copies an SQLite store into PostgreSQL, in one transaction."""

from sqlalchemy import Connection, NullPool, Table, create_engine, exc, insert, select

from extproc.domain.ledger import Counts, UsageKey
from extproc.store.database import opened
from extproc.store.drivers import Postgres, Sqlite
from extproc.store.ledger import add_usage
from extproc.store.migrations import REVISION, revision_of
from extproc.store.schema import (
    compatibility,
    key_use,
    metadata,
    usage,
    usage_rollup_mark,
    usage_rollups,
    usage_writers,
)
from extproc.store.tenants import add_key_use, last_position

ROWS_AT_ONCE = 100

_NOT_COPIED = (compatibility, usage_rollups, usage_rollup_mark)  # the target keeps its own


async def move(source: Sqlite, target: Postgres) -> dict[str, int]:
    """Gives each table's number of rows. Usage is added to any that the target has."""
    async with opened(source), opened(target) as database:
        return await database.write(lambda db: _copy_all(source, db), seconds=None)


def _copy_all(source: Sqlite, target: Connection) -> dict[str, int]:
    with create_engine(source.url, creator=source.connect, poolclass=NullPool).begin() as db:
        db.exec_driver_sql(source.begin_read)
        if revision_of(db) > REVISION:
            raise OSError("a newer release wrote this store; move it with that release")
        changes_there = last_position(target).sequence
        try:
            return {
                table.name: _copy(table, db, target, changes_there)
                for table in metadata.sorted_tables
                if table not in _NOT_COPIED
            }
        except exc.IntegrityError:  # every id is random, so a clash means the same rows
            raise OSError("this store is already in that database; nothing was copied") from None


def _copy(table: Table, source: Connection, target: Connection, changes_there: int) -> int:
    count = 0
    width = len(UsageKey._fields)
    for rows in source.execute(select(table)).partitions(ROWS_AT_ONCE):
        if table is usage:
            add_usage(target, ((UsageKey(*row[:width]), Counts(*row[width:])) for row in rows))
        elif table is key_use:
            add_key_use(target, [tuple(row) for row in rows])
        elif "sequence" in table.c and table is not usage_writers:
            # Our audit log goes after the target's own, so its replicas take our tenants in as changes.
            moved = [row._asdict() | {"sequence": changes_there + row.sequence} for row in rows]
            target.execute(insert(table), moved)
        else:
            target.execute(insert(table), [row._asdict() for row in rows])
        count += len(rows)
    return count
