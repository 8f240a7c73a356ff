"""What a tenant can read of itself on the gateway's address. No parameter chooses whose."""

from aiohttp import web

from extproc.config import LiveConfig
from extproc.domain.values import Refusal
from extproc.fleet.catalog import Catalog
from extproc.tenants.directory import TenantDirectory
from extproc.usage.limits import Limiter
from extproc.web.callers import caller_of
from extproc.web.replies import json_page
from extproc.web.usage import UsageApi


class MeApi:
    def __init__(
        self,
        config: LiveConfig,
        directory: TenantDirectory,
        catalog: Catalog,
        limiter: Limiter,
        usage: UsageApi | None,
    ) -> None:
        self._config = config
        self._directory = directory
        self._catalog = catalog
        self._limiter = limiter
        self._usage = usage

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/me", self.me), web.get("/v1/me/usage", self.usage)]

    async def me(self, request: web.Request) -> web.Response:
        caller = caller_of(request, self._directory)
        key = self._directory.index_of(caller.tenant).keys_of(caller.tenant).get(caller.key_name)
        return json_page(
            {
                "tenant": caller.tenant,
                "tenant_name": caller.tenant_name,
                "key": key and key.id,
                "key_name": key and key.name,
                "key_expires_at": key and key.expires_at,
                "models": list(filter(caller.may_use, self._catalog.cards())),
                "currency": self._config.current.currency,
                "limits": await self._limiter.statuses(caller),
            }
        )

    async def usage(self, request: web.Request) -> web.Response:
        caller = caller_of(request, self._directory)
        if self._usage is None:
            raise Refusal(404, "ledger_disabled", "This gateway keeps no usage ledger.")
        reply = await self._usage.report_of(request, caller.tenant)
        reply.headers["cache-control"] = "no-store"  # every tenant asks for the same URL
        return reply
