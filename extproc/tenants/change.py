"""What may be done to stored tenants, and what each step writes. There is no I/O here."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from extproc.config.tenants import Limit, TenantRules
from extproc.domain.values import Refusal
from extproc.tenants.index import TenantIndex
from extproc.tenants.records import (
    AuditEvent,
    KeyRecord,
    Record,
    Role,
    ServiceAccount,
    TenantRecord,
    key_digest,
    new_secret,
)

SHOWN_CHARACTERS = 4
_SLUG_LENGTH = 24


class Change:
    """The records and audit events of one transaction. The index is only read. Steps raise Refusal."""

    def __init__(self, index: TenantIndex, now: int, address: str) -> None:
        self.now = now
        self.records: list[Record] = []
        self.events: list[AuditEvent] = []
        self._index = index
        self._address = address

    def create_tenant(self, name: str, rules: TenantRules, labels: Mapping[str, str]) -> TenantRecord:
        self._check_name_is_free(name)
        tenant = TenantRecord(
            id=_new_id("proj", name), name=name, rules=rules, labels=labels, created_at=self.now
        )
        self.records.append(tenant)
        self._log("project.created", tenant, tenant.id, data=to_builtins(_settings_of(tenant)))
        return tenant

    def update_tenant(self, old: TenantRecord, new: TenantRecord) -> TenantRecord:
        if new.name != old.name:
            self._check_name_is_free(new.name)
        self.records.append(new)
        self._log("project.updated", new, new.id, **_difference(_settings_of(old), _settings_of(new)))
        return new

    def update_rate_limit(
        self, tenant: TenantRecord, limits: tuple[Limit, ...], limit_id: str, asked: Mapping[str, int | None]
    ) -> TenantRecord:
        tenant = replace(tenant, rules=replace(tenant.rules, limits=limits))
        self.records.append(tenant)
        self._log("rate_limit.updated", tenant, limit_id, changes_requested=asked)
        return tenant

    def archive_tenant(self, tenant: TenantRecord) -> TenantRecord:
        tenant = replace(tenant, archived_at=self.now)
        self.records.append(tenant)
        self._log("project.archived", tenant, tenant.id)
        return tenant

    def create_account(self, tenant: TenantRecord, name: str, role: Role) -> ServiceAccount:
        account = ServiceAccount(
            id=_new_id("svc", name), tenant=tenant.id, name=name, role=role, created_at=self.now
        )
        self.records.append(account)
        self._log("service_account.created", tenant, account.id, data={"name": name, "role": role})
        return account

    def update_account(
        self, tenant: TenantRecord, old: ServiceAccount, new: ServiceAccount
    ) -> ServiceAccount:
        self.records.append(new)
        self._log("service_account.updated", tenant, new.id, **_difference(asdict(old), asdict(new)))
        return new

    def delete_account(self, tenant: TenantRecord, account: ServiceAccount) -> None:
        for key in self._index.keys_of(tenant.id).values():
            if key.account == account.id and key.revoked_at is None:
                self.revoke_key(tenant, key)
        self.records.append(replace(account, deleted_at=self.now))
        self._log("service_account.deleted", tenant, account.id)

    def create_key(
        self,
        tenant: TenantRecord,
        account: ServiceAccount,
        name: str,
        limits: tuple[Limit, ...],
        expires_at: int | None,
    ) -> tuple[KeyRecord, str]:
        """Gives the key and its secret, which is written nowhere."""
        secret = new_secret()
        key = KeyRecord(
            id=_new_id("key", name),
            tenant=tenant.id,
            name=name,
            digest=key_digest(secret),
            limits=limits,
            expires_at=expires_at,
            account=account.id,
            last_characters=secret[-SHOWN_CHARACTERS:],
            created_at=self.now,
        )
        self.records.append(key)
        data = {"name": name, "service_account_id": account.id, "limits": limits, "expires_at": expires_at}
        self._log("api_key.created", tenant, key.id, data=to_builtins(data))
        return key, secret

    def update_key(self, tenant: TenantRecord, old: KeyRecord, new: KeyRecord) -> KeyRecord:
        if old.has_expired(self.now):
            raise conflict("api_key_expired", "An expired key cannot be changed. Make a new one.")
        self.records.append(new)
        self._log("api_key.updated", tenant, new.id, **_difference(asdict(old), asdict(new)))
        return new

    def revoke_key(self, tenant: TenantRecord, key: KeyRecord) -> None:
        self.records.append(replace(key, revoked_at=self.now))
        self._log("api_key.deleted", tenant, key.id)

    def _check_name_is_free(self, name: str) -> None:
        # An id counts too, since a tenant header or a command may give either.
        holder = self._index.named(name)
        if (holder and holder.archived_at is None) or name in self._index.tenants:
            raise name_taken(name)

    def _log(self, type: str, tenant: TenantRecord, resource: str, **details: Any) -> None:
        self.events.append(
            AuditEvent(
                id=f"audit_log-{secrets.token_hex(12)}",
                type=type,
                effective_at=self.now,
                tenant=tenant.id,
                tenant_name=tenant.name,
                resource=resource,
                address=self._address,
                details=details,
            )
        )


def conflict(code: str, message: str) -> Refusal:
    # Without the header, OpenAI's SDKs would try a 409 again.
    return Refusal(409, code, message, {"x-should-retry": "false"})


def name_taken(name: str) -> Refusal:
    return conflict("project_name_taken", f"There is already a project called `{name}`.")


def _new_id(prefix: str, name: str) -> str:
    """It holds the first name, so that a person can read it in a metric, a log line or the ledger."""
    slug = "-".join(re.findall("[a-z0-9]+", name.lower()))[:_SLUG_LENGTH]
    return "_".join(filter(None, (prefix, slug, secrets.token_hex(8))))


def _settings_of(tenant: TenantRecord) -> dict[str, Any]:
    # `title` is what OpenAI's audit events call a project's name.
    return {"name": tenant.name, "title": tenant.name, "labels": tenant.labels, **members_of(tenant.rules)}


def members_of(rules: TenantRules) -> dict[str, Any]:
    """Every rule, under the config file's key for it."""
    keys = zip(TenantRules.__struct_encode_fields__, TenantRules.__struct_fields__, strict=True)
    return {key: getattr(rules, attribute) for key, attribute in keys}


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    changed = [name for name in new if new[name] != old[name]]
    return {
        "changes_requested": to_builtins({name: new[name] for name in changed}),
        "previous": to_builtins({name: old[name] for name in changed}),
    }
