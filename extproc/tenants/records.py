"""Tenants and keys, in one shape whether the config file or the store holds them. Times are Unix seconds."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from extproc.config.tenants import Limit, TenantRules

Role = Literal["owner", "member", "none"]


def new_secret() -> str:
    return "sk-" + secrets.token_urlsafe(32)


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class TenantRecord(Struct, frozen=True, kw_only=True, gc=False):
    """A tenant. Limits, usage, files and batches go by its `id`, so its `name` can change."""

    id: str  # in the config file, its name
    name: str
    rules: TenantRules = TenantRules()
    labels: Mapping[str, str] = {}
    created_at: int = 0  # 0 in the config file
    archived_at: int | None = None


class ServiceAccount(Struct, frozen=True, kw_only=True, gc=False):
    """One of a tenant's applications, which owns keys. Its role is only kept: it grants nothing here."""

    id: str
    tenant: str
    name: str
    role: Role
    created_at: int
    deleted_at: int | None = None


class KeyRecord(Struct, frozen=True, kw_only=True, gc=False):
    """An API key, without its secret. The log, the ledger and its limits go by its `id`."""

    id: str  # in the config file, its name, which the keys of a rotation may share
    tenant: str
    name: str
    digest: str
    limits: tuple[Limit, ...] = ()
    expires_at: int | None = None
    account: str = ""  # the service account that owns it; none in the config file
    last_characters: str = ""  # of the secret, by which a person tells keys apart
    created_at: int = 0
    revoked_at: int | None = None

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def is_active(self, now: float) -> bool:
        return self.revoked_at is None and not self.has_expired(now)


Record = TenantRecord | ServiceAccount | KeyRecord


class AuditEvent(Struct, frozen=True, kw_only=True):
    """One line of the audit log."""

    id: str
    type: str  # OpenAI's name for it, such as `api_key.created`
    effective_at: int
    tenant: str
    tenant_name: str
    resource: str  # the id of what changed
    address: str  # the caller's
    details: Mapping[str, Any]
