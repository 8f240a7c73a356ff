"""Batches and their lines. Whatever changes a batch or its lines first locks the batch's row."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import Connection, bindparam, case, delete, false, func, insert, select, update

from extproc.domain.batches import (
    COMPLETION_WINDOW_SECONDS,
    RUNNABLE,
    STOPPING,
    Batch,
    File,
    Line,
    LineResult,
    Page,
    new_id,
)
from extproc.domain.storage import StoreUnavailable, storable
from extproc.domain.values import Refusal
from extproc.store import rows
from extproc.store.database import Database, Tables, reads, writes
from extproc.store.drivers import database_time, insert_or
from extproc.store.ledger import add_usage
from extproc.store.schema import batch_lines, batches, files
from extproc.store.space import check_space

LEASE_SECONDS = 5
MAX_UNFINISHED = 1000  # of one tenant

_COLUMNS = rows.columns_of(batches, Batch)
_TOKENS = ("input_tokens", "cached_input_tokens", "output_tokens", "reasoning_tokens")
_OVERDUE = select(batches.c.id).where(
    batches.c.status.in_(RUNNABLE), batches.c.expires_at <= bindparam("now")
)
_EXPIRE = (
    update(batches)
    .where(batches.c.id.in_(_OVERDUE.with_for_update(skip_locked=True)))
    .values(status="finalizing", finalizing_at=bindparam("now"), expired_at=bindparam("now"))
)


class SqlBatches(Tables):
    """The `BatchStore` in SQL."""

    def __init__(self, database: Database, keeps_ledger: bool) -> None:
        super().__init__(database)
        self._keeps_ledger = keeps_ledger

    @writes
    def create(self, db: Connection, batch: Batch, quota: int) -> None:
        rows.check_quota(db, batch.tenant, quota)
        count = select(func.count()).where(batches.c.tenant == batch.tenant, rows.is_unfinished)
        if db.execute(count).scalar_one() >= MAX_UNFINISHED:
            raise Refusal(429, "too_many_batches", f"You already have {MAX_UNFINISHED} unfinished batches.")
        db.execute(insert(batches).values(**asdict(batch), leased_until=0))
        check_space(db, self.database.measure_space(db))

    @reads
    def find(self, db: Connection, tenant: str, batch_id: str) -> Batch | None:
        wanted = (batches.c.tenant == tenant, batches.c.id == storable(batch_id))
        return next(iter(rows.read_page(db, batches, Batch, Page(1), *wanted)), None)

    @reads
    def newest(
        self, db: Connection, tenant: str | None, page: Page, has_ended: bool | None = None
    ) -> list[Batch]:
        where = [batches.c.tenant == storable(tenant)] if tenant else []
        if has_ended is not None:
            is_unfinished = batches.c.status.in_(RUNNABLE + STOPPING)
            where.append(~is_unfinished if has_ended else is_unfinished)
        return rows.read_page(db, batches, Batch, page, *where)

    @writes
    def start(self, db: Connection, batch_id: str) -> Batch:
        batch = _lock(db, batch_id)
        if not batch.deferred:
            return batch
        return _change(db, batch, deferred=False, expires_at=rows.now() + COMPLETION_WINDOW_SECONDS)

    @writes
    def cancel(self, db: Connection, batch_id: str) -> Batch:
        batch = _lock(db, batch_id)
        if batch.status not in RUNNABLE:
            return batch
        return _change(db, batch, **_becoming("cancelling"), deferred=False)

    @writes
    def renew(self, db: Connection, owner: str, batch_ids: Collection[str]) -> list[Batch]:
        extend = update(batches).where(batches.c.owner == owner, batches.c.id.in_(batch_ids))
        extend = extend.values(leased_until=database_time(db) + LEASE_SECONDS)
        return [rows.shaped(Batch, row) for row in db.execute(extend.returning(*_COLUMNS))]

    @writes
    def claim(
        self, db: Connection, owner: str, held: Collection[str], busy: Collection[str] | None
    ) -> Batch | None:
        db.execute(_EXPIRE, {"now": rows.now()})
        has_room = false() if busy is None else batches.c.tenant.not_in(busy)
        is_stopping = batches.c.status.in_(STOPPING)
        # Without an owner, `leased_until` is the end of a pause, or 0.
        has_no_owner = batches.c.owner.is_(None)
        is_free = (batches.c.leased_until < database_time(db)) | (has_no_owner & is_stopping)
        query = (
            select(*_COLUMNS)
            .where(rows.is_unfinished, ~batches.c.deferred, is_free, batches.c.id.not_in(held))
            .where(has_room | is_stopping)
            .order_by(case((has_no_owner, batches.c.leased_until), else_=0), batches.c.id)
        )
        row = db.execute(query.limit(1).with_for_update(skip_locked=True)).first()
        if row is None:
            return None
        lease = {"owner": owner, "leased_until": database_time(db) + LEASE_SECONDS}
        db.execute(update(batches).where(batches.c.id == row.id).values(lease))
        return rows.shaped(Batch, row)

    @writes
    def release(self, db: Connection, owner: str, batch_id: str, pause_seconds: int = 0) -> None:
        paused_until = rows.now() + pause_seconds if pause_seconds else 0
        ours = (batches.c.id == batch_id, batches.c.owner == owner)
        db.execute(update(batches).where(*ours).values(owner=None, leased_until=paused_until))

    @writes
    def add_lines(self, db: Connection, batch_id: str, lines: Sequence[Line]) -> None:
        if _is_unread(_lock(db, batch_id)):
            values = [{"batch_id": batch_id, "size": len(line.data), **line._asdict()} for line in lines]
            db.execute(insert_or(db, batch_lines).on_conflict_do_nothing(), values)

    @writes
    def accept(self, db: Connection, batch_id: str, model: str | None = None) -> Batch:
        batch = _lock(db, batch_id)
        if not _is_unread(batch):
            return batch
        count = select(func.count()).where(batch_lines.c.batch_id == batch_id)
        bad = count.add_columns(func.sum(batch_lines.c.size)).where(batch_lines.c.state == "error")
        failed, size = db.execute(bad).one()
        status = _becoming("in_progress") if batch.status == "validating" else {}
        return _change(
            db,
            batch,
            model=model and storable(model),
            total=db.scalar(count),
            failed=failed,
            error_size=size or 0,
            **status,
        )

    @writes
    def reject(self, db: Connection, batch_id: str, errors: str) -> None:
        batch = _lock(db, batch_id)
        if _is_unread(batch):
            db.execute(delete(batch_lines).where(batch_lines.c.batch_id == batch_id))
            _change(db, batch, errors=errors, **_ending(batch, "failed"))

    @reads
    def pending(self, db: Connection, batch_id: str, after: bytes) -> list[Line]:
        space = self.database.measure_space(db)
        status = select(batches.c.status).where(batches.c.id == batch_id)
        if space and space.is_too_low_for_results and db.scalar(status) not in STOPPING:
            raise StoreUnavailable("the rest of the volume is kept for the ledger")
        return rows.read_lines(db, batch_id, "pending", "sort_key", after)

    @writes
    def record(self, db: Connection, batch_id: str, results: Sequence[LineResult]) -> None:
        batch = _lock(db, batch_id)
        of_batch = batch_lines.c.batch_id == batch_id
        by_number = {result.number: result for result in results}
        states = select(batch_lines.c.number, batch_lines.c.state).where(
            of_batch, batch_lines.c.number.in_(by_number)
        )
        fresh = [by_number[number] for number, state in db.execute(states) if state == "pending"]
        if not fresh:
            return
        sums = Counter[str]()
        changes = []
        for number, verdict, data, entry in fresh:
            state = "output" if verdict == "completed" else "error"
            changes.append({"line": number, "state": state, "data": data, "size": len(data)})
            sums.update({verdict: 1, f"{state}_size": len(data)})
            sums.update({name: getattr(entry[1], name) for name in _TOKENS} if entry else {})
        db.execute(update(batch_lines).where(of_batch, batch_lines.c.number == bindparam("line")), changes)
        batch = _change(db, batch, **{name: getattr(batch, name) + more for name, more in sums.items()})
        if batch.status == "in_progress" and _is_answered(batch):
            _change(db, batch, **_becoming("finalizing"))
        if self._keeps_ledger:
            add_usage(db, (result.entry for result in fresh if result.entry))

    @writes
    def close(self, db: Connection, batch_id: str) -> None:
        batch = _lock(db, batch_id)
        if batch.status in STOPPING and _is_answered(batch):
            output = _make_file(db, batch, "output", batch.output_size)
            errors = _make_file(db, batch, "error", batch.error_size)
            _change(db, batch, output_file_id=output, error_file_id=errors, **_ending(batch, "completed"))


def cancel_batches(db: Connection, tenant: str, key_name: str | None = None) -> None:
    """Cancels all that a tenant has running, or that one of its keys made."""
    cancel = update(batches).where(batches.c.tenant == tenant, batches.c.status.in_(RUNNABLE))
    if key_name is not None:
        cancel = cancel.where(batches.c.key_name == key_name)
    db.execute(cancel.values(**_becoming("cancelling"), deferred=False))


def _lock(db: Connection, batch_id: str) -> Batch:
    return rows.shaped(
        Batch, db.execute(select(*_COLUMNS).where(batches.c.id == batch_id).with_for_update()).one()
    )


def _change(db: Connection, batch: Batch, **values: Any) -> Batch:
    db.execute(update(batches).where(batches.c.id == batch.id), values)
    return replace(batch, **values)


def _becoming(status: str) -> dict[str, Any]:
    return {"status": status, f"{status}_at": rows.now()}


def _ending(batch: Batch, otherwise: str) -> dict[str, Any]:
    """The changes that end a batch: as expired, as cancelled, or else with the status `otherwise`."""
    if batch.expired_at:
        return {"status": "expired"}
    return _becoming("cancelled" if batch.status == "cancelling" else otherwise)


def _is_unread(batch: Batch) -> bool:
    return not batch.total and batch.status in RUNNABLE + STOPPING


def _is_answered(batch: Batch) -> bool:
    return batch.completed + batch.failed + batch.cancelled == batch.total > 0


def _make_file(db: Connection, batch: Batch, state: str, size: int) -> str | None:
    if not size:
        return None
    file = File(
        id=new_id("file-"),
        tenant=batch.tenant,
        filename=f"{batch.id}_{state}.jsonl",
        purpose="batch_output",
        size=size,
        created_at=rows.now(),
        expires_at=rows.now() + batch.output_lifetime,
        batch_id=batch.id,
        line_state=state,
    )
    db.execute(insert(files).values(**asdict(file), visible=True))
    return file.id
