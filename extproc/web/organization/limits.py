"""A project's spend limit and its rate limits for each model. Both are views of the tenant's `limits`."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta
from msgspec.structs import replace

from extproc.config.tenants import Limit
from extproc.domain.ledger import Period
from extproc.domain.values import Refusal
from extproc.fleet.catalog import Catalog
from extproc.tenants.change import Change
from extproc.tenants.principal import Principal
from extproc.tenants.records import TenantRecord
from extproc.usage.limits import Limiter
from extproc.web import query
from extproc.web.organization.scope import ProjectScope
from extproc.web.organization.spend import SpendLimit, SpendLimits
from extproc.web.organization.wire import MAX_PAGE, PROJECT, checked, list_page, not_found, page_of, read_body
from extproc.web.replies import Json, json_page

# OpenAI's shape must have a number where we have no limit. This is the largest that JavaScript holds exactly.
UNLIMITED = 2**53 - 1
ID_PREFIX = "rl-"

# OpenAI's name for each limit that it shares with us.
_RATES: dict[str, tuple[Literal["requests", "tokens"], Period]] = {
    "max_requests_per_1_minute": ("requests", "minute"),
    "max_tokens_per_1_minute": ("tokens", "minute"),
    "max_requests_per_1_day": ("requests", "day"),
}
_Sizes = dict[str, Annotated[int, Meta(ge=0, le=UNLIMITED)] | None]


class ProjectLimitsApi:
    def __init__(
        self, scope: ProjectScope, catalog: Catalog, spend_limits: SpendLimits, limiter: Limiter
    ) -> None:
        self._scope = scope
        self._catalog = catalog
        self._spend_limits = spend_limits
        self._limiter = limiter

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(f"{PROJECT}/limits", self.list_limits),
            web.get(f"{PROJECT}/spend_limit", self.retrieve_spend_limit),
            web.post(f"{PROJECT}/spend_limit", self.update_spend_limit),
            web.delete(f"{PROJECT}/spend_limit", self.delete_spend_limit),
            web.get(f"{PROJECT}/rate_limits", self.list_rate_limits),
            web.post(PROJECT + "/rate_limits/{rate_limit_id:.+}", self.update_rate_limit),
        ]

    async def list_limits(self, request: web.Request) -> web.Response:
        """Our own route: each of the tenant's limits with its use, as `/v1/me` has them."""
        tenant = await self._scope.read(request)
        statuses = await self._limiter.statuses(Principal(tenant.id, rules=tenant.rules))
        return json_page({"object": "list", "data": statuses})

    async def retrieve_spend_limit(self, request: web.Request) -> web.Response:
        return await self._spend_limit_of(await self._scope.read(request))

    async def update_spend_limit(self, request: web.Request) -> web.Response:
        asked = await read_body(request, SpendLimit)
        return await self._spend_limit_of(await self._set_spend_limit(request, asked))

    async def delete_spend_limit(self, request: web.Request) -> web.Response:
        await self._set_spend_limit(request, None)
        return json_page({"object": "project.spend_limit.deleted", "deleted": True})

    async def list_rate_limits(self, request: web.Request) -> web.Response:
        tenant = await self._scope.read(request)
        usable = filter(Principal(tenant.id, rules=tenant.rules).may_use, self._catalog.cards())
        ids = {ID_PREFIX + model for model in (*usable, *_models_named_by(tenant))}
        shown, has_more = page_of(request, ids, default_limit=MAX_PAGE)
        return list_page([_rate_limit(tenant, each) for each in shown], has_more)

    async def update_rate_limit(self, request: web.Request) -> web.Response:
        limit_id = request.match_info["rate_limit_id"]
        model = limit_id.removeprefix(ID_PREFIX)
        sizes = await read_body(request, _Sizes)
        if not sizes or not sizes.keys() <= _RATES.keys():
            raise query.invalid(f"Give any of {', '.join(_RATES)}. This gateway has no other rate limits.")

        def decide(change: Change, tenant: TenantRecord) -> TenantRecord:
            if model == limit_id or not (self._catalog.knows(model) or model in _models_named_by(tenant)):
                raise not_found("rate_limit", limit_id)
            limits = [
                limit
                for limit in tenant.rules.limits
                if not any(_is_rate(limit, model, rate) for rate in sizes)
            ]
            for rate, size in sizes.items():
                if size not in (None, UNLIMITED):
                    kind, per = _RATES[rate]
                    limits.append(checked({kind: size, "per": per, "model": model}, Limit))
            return change.update_rate_limit(tenant, tuple(limits), limit_id, sizes)

        return json_page(_rate_limit(await self._scope.change(request, decide), limit_id))

    async def _set_spend_limit(self, request: web.Request, asked: SpendLimit | None) -> TenantRecord:
        return await self._scope.change_rules(
            request, lambda rules: replace(rules, limits=self._spend_limits.set_in(rules.limits, asked))
        )

    async def _spend_limit_of(self, tenant: TenantRecord) -> web.Response:
        described = await self._spend_limits.describe(tenant.rules.limits, tenant.id)
        if described is None:
            raise Refusal(404, "spend_limit_not_found", f"`{tenant.name}` has no spend limit.")
        return json_page({"object": "project.spend_limit", **described})


def _models_named_by(tenant: TenantRecord) -> set[str]:
    return {*(tenant.rules.models or ()), *(limit.model for limit in tenant.rules.limits if limit.model)}


def _is_rate(limit: Limit, model: str, rate: str) -> bool:
    kind, per = _RATES[rate]
    return (limit.model, limit.per, limit.report_only) == (model, per, False) and getattr(
        limit, kind
    ) is not None


def _rate_limit(tenant: TenantRecord, limit_id: str) -> Json:
    model = limit_id.removeprefix(ID_PREFIX)
    described: Json = {"id": limit_id, "object": "project.rate_limit", "model": model}
    for rate, (kind, _) in _RATES.items():
        sizes = (getattr(limit, kind) for limit in tenant.rules.limits if _is_rate(limit, model, rate))
        described[rate] = min(sizes, default=UNLIMITED)
    return described
