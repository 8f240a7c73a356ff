"""Finds the caller of a request, from memory alone."""

import time
from collections.abc import Callable, Mapping
from itertools import chain

from extproc.config import LiveConfig
from extproc.config.section import DEFAULT_NAME
from extproc.domain.values import Refusal
from extproc.tenants.index import TenantIndex, index_of_config
from extproc.tenants.key_use import KeyUse
from extproc.tenants.principal import Principal
from extproc.tenants.records import KeyRecord, TenantRecord, key_digest
from extproc.tenants.stored import StoredTenants

MAX_TENANT_LENGTH = 128

_NO_TENANTS = TenantIndex()


class TenantDirectory:
    """The config file's tenants and the store's. Where both have a name or an id, the file's counts."""

    def __init__(
        self,
        config: LiveConfig,
        stored: StoredTenants | None = None,
        key_use: KeyUse | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._config = config
        self._stored = stored
        self._key_use = key_use or KeyUse()
        self._clock = clock
        self._from_config = index_of_config(config.current)
        config.subscribe(self._on_reload)

    @property
    def awaits_store(self) -> bool:
        """Whether `auth` asks who is calling, and the store has yet to say who its tenants are."""
        is_unread = self._stored is not None and not self._stored.is_loaded
        return is_unread and self._config.current.auth in ("keys", "header")

    def identify(self, headers: Mapping[str, str]) -> Principal:
        """Raises Refusal. `headers` has lower-case names, and repeated headers joined by commas."""
        config = self._config.current
        if config.auth_mode == "keys":
            return self._identify_by_key(_offered_keys(headers))
        if config.tenant_header:
            return self._identify_by_name(_named_tenant(headers.get(config.tenant_header.lower(), "")))
        tenant = self._from_config.tenants.get(DEFAULT_NAME)
        return _principal_of(tenant) if tenant else self._undeclared(DEFAULT_NAME)

    def find(self, tenant_id: str, key_id: str) -> Principal | None:
        """The principal of work accepted earlier, such as a batch. None if it would now be turned away."""
        tenant = self.tenant(tenant_id)
        needs_key = self._config.current.auth_mode == "keys"
        if tenant is None:
            return None if needs_key or self.awaits_store else self._undeclared(tenant_id)
        if tenant.archived_at is not None:
            return None
        if not (key_id and needs_key):
            return _principal_of(tenant)
        key = self.index_of(tenant_id).keys_of(tenant_id).get(key_id)
        return _principal_of(tenant, key) if key and key.is_active(self._clock()) else None

    def tenant(self, tenant_id: str) -> TenantRecord | None:
        """Also finds an archived tenant, whose usage remains."""
        return self._from_config.tenants.get(tenant_id) or self._from_store.tenants.get(tenant_id)

    def name_of(self, tenant_id: str) -> str:
        """One that is not declared, or no longer, goes by its id."""
        tenant = self.tenant(tenant_id)
        return tenant.name if tenant else tenant_id

    def id_of(self, name_or_id: str) -> str:
        """The tenant that an operator means. What names no declared tenant is taken for an id."""
        tenant = self._by_id_or_name(name_or_id)
        return tenant.id if tenant else name_or_id

    def tenants(self, include_archived: bool = False) -> list[TenantRecord]:
        stored = (each for each in self._from_store.tenants.values() if not self.is_in_config(each.id))
        everyone = chain(self._from_config.tenants.values(), stored)
        return [tenant for tenant in everyone if include_archived or tenant.archived_at is None]

    def keys_of(self, tenant_id: str) -> list[KeyRecord]:
        """Those that are neither revoked nor expired."""
        now = self._clock()
        return [key for key in self.index_of(tenant_id).keys_of(tenant_id).values() if key.is_active(now)]

    def is_in_config(self, tenant_id: str) -> bool:
        return tenant_id in self._from_config.tenants

    def index_of(self, tenant_id: str) -> TenantIndex:
        """The source that has the say on this tenant."""
        return self._from_config if self.is_in_config(tenant_id) else self._from_store

    def subscribe(self, on_change: Callable[[str | None], None]) -> None:
        """Calls back at once with the id of a tenant that changed, or whose key did. None means any."""
        self._config.subscribe(lambda: on_change(None))
        if self._stored:
            self._stored.subscribe(on_change)

    @property
    def _from_store(self) -> TenantIndex:
        return self._stored.index if self._stored else _NO_TENANTS

    def _on_reload(self) -> None:
        self._from_config = index_of_config(self._config.current)

    def _identify_by_key(self, secrets: list[str]) -> Principal:
        if not secrets:
            message = "Send an API key, as `Authorization: Bearer KEY` or `x-api-key`."
            raise _unauthorised("missing_api_key", message)
        now = self._clock()
        known = list(filter(None, map(self._owner_and_key, secrets)))
        for tenant, key in known:
            if not key.has_expired(now):
                self._key_use.note(key, now)
                return _principal_of(tenant, key)
        if known:
            raise _unauthorised("expired_api_key", "The API key has expired.")
        self._check_store_was_read()
        raise _unauthorised("invalid_api_key", "The API key is not valid.")

    def _owner_and_key(self, secret: str) -> tuple[TenantRecord, KeyRecord] | None:
        digest = key_digest(secret)
        if key := self._from_config.keys_by_digest.get(digest):
            return self._from_config.tenants[key.tenant], key
        key = self._from_store.keys_by_digest.get(digest)
        if key is None or key.revoked_at is not None or self.is_in_config(key.tenant):
            return None
        tenant = self._from_store.tenants.get(key.tenant)
        return (tenant, key) if tenant and tenant.archived_at is None else None

    def _by_id_or_name(self, text: str) -> TenantRecord | None:
        return self.tenant(text) or self._from_store.named(text)

    def _identify_by_name(self, name: str) -> Principal:
        tenant = self._by_id_or_name(name)
        if tenant is None:
            self._check_store_was_read()
            return self._undeclared(name)
        if tenant.archived_at is not None:
            raise Refusal(403, "tenant_archived", "This tenant is archived.")
        return _principal_of(tenant)

    def _undeclared(self, name: str) -> Principal:
        return Principal(name, rules=self._config.current.tenant_defaults, tenant_name=name)

    def _check_store_was_read(self) -> None:
        if self.awaits_store:
            message = "The gateway has not yet read its tenants from the database. Try again shortly."
            raise Refusal(503, "database_unavailable", message, {"retry-after": "2"})


def _principal_of(tenant: TenantRecord, key: KeyRecord | None = None) -> Principal:
    if key is None:
        return Principal(tenant.id, rules=tenant.rules, tenant_name=tenant.name)
    return Principal(tenant.id, key.id, tenant.rules, key.limits, tenant.name)


def _named_tenant(header: str) -> str:
    tenant = header.strip()
    # A comma means two copies, of which one may be the client's own.
    if not tenant or "," in tenant or len(tenant) > MAX_TENANT_LENGTH or not tenant.isprintable():
        raise _unauthorised("missing_tenant", "The gateway did not name one tenant for this request.")
    return tenant


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    offered = (bearer, headers.get("x-api-key", ""), headers.get("api-key", ""))  # the last is Azure's
    return list(filter(None, map(str.strip, offered)))


def _unauthorised(code: str, message: str) -> Refusal:
    return Refusal(401, code, message, {"www-authenticate": "Bearer"})
