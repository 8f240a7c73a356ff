"""What a limit counts, and when."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from extproc.config.tenants import Limit
from extproc.domain.ledger import Period
from extproc.domain.values import NANOS_PER_UNIT
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal
from extproc.tenants.records import TenantRecord

LimitKind = Literal["requests", "tokens", "spend", "concurrent"]


class LimitScope(NamedTuple):
    """Which of a tenant's usage a limit counts. Limits that differ only in size read the same counter."""

    kind: LimitKind
    per: Period | None  # None for `concurrent`
    key: str = ""  # a key's id, or empty for all keys
    model: str = ""  # empty for all models

    def covers(self, requested_model: str, served_model: str) -> bool:
        """Whether a request counts. Either name is enough, so no alias leads around a model's limit."""
        return self.model in ("", requested_model, served_model)

    def in_units(self, amount: int) -> float:
        """An amount as people read it: spend in units of the currency, and not in nanos."""
        return amount / NANOS_PER_UNIT if self.kind == "spend" else amount


class ScopedLimit(NamedTuple):
    """A limit of the config file or the admin API, in the counters' terms."""

    scope: LimitScope
    size: int
    report_only: bool


def scoped(limits: Iterable[Limit], key: str = "") -> Iterator[ScopedLimit]:
    for limit in limits:
        kind, size = _kind_and_size(limit)
        yield ScopedLimit(LimitScope(kind, limit.per, key, limit.model or ""), size, limit.report_only)


def limits_of_caller(principal: Principal) -> list[ScopedLimit]:
    return [*scoped(principal.rules.limits), *scoped(principal.key_limits, principal.key_name)]


def limits_of_tenant(tenant: TenantRecord, directory: TenantDirectory) -> Iterator[ScopedLimit]:
    """The tenant's own limits, and those of each of its keys."""
    yield from scoped(tenant.rules.limits)
    for key in directory.keys_of(tenant.id):
        yield from scoped(key.limits, key.id)


def _kind_and_size(limit: Limit) -> tuple[LimitKind, int]:
    if limit.spend is not None:
        return "spend", int(limit.spend * NANOS_PER_UNIT)
    if limit.tokens is not None:
        return "tokens", limit.tokens
    if limit.requests is not None:
        return "requests", limit.requests
    return "concurrent", limit.concurrent or 0
