"""Calls to a gateway or to a sidecar's admin port."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import aiohttp

from extproc.doctor.objects import dig

REPLY_SECONDS = 60
MAX_REPLY_BYTES = 8 * 1024 * 1024


class Reply(NamedTuple):
    """An HTTP reply. As text, it is the status and the error's message."""

    status: int
    headers: Mapping[str, str]
    body: Any  # JSON, or else text

    def __str__(self) -> str:
        return (
            f"{self.status}: {str(dig(self.body, 'error.message', self.body))[:200].strip() or 'no message'}"
        )


def base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/")


async def call(url: str, token: str | None, headers: dict[str, str], **options: Any) -> Reply:
    if token:
        headers["authorization"] = f"Bearer {token.strip()}"
    method = "POST" if options.get("json") else "GET"
    timeout = aiohttp.ClientTimeout(REPLY_SECONDS)
    data = b""
    try:
        async with aiohttp.request(
            method, url, headers=headers, timeout=timeout, allow_redirects=False, **options
        ) as reply:
            while len(data) < MAX_REPLY_BYTES and (chunk := await reply.content.readany()):
                data += chunk
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        # Not the error's repr, which holds the request's headers.
        raise OSError(f"no usable answer ({type(error).__name__}): {error}") from None
    try:
        return Reply(reply.status, reply.headers, json.loads(data))
    except (ValueError, RecursionError):
        return Reply(reply.status, reply.headers, data.decode(errors="replace"))
