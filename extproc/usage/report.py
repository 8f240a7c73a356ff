"""The report of `GET /usage` and `extproc usage`: the ledger's sums, and who each tenant is."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from extproc.domain.ledger import DIMENSIONS, Counts, Ledger, UsageQuery, UsageRow, window
from extproc.domain.values import NANOS_PER_UNIT, Refusal
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.records import TenantRecord

Row = dict[str, Any]

COLUMNS = [name.replace("micros", "seconds") for name in Counts._fields]
LABEL_PREFIX = "labels."
MAX_GROUPS = 32
GROUPS_HELP = f"{', '.join(DIMENSIONS)}, tenant_name, {LABEL_PREFIX}NAME"


def are_groups(names: Sequence[str]) -> bool:
    return len(names) <= MAX_GROUPS and all(name in DIMENSIONS or _is_of_tenant(name) for name in names)


def period_of(query: UsageQuery, bucket_start: int) -> Row:
    """The time that a row covers: the part of its bucket that was asked for."""
    start, end = window(query.bucket, bucket_start) if query.bucket else (query.start, query.end)
    return {"period_start": max(start, query.start), "period_end": min(end, query.end)}


class Reports:
    """Joins the ledger to the tenants' present names and labels, which the ledger does not store."""

    def __init__(self, ledger: Ledger, tenants: TenantDirectory) -> None:
        self._ledger = ledger
        self._tenants = tenants

    def resolved(self, query: UsageQuery) -> UsageQuery:
        """An operator's query, with the id of each tenant that it asks for by name. Raises Refusal.

        The name stays in the filter, since it was the id of a team that has moved out of the config file.
        """
        self._check_labels(query.group_by)
        if not (given := query.only.get("tenant")):
            return query
        ids = [self._tenants.id_of(str(each)) for each in given]
        return replace(query, only={**query.only, "tenant": [*given, *ids]})

    async def rows(self, query: UsageQuery) -> Iterator[Row]:
        """`query` may group by `tenant_name` and labels too. The rows are made as they are read."""
        dimensions = dict.fromkeys("tenant" if _is_of_tenant(name) else name for name in query.group_by)
        found = await self._ledger.usage(replace(query, group_by=tuple(dimensions)))
        if any(map(_is_of_tenant, query.group_by)):
            found = await asyncio.to_thread(self._regrouped, found, query.group_by)
        return (self._described(row, query) for row in found)

    def _check_labels(self, groups: Iterable[str]) -> None:
        """Raises Refusal for a label that no tenant has, which would put everyone in one group."""
        for group in groups:
            label = group.removeprefix(LABEL_PREFIX)
            if label == group:
                continue
            if not any(label in tenant.labels for tenant in self._tenants.tenants(include_archived=True)):
                raise Refusal(400, "invalid_parameter", f"No tenant has the label `{label}` to group by.")

    def _regrouped(self, rows: Iterable[UsageRow], groups: Sequence[str]) -> list[UsageRow]:
        sums: dict[tuple[int, tuple[str | bool, ...]], Counts] = {}
        for row in rows:
            tenant = self._tenant_of(row)
            values = tuple(_value_of(group, row, tenant) for group in groups)
            sums[row.start, values] = row.counts.plus(sums.get((row.start, values), Counts()))
        return [
            UsageRow(start, dict(zip(groups, values, strict=True)), counts)
            for (start, values), counts in sorted(sums.items())
        ]

    def _described(self, row: UsageRow, query: UsageQuery) -> Row:
        described = {
            "start_time": row.start,
            **row.group,
            **dict(zip(COLUMNS, row.counts, strict=True)),
            "cost": f"{Decimal(row.counts.cost) / NANOS_PER_UNIT:f}",  # as text, which no reader rounds
            "first_token_seconds": row.counts.first_token_micros / 1e6,
            **period_of(query, row.start),
        }
        if "tenant" in row.group:
            tenant = self._tenant_of(row)
            described |= {"tenant_name": tenant.name, "labels": dict(tenant.labels)}
        return described

    def _tenant_of(self, row: UsageRow) -> TenantRecord:
        """One that is not declared, or no longer, goes by its id."""
        tenant_id = str(row.group["tenant"])
        return self._tenants.tenant(tenant_id) or TenantRecord(id=tenant_id, name=tenant_id)


def _is_of_tenant(group: str) -> bool:
    return group == "tenant_name" or group.startswith(LABEL_PREFIX)


def _value_of(group: str, row: UsageRow, tenant: TenantRecord) -> str | bool:
    if group == "tenant_name":
        return tenant.name
    if group.startswith(LABEL_PREFIX):
        return tenant.labels.get(group.removeprefix(LABEL_PREFIX), "")
    return row.group[group]
