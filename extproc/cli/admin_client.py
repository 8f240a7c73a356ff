"""How the tenant and key commands call the admin API."""

import asyncio
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from extproc.cli.common import fail, plain_errors

Json = dict[str, Any]

PAGE = 100


class AdminClient:
    """Paths are given in parts, after `/v1/organization`. A failure ends the command with its message."""

    def __init__(self, url: str, token: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._token = token

    def call(self, method: str, *path: str, **options: Any) -> Json:
        from extproc.cli.http_client import call_for_json

        url = "/".join((f"{self._url}/v1/organization", *(quote(part, safe="") for part in path)))
        with plain_errors():
            return asyncio.run(call_for_json(method, url, self._token, **options))

    def each(self, *path: str, **query: str) -> Iterator[Json]:
        """Every item of a list, a page at a time."""
        while True:
            page = self.call("GET", *path, params=query | {"limit": PAGE})
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    def project_id(self, name_or_id: str) -> str:
        """A name means the tenant that has it now. An archived one goes by its id."""
        named = [project["id"] for project in self.each("projects", name=name_or_id)]
        return one_of(named, name_or_id, "tenant")


def one_of(ids: list[str], name_or_id: str, what: str) -> str:
    """`ids` are of those with this name. If there are none, it is taken for an id."""
    if len(ids) > 1 and name_or_id not in ids:
        fail(f"more than one {what} is called {name_or_id}; give one of these ids: {', '.join(ids)}")
    return ids[0] if len(ids) == 1 else name_or_id
