"""OpenAI's spend limit: the one among a tenant's or a key's limits that refuses past a month's spend."""

from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta

from extproc.config import LiveConfig
from extproc.config.section import MAX_AMOUNT
from extproc.config.tenants import Limit, TenantRules
from extproc.domain.values import Refusal
from extproc.tenants.principal import Principal
from extproc.usage.limits import Limiter
from extproc.web import query
from extproc.web.organization.wire import Params
from extproc.web.replies import Json

CENTS = 100


class SpendLimit(Params, frozen=True):
    currency: str
    interval: Literal["month"]
    threshold_amount: Annotated[int, Meta(ge=0, le=MAX_AMOUNT * CENTS)]


class SpendLimits:
    def __init__(self, config: LiveConfig, limiter: Limiter) -> None:
        self._config = config
        self._limiter = limiter

    @property
    def currency(self) -> str:
        return self._config.current.currency.upper()

    def set_in(self, limits: tuple[Limit, ...], asked: SpendLimit | None) -> tuple[Limit, ...]:
        """None takes the spend limit out. The other limits stay."""
        others = tuple(limit for limit in limits if not _is_spend_limit(limit))
        if asked is None:
            return others
        if asked.currency.upper() != self.currency:
            raise query.invalid(f"`currency` must be {self.currency}, in which this gateway's prices are.")
        return (*others, Limit(spend=Decimal(asked.threshold_amount) / CENTS, per="month"))

    async def describe(self, limits: tuple[Limit, ...], tenant_id: str, key_id: str = "") -> Json | None:
        """`limits` are the key's if `key_id` is given, and else the tenant's."""
        found = min(filter(_is_spend_limit, limits), key=lambda limit: limit.spend or 0, default=None)
        if found is None or found.spend is None:
            return None
        if key_id:
            holder = Principal(tenant_id, key_id, key_limits=(found,))
        else:
            holder = Principal(tenant_id, rules=TenantRules(limits=(found,)))
        return {
            "currency": self.currency,
            "interval": "month",
            "threshold_amount": int(found.spend * CENTS),
            "enforcement": {"status": "enforcing" if await self._is_spent(holder) else "inactive"},
        }

    async def _is_spent(self, holder: Principal) -> bool:
        try:
            [status] = await self._limiter.statuses(holder)
        except Refusal:  # its use is not known yet, which must not hide a change that was made, or a secret
            return False
        return status.used >= status.size


def _is_spend_limit(limit: Limit) -> bool:
    return limit.spend is not None and limit.per == "month" and not (limit.model or limit.report_only)
