"""The tenants with the use of their limits, for the console. It makes its changes through the admin API."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from aiohttp import web

from extproc.config import LiveConfig
from extproc.domain.values import Refusal
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.key_use import KeyUse
from extproc.tenants.principal import Principal
from extproc.tenants.records import KeyRecord, TenantRecord
from extproc.usage.limits import Limiter, LimitStatus
from extproc.web.availability import while_caller_waits
from extproc.web.organization.scope import ProjectScope
from extproc.web.replies import Json, encoded, json_page, json_reply

# Limits are read for this many holders in one turn of the loop, and in one call to Valkey.
SLICE = 25

T = TypeVar("T")


class ConsoleTenantsApi:
    def __init__(
        self,
        config: LiveConfig,
        directory: TenantDirectory,
        scope: ProjectScope,
        limiter: Limiter,
        key_use: KeyUse,
    ) -> None:
        self._config = config
        self._directory = directory
        self._scope = scope
        self._limiter = limiter
        self._key_use = key_use

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/console/tenants", self._list),
            web.get("/console/tenants/{project_id:.+}", self._show),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        await self._scope.catch_up()
        tenants = await while_caller_waits(request, _in_slices(self._directory.tenants(), self._describe))
        currency = self._config.current.currency
        return await json_reply(lambda: {"tenants": list(map(encoded, tenants)), "currency": currency})

    async def _show(self, request: web.Request) -> web.Response:
        tenant = await self._scope.read(request)
        keys = list(self._directory.index_of(tenant.id).keys_of(tenant.id).values())
        last_used_at = await self._key_use.last_used_at(tenant.id, [key.id for key in keys])

        async def describe(key: KeyRecord) -> Json:
            return {
                "id": key.id,
                "name": key.name,
                "last_characters": key.last_characters,
                "state": _state_of(key, tenant),
                "expires_at": key.expires_at,
                "last_used_at": last_used_at[key.id],
                "limits": await self._use_of(Principal(tenant.id, key.id, key_limits=key.limits)),
            }

        details = {
            "keys": await _in_slices(keys, describe),
            "priority": tenant.rules.priority,
            "models": tenant.rules.models,
            "denied_models": tenant.rules.denied_models,
            "providers": tenant.rules.providers,
            "currency": self._config.current.currency,
        }
        return json_page(await self._describe(tenant) | details)

    async def _describe(self, tenant: TenantRecord) -> Json:
        return {
            "id": tenant.id,
            "name": tenant.name,
            "labels": tenant.labels,
            "read_only": self._directory.is_in_config(tenant.id),
            "suspended": tenant.rules.suspended,
            "archived": tenant.archived_at is not None,
            "active_keys": len(self._directory.keys_of(tenant.id)),
            "limits": await self._use_of(Principal(tenant.id, rules=tenant.rules)),
        }

    async def _use_of(self, principal: Principal) -> list[LimitStatus] | None:
        """None while its earlier usage has not been read from the ledger."""
        try:
            return await self._limiter.statuses(principal)
        except Refusal:
            return None


async def _in_slices(holders: Sequence[T], describe: Callable[[T], Awaitable[Json]]) -> list[Json]:
    described: list[Json] = []
    for start in range(0, len(holders), SLICE):
        described += await asyncio.gather(*map(describe, holders[start : start + SLICE]))
    return described


def _state_of(key: KeyRecord, tenant: TenantRecord) -> str:
    if key.revoked_at is not None or tenant.archived_at is not None:
        return "revoked"
    return "expired" if key.has_expired(time.time()) else "active"
