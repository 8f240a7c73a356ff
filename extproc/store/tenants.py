"""Tenants, service accounts, keys and the audit log in SQL."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import structlog
from msgspec.structs import asdict
from sqlalchemy import Connection, Table, insert, select

from extproc.config.tenants import Limit, TenantRules
from extproc.domain.storage import storable
from extproc.domain.values import Refusal
from extproc.store import rows
from extproc.store.batches import cancel_batches
from extproc.store.database import Tables, reads, writes
from extproc.store.drivers import insert_or
from extproc.store.schema import api_keys, audit_log, key_use, service_accounts, tenants
from extproc.tenants.records import AuditEvent, KeyRecord, Record, ServiceAccount, TenantRecord
from extproc.tenants.stored import AuditQuery, Position, Update

ROWS_AT_ONCE = 500

_TABLES: dict[type[Record], Table] = {
    TenantRecord: tenants,
    ServiceAccount: service_accounts,
    KeyRecord: api_keys,
}
_JSON_COLUMNS = ("rules", "labels", "limits", "details")
_RECURRING_COLUMNS = {"id", "tenant", "account", "name", "role", "created_at"}
_LAST_POSITION = select(audit_log.c.sequence, audit_log.c.id).order_by(audit_log.c.sequence.desc()).limit(1)
# What stands in for rules or limits that a newer release wrote, and that this one cannot read.
_CLOSED_RULES = TenantRules(suspended=True)
_CLOSED_LIMITS = (Limit(concurrent=0),)

log = structlog.get_logger()


class SqlTenants(Tables):
    """Implements `TenantStore`."""

    async def read_since(self, position: Position | None) -> Update | None:
        return await self.database.read_urgently(lambda db: _read_since(db, position))

    @writes
    def append(
        self, db: Connection, after: int, events: Sequence[AuditEvent], records: Sequence[Record]
    ) -> bool:
        first, *rest = (_row_of(event, sequence) for sequence, event in enumerate(events, after + 1))
        claim = insert_or(db, audit_log).values(first).on_conflict_do_nothing()
        if db.scalar(claim.returning(audit_log.c.sequence)) is None:
            return False
        if rest:
            db.execute(insert(audit_log), rest)
        for shape, table in _TABLES.items():
            if changed := [_row_of(each, after + len(events)) for each in records if isinstance(each, shape)]:
                upsert = insert_or(db, table)
                replacing = {name: upsert.excluded[name] for name in changed[0] if name != "id"}
                db.execute(upsert.on_conflict_do_update(index_elements=["id"], set_=replacing), changed)
        for record in records:
            if isinstance(record, KeyRecord) and record.revoked_at is not None:
                cancel_batches(db, record.tenant, record.id)
            elif isinstance(record, TenantRecord) and record.archived_at is not None:
                cancel_batches(db, record.id)
        return True

    @reads
    def audit_log(self, db: Connection, query: AuditQuery) -> list[AuditEvent]:
        column = audit_log.c
        found = select(*rows.columns_of(audit_log, AuditEvent)).limit(query.limit)
        found = found.where(column.effective_at.between(query.earliest, query.latest))
        for name, wanted in (("type", query.types), ("tenant", query.tenants), ("resource", query.resources)):
            if wanted:
                found = found.where(column[name].in_([storable(value) for value in wanted]))
        if query.after:
            found = found.where(column.sequence < _sequence_of(db, query.after))
        if query.before:
            found = found.where(column.sequence > _sequence_of(db, query.before))
        found = found.order_by(column.sequence if query.before else column.sequence.desc())
        return [
            AuditEvent(**{**row, "details": msgspec.json.decode(row["details"])})
            for row in db.execute(found).mappings()
        ]

    @writes
    def note_use(self, db: Connection, used_at: Mapping[tuple[str, str], int]) -> None:
        add_key_use(db, [(*ids, at) for ids, at in used_at.items()])

    @reads
    def last_use(self, db: Connection, tenant_id: str, key_ids: Collection[str]) -> dict[str, int]:
        its = (key_use.c.tenant == tenant_id, key_use.c.key_id.in_(key_ids))
        return {row.key_id: row.used_at for row in db.execute(select(key_use).where(*its))}


def add_key_use(db: Connection, uses: Sequence[tuple[Any, ...]]) -> None:
    upsert = insert_or(db, key_use)
    upsert = upsert.on_conflict_do_update(
        index_elements=key_use.primary_key,
        set_={"used_at": upsert.excluded.used_at},
        where=key_use.c.used_at < upsert.excluded.used_at,
    )
    # In one order, or two replicas could deadlock.
    db.execute(upsert, [dict(zip(key_use.c.keys(), use, strict=True)) for use in sorted(uses)])


def last_position(db: Connection) -> Position:
    return Position(*db.execute(_LAST_POSITION).first() or ())


def _read_since(db: Connection, known: Position | None) -> Update | None:
    # The position comes first. A row that changes in the meantime is then read twice, and never missed.
    position = last_position(db)
    if position == known:
        return None
    if known is not None and (known.sequence == 0 or _is_in_log(db, known)):
        return Update(position, list(_records_since(db, known.sequence)), is_whole=False)
    return Update(position, list(_records_since(db, 0)), is_whole=True)


def _is_in_log(db: Connection, position: Position) -> bool:
    there = db.scalar(select(audit_log.c.id).where(audit_log.c.sequence == position.sequence))
    return bool(there == position.event_id)


def _records_since(db: Connection, sequence: int) -> Iterator[Record]:
    seen: dict[object, object] = {}  # ids, names and times recur, and one copy of each is enough
    for shape, table in _TABLES.items():
        changed = select(*rows.columns_of(table, shape)).where(table.c.sequence > sequence)
        # A whole table at once would take several times the memory of the records, and keep it.
        for row in db.execute(changed, execution_options={"yield_per": ROWS_AT_ONCE}):
            values = dict(zip(shape.__struct_fields__, row, strict=True))
            for name in _RECURRING_COLUMNS & values.keys():
                values[name] = seen.setdefault(values[name], values[name])
            if shape is TenantRecord:
                values |= {"rules": _rules_from(row.rules), "labels": msgspec.json.decode(row.labels)}
            elif shape is KeyRecord:
                values["limits"] = _limits_from(row.limits)
            yield shape(**values)


@lru_cache(256)
def _rules_from(text: str) -> TenantRules:
    try:
        return msgspec.json.decode(text, type=TenantRules)
    except msgspec.ValidationError as error:
        log.error("a stored tenant's rules are unreadable, so it is suspended", error=str(error))
        return _CLOSED_RULES


@lru_cache(256)
def _limits_from(text: str) -> tuple[Limit, ...]:
    try:
        return msgspec.json.decode(text, type=tuple[Limit, ...])
    except msgspec.ValidationError as error:
        log.error("a stored key's limits are unreadable, so its requests are refused", error=str(error))
        return _CLOSED_LIMITS


def _row_of(value: Record | AuditEvent, sequence: int) -> dict[str, Any]:
    row = asdict(value)
    as_json = {name: msgspec.json.encode(row[name]).decode() for name in _JSON_COLUMNS if name in row}
    return row | as_json | {"sequence": sequence}


def _sequence_of(db: Connection, event_id: str) -> int:
    sequence = db.scalar(select(audit_log.c.sequence).where(audit_log.c.id == storable(event_id)))
    if sequence is None:
        raise Refusal(400, "invalid_parameter", "`after` and `before` must be ids from the audit log.")
    return int(sequence)
