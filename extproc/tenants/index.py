"""One source's tenants in memory, under each key by which they are looked up."""

import math
from collections.abc import Iterable, Mapping

from extproc.config.schema import Config
from extproc.tenants.records import KeyRecord, Record, ServiceAccount, TenantRecord


class TenantIndex:
    """Nothing leaves it: what is archived, deleted or revoked stays, marked as such."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.tenants: dict[str, TenantRecord] = {}
        self.keys_by_digest: dict[str, KeyRecord] = {}
        self._ids_by_name: dict[str, list[str]] = {}
        self._accounts: dict[str, dict[str, ServiceAccount]] = {}
        self._keys: dict[str, dict[str, KeyRecord]] = {}
        for record in records:
            self.put(record)

    def named(self, name: str) -> TenantRecord | None:
        """An archived tenant only if no active one has taken its name."""
        namesakes = (self.tenants[tenant_id] for tenant_id in self._ids_by_name.get(name, ()))
        return max(namesakes, key=lambda tenant: tenant.archived_at or math.inf, default=None)

    def accounts_of(self, tenant_id: str) -> Mapping[str, ServiceAccount]:
        return self._accounts.get(tenant_id, {})

    def keys_of(self, tenant_id: str) -> Mapping[str, KeyRecord]:
        return self._keys.get(tenant_id, {})

    def put(self, record: Record) -> None:
        """Adds a record, or replaces the one with its id."""
        if isinstance(record, KeyRecord):
            self.keys_by_digest[record.digest] = record
            self._keys.setdefault(record.tenant, {})[record.id] = record
        elif isinstance(record, ServiceAccount):
            self._accounts.setdefault(record.tenant, {})[record.id] = record
        else:
            if earlier := self.tenants.get(record.id):
                self._ids_by_name[earlier.name].remove(record.id)
            self.tenants[record.id] = record
            self._ids_by_name.setdefault(record.name, []).append(record.id)


def index_of_config(config: Config) -> TenantIndex:
    index = TenantIndex()
    for tenant in config.tenants:
        index.put(TenantRecord(id=tenant.name, name=tenant.name, rules=tenant.rules, labels=tenant.labels))
        # Of keys that share a name, the one that lasts longest stands for all.
        for key in sorted(tenant.full_keys, key=lambda key: key.expires_at or math.inf):
            index.put(
                KeyRecord(
                    id=key.id,
                    tenant=tenant.name,
                    name=key.id,
                    digest=key.digest,
                    limits=key.limits,
                    expires_at=key.expires_at,
                )
            )
    return index
