"""How the admin API reads bodies and writes lists."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from extproc.domain.values import Refusal
from extproc.web import query
from extproc.web.replies import Json, json_page

PROJECTS = "/v1/organization/projects"
PROJECT = PROJECTS + "/{project_id}"
MAX_BODY_BYTES = 64 * 1024
MAX_PAGE = 100

T = TypeVar("T")


class Params(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A request's body. A member that would have no effect here is refused, not ignored."""


async def read_body(request: web.Request, shape: type[T]) -> T:
    body = await request.clone(client_max_size=MAX_BODY_BYTES).read()
    try:
        return msgspec.json.decode(body or b"{}", type=shape)
    except msgspec.ValidationError as error:
        raise _invalid_member(error) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Refusal(400, "invalid_json", "The request body is not valid JSON.") from None


def checked(members: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(members, shape)
    except msgspec.ValidationError as error:
        raise _invalid_member(error) from None


def page_of(request: web.Request, ids: Iterable[str], default_limit: int = 20) -> tuple[list[str], bool]:
    """The ids that the query asks for, in their own order, and whether more lie beyond them."""
    limit = query.integer(request, "limit", default_limit, 1, MAX_PAGE)
    after = request.query.get("after", "")
    ids = (each for each in ids if each > after)
    if before := request.query.get("before"):
        nearest = heapq.nlargest(limit + 1, (each for each in ids if each < before))
    else:
        nearest = heapq.nsmallest(limit + 1, ids)
    return sorted(nearest[:limit]), len(nearest) > limit


def list_page(data: Sequence[Json], has_more: bool) -> web.Response:
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return json_page(
        {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more}
    )


def not_found(what: str, wanted: str) -> Refusal:
    return Refusal(404, f"{what}_not_found", f"There is no {what.replace('_', ' ')} `{wanted[:100]}`.")


def _invalid_member(error: msgspec.ValidationError) -> Refusal:
    message = str(error).replace("Object contains unknown field", "This gateway does not take the member")
    return query.invalid(message.replace("`$.", "`")[:500] + ".")
