"""The settings of tenants, their keys and their limits."""

import re
from decimal import Decimal
from functools import cached_property
from typing import Annotated

from msgspec import Meta, field

from extproc.config.section import Count, Name, PoolName, Section, require_amounts, require_one_of
from extproc.domain.ledger import Period
from extproc.domain.times import unix_time

MAX_LABELS = 16

TenantName = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]{1,128}\Z")]
LabelName = Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9_.-]{0,62}\Z")]
LabelValue = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]{0,256}\Z")]


class Limit(Section, frozen=True, omit_defaults=True):
    requests: Count | None = None
    tokens: Count | None = None
    spend: Decimal | None = None
    concurrent: Count | None = None
    per: Period | None = None
    model: Name | None = None  # an alias or a served model; unset, every request counts
    report_only: bool = False

    def __post_init__(self) -> None:
        require_one_of(
            requests=self.requests, tokens=self.tokens, spend=self.spend, concurrent=self.concurrent
        )
        require_amounts(self.spend)
        if (self.per is None) == (self.concurrent is None):
            raise ValueError("`requests`, `tokens` and `spend` need `per`; `concurrent` takes none")


class Key(Section, frozen=True):
    hash: str
    name: TenantName | None = None
    expires: str | None = None
    limits: tuple[Limit, ...] = ()

    def __post_init__(self) -> None:
        # The message leaves the value out: it may be a key pasted by mistake.
        if not re.fullmatch(r"sha256:[0-9a-fA-F]{64}", self.hash):
            raise ValueError("a key must be `sha256:` and 64 hex digits, as `extproc key` prints it")
        if self.expires is not None:
            _expiry_time(self.expires)

    @property
    def digest(self) -> str:
        return self.hash.removeprefix("sha256:").lower()

    @property
    def id(self) -> str:
        """A key without a name goes by the start of its digest."""
        return self.name or self.digest[:8]

    @property
    def expires_at(self) -> int | None:
        return None if self.expires is None else _expiry_time(self.expires)


def _expiry_time(text: str) -> int:
    try:
        return unix_time(text)
    except ValueError:
        raise ValueError(
            "`expires` must be a date or time, such as 2027-03-01 or 2027-03-01T12:00Z"
        ) from None


class TenantRules(Section, frozen=True, kw_only=True, omit_defaults=True):
    """The store leaves defaults out, so that an older release can read rules that use nothing new."""

    priority: int = 0
    limits: tuple[Limit, ...] = ()
    models: tuple[Name, ...] | None = None
    denied_models: tuple[Name, ...] = ()
    suspended: bool = False
    providers: tuple[PoolName, ...] = ()

    def __post_init__(self) -> None:
        if self.models is not None and self.denied_models:
            raise ValueError("set `models` or `deniedModels`, not both")


class NamedTenant(TenantRules, frozen=True):
    """What the config file and the admin API both say of a tenant."""

    name: TenantName
    labels: Annotated[dict[LabelName, LabelValue], Meta(max_length=MAX_LABELS)] = field(default_factory=dict)

    @property
    def rules(self) -> TenantRules:
        return TenantRules(**{name: getattr(self, name) for name in TenantRules.__struct_fields__})


class Tenant(NamedTenant, frozen=True):
    keys: tuple[str | Key, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        limits_by_id: dict[str, set[Limit]] = {}
        for key in self.full_keys:
            if limits_by_id.setdefault(key.id, set(key.limits)) != set(key.limits):
                raise ValueError(
                    f"the keys named `{key.id}` share their counts, so they need the same `limits`"
                )

    @cached_property
    def full_keys(self) -> tuple[Key, ...]:
        """`keys`, where a hash may stand alone, all in the long form."""
        return tuple(Key(key) if isinstance(key, str) else key for key in self.keys)
