"""Tenants and keys, in one shape whether the config file or the store holds them."""

from collections.abc import Mapping

from msgspec import Struct

from extproc.config.schema import Limit, TenantRules


class TenantRecord(Struct, frozen=True, kw_only=True, gc=False):
    """A tenant. Limits, usage, files and batches go by its `id`, so its `name` can change."""

    id: str  # in the config file, its name
    name: str
    rules: TenantRules = TenantRules()
    labels: Mapping[str, str] = {}
    created_at: int = 0  # 0 in the config file
    archived_at: int | None = None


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
