"""What the routes over stored things do when the database is down, or their caller has gone."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from extproc.domain.storage import StoreUnavailable
from extproc.domain.values import Refusal

CALLER_CHECK_SECONDS = 0.1

T = TypeVar("T")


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


async def while_caller_waits(request: web.Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels `work` if the caller hangs up. aiohttp can do that only for every route, writes included."""
    task = asyncio.create_task(work)
    try:
        while request.transport is not None:
            await asyncio.wait([task], timeout=CALLER_CHECK_SECONDS)
            if task.done():
                return task.result()
        raise Refusal(499, "client_closed_request", "The caller closed its connection.")
    finally:
        task.cancel()
