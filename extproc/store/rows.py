"""Queries that files and batches share."""

import time
from itertools import accumulate
from typing import Any, TypeVar

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, Row, Table, func, or_, select

from extproc.domain.batches import RUNNABLE, STOPPING, Line, Page
from extproc.domain.storage import storable
from extproc.domain.values import Refusal
from extproc.store.schema import batch_lines, batches, files

LINES_PER_READ = 256
BYTES_PER_READ = 1024 * 1024

T = TypeVar("T", bound=Struct)

is_unfinished = batches.c.status.in_(RUNNABLE + STOPPING)


def now() -> int:
    return int(time.time())


def is_unexpired() -> ColumnElement[bool]:
    return or_(files.c.expires_at.is_(None), files.c.expires_at > now())


def columns_of(table: Table, shape: type[Struct]) -> list[ColumnElement[Any]]:
    return [table.c[name] for name in shape.__struct_fields__]


def shaped(shape: type[T], row: Row[Any]) -> T:
    return shape(**row._asdict())


def read_page(
    db: Connection, table: Table, shape: type[T], page: Page, *where: ColumnElement[bool]
) -> list[T]:
    key = table.c.id
    after = storable(page.after)
    query = select(*columns_of(table, shape)).where(*where).order_by(key if page.oldest_first else key.desc())
    if after:
        query = query.where(key > after if page.oldest_first else key < after)
    return [shaped(shape, row) for row in db.execute(query.limit(page.limit))]


def read_lines(db: Connection, batch_id: str, state: str, order: str, after: int | bytes) -> list[Line]:
    """The next lines in the order of a column: at least one, and no more than are worth holding at once."""
    # Until its statistics catch up with a new batch, PostgreSQL would sort all of the lines for each few.
    if db.dialect.name == "postgresql":
        db.exec_driver_sql("SET LOCAL enable_sort = off")
    key = batch_lines.c[order]
    of_batch = (batch_lines.c.batch_id == batch_id, batch_lines.c.state == state)
    sizes = select(batch_lines.c.size).where(*of_batch, key > after).order_by(key).limit(LINES_PER_READ)
    fitting = sum(total <= BYTES_PER_READ for total in accumulate(db.scalars(sizes)))
    query = sizes.with_only_columns(*(batch_lines.c[name] for name in Line._fields)).limit(max(1, fitting))
    return [Line(*row) for row in db.execute(query)]


def check_quota(db: Connection, tenant: str, quota: int) -> None:
    """Raises Refusal past the quota. An unfinished batch counts with its input and its results so far."""
    in_files = select(func.sum(files.c.size)).where(files.c.tenant == tenant, is_unexpired())
    held = batches.c.input_size + batches.c.output_size + batches.c.error_size
    in_batches = select(func.sum(held)).where(batches.c.tenant == tenant, is_unfinished)
    if (db.scalar(in_files) or 0) + (db.scalar(in_batches) or 0) > quota:
        message = f"Your files and unfinished batches pass your quota of {quota} bytes. Delete some files."
        raise Refusal(413, "storage_quota_exceeded", message)
