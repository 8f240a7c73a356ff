"""What the routes over stored things answer while the database is down."""

from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Refusal


def while_available(routes: Iterable[web.RouteDef]) -> list[web.RouteDef]:
    """The same routes, answering 503 while the database is down."""

    def guarded(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                return await handler(request)
            except StoreUnavailable:
                message = "The gateway's database is unavailable. Try again shortly."
                raise Refusal(503, "database_unavailable", message, {"retry-after": "2"}) from None

        return handle

    return [web.RouteDef(each.method, each.path, guarded(each.handler), each.kwargs) for each in routes]
