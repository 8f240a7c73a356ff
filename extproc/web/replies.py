"""JSON replies. Those that may be long are built on a thread."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from extproc.domain.batches import Batch, File

Json = dict[str, Any]
T = TypeVar("T", File, Batch)


def json_page(value: object) -> web.Response:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return web.Response(body=msgspec.json.encode(value), content_type="application/json", headers=headers)


def encoded(row: Json) -> msgspec.Raw:
    """Encodes one row. Encoding all at once would hold the interpreter for the whole call."""
    return msgspec.Raw(msgspec.json.encode(row))


async def json_reply(build: Callable[[], Json]) -> web.Response:
    body = await asyncio.to_thread(lambda: msgspec.json.encode(build()))
    return web.Response(body=body, content_type="application/json")


async def list_reply(found: Sequence[T], limit: int, describe: Callable[[T], Json]) -> web.Response:
    """One page of a list. `found` holds one more than `limit` if there is a next page."""
    shown = found[:limit]
    ends = {"first_id": shown[0].id if shown else None, "last_id": shown[-1].id if shown else None}
    page = {"object": "list", "has_more": len(found) > limit, **ends}
    return await json_reply(lambda: page | {"data": [encoded(describe(each)) for each in shown]})
