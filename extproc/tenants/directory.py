"""Finds the caller of a request, from memory alone."""

import hashlib
from collections.abc import Callable, Iterable, Mapping

from extproc.config import LiveConfig
from extproc.config.schema import DEFAULT_NAME
from extproc.domain.values import Refusal
from extproc.tenants.principal import Principal
from extproc.tenants.records import KeyRecord, TenantRecord

MAX_TENANT_LENGTH = 128


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class TenantDirectory:
    """The tenants and their keys."""

    def __init__(self, config: LiveConfig) -> None:
        self._config = config

    def identify(self, headers: Mapping[str, str]) -> Principal:
        """Raises Refusal. `headers` has lower-case names, and repeated headers joined by commas."""
        config = self._config.current
        if config.tenant_header:
            tenant = _named_tenant(headers.get(config.tenant_header.lower(), ""))
            return Principal(tenant, rules=config.rules_for(tenant))
        if not config.keys:
            return Principal(DEFAULT_NAME, rules=config.rules_for(DEFAULT_NAME))
        offered = _offered_keys(headers)
        for key in offered:
            if found := config.keys.get(key_digest(key)):
                owner, key_name = found
                return Principal(owner.name, key_name, owner)
        if offered:
            raise _unauthorised("invalid_api_key", "The API key is not valid.")
        message = "Send an API key, as `Authorization: Bearer KEY` or `x-api-key`."
        raise _unauthorised("missing_api_key", message)

    def find(self, tenant: str, key_name: str) -> Principal | None:
        """The principal of work that was accepted earlier, such as a batch. None if its tenant is gone."""
        config = self._config.current
        if config.keys and tenant not in config.tenants_by_name:
            return None
        return Principal(tenant, key_name, config.rules_for(tenant))

    def tenant(self, tenant_id: str) -> TenantRecord | None:
        """Also finds an archived tenant, whose usage remains."""
        found = self._config.current.tenants_by_name.get(tenant_id)
        return TenantRecord(id=found.name, name=found.name, rules=found) if found else None

    def tenants(self) -> list[TenantRecord]:
        """Those that are not archived."""
        return [
            TenantRecord(id=each.name, name=each.name, rules=each) for each in self._config.current.tenants
        ]

    def keys_of(self, tenant_id: str) -> Iterable[KeyRecord]:
        found = self._config.current.tenants_by_name.get(tenant_id)
        names = found.key_names() if found else ()
        return [KeyRecord(id=name, tenant=tenant_id, name=name, digest=digest) for digest, name in names]

    def subscribe(self, on_change: Callable[[str | None], None]) -> None:
        """Calls back at once with the id of a tenant whose limits changed, or None if any may have."""
        self._config.subscribe(lambda: on_change(None))


def _named_tenant(header: str) -> str:
    tenant = header.strip()
    # A comma means two copies, of which one may be the client's own.
    if not tenant or "," in tenant or len(tenant) > MAX_TENANT_LENGTH or not tenant.isprintable():
        raise _unauthorised("missing_tenant", "The gateway did not name one tenant for this request.")
    return tenant


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return [key for key in (bearer.strip(), headers.get("x-api-key", "").strip()) if key]


def _unauthorised(code: str, message: str) -> Refusal:
    return Refusal(401, code, message, {"www-authenticate": "Bearer"})
