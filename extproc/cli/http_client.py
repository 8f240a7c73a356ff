"""How a command calls a running gateway."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

SILENCE_SECONDS = 90


class Unavailable(OSError):
    """The gateway gave no answer or a 5xx, so trying again may help."""


@asynccontextmanager
async def call(
    method: str, url: str, token: str | None, **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Sends one request. Any failure becomes an OSError with the gateway's own message."""
    url = url if "://" in url else f"http://{url}"
    headers = {"authorization": f"Bearer {token.strip()}"} if token else {}
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS)
    try:
        async with aiohttp.request(method, url, headers=headers, timeout=timeout, **options) as reply:
            if not reply.ok:
                failure = Unavailable if reply.status >= 500 else OSError
                raise failure(f"{url} answered {reply.status}: {await _message(reply)}")
            yield reply
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unavailable(f"no usable answer from {url}: {error}") from None


async def call_for_json(method: str, url: str, token: str | None, **options: Any) -> dict[str, Any]:
    async with call(method, url, token, **options) as reply:
        return dict(await reply.json())


async def _message(reply: aiohttp.ClientResponse) -> str:
    try:
        return str((await reply.json(content_type=None))["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return reply.reason or ""
