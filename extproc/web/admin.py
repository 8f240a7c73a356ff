"""The admin listener: who may use it, health and metrics. Other modules add their routes to it."""

import asyncio
import hmac
import ipaddress
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from extproc.config import LiveConfig
from extproc.domain.address import split_address
from extproc.domain.values import Refusal
from extproc.web.errors import refusals_as_json

# The paths that need no token.
PUBLIC_PATHS = web.AppKey("public_paths", set[str])


def admin_app(
    config: LiveConfig, registry: CollectorRegistry, why_unready: Callable[[], str]
) -> web.Application:
    on_loopback = _is_loopback(split_address(config.current.admin_listen)[0])

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in app[PUBLIC_PATHS]:
                _authorise(request, config.current.admin_token, on_loopback)
        except Refusal as refusal:
            if request.path != "/" or refusal.status != 401:
                raise
            # The console's page holds no data, and is what asks a person for the token.
            page = await handler(request)
            page.set_status(refusal.status)
            page.headers.update(refusal.headers)
            return page
        return await handler(request)

    async def healthz(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_request: web.Request) -> web.Response:
        reason = why_unready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    async def metrics(_request: web.Request) -> web.Response:
        # Live state is read on the loop, a family at a time. The slow part, formatting, is not.
        families = []
        for family in registry.collect():
            families.append(family)
            await asyncio.sleep(0)
        page = await asyncio.to_thread(generate_latest, _Collected(families))
        return web.Response(body=page, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application(middlewares=[refusals_as_json, guard])
    app[PUBLIC_PATHS] = {"/healthz", "/readyz", "/metrics"}
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    return app


class _Collected:
    """Metrics that were already read, in the shape of a registry."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _authorise(request: web.Request, token: str | None, on_loopback: bool) -> None:
    if token:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            _bytes(offered.strip()), _bytes(token.strip())
        ):
            message = "Send the admin token as `Authorization: Bearer TOKEN`."
            raise Refusal(401, "invalid_admin_token", message, {"www-authenticate": "Bearer"})
    elif not on_loopback:
        raise Refusal(403, "admin_token_not_set", "Set an admin token to use this route beyond loopback.")
    elif not _comes_from_loopback(request):
        raise Refusal(403, "foreign_origin", "Without an admin token, only this machine's own pages may ask.")


def _comes_from_loopback(request: web.Request) -> bool:
    """Whether Host and Origin are loopback's. A web page can make a browser call loopback too."""
    host = request.headers.get("host", "")
    try:
        local = _is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
    return local and request.headers.get("origin") in (None, f"http://{host}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "replace")
