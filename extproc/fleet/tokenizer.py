"""Asks a pod how many tokens something has."""

from collections.abc import Mapping
from typing import Any

import aiohttp
import msgspec

from extproc.config import LiveConfig
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.probes import credentials_for

USER_AGENT = "llm-extproc-recount"
MAX_REPLY_BYTES = 4 * 1024 * 1024


class _Reply(msgspec.Struct):
    tokens: list[int]


async def count_tokens(
    config: LiveConfig, http: aiohttp.ClientSession, endpoint: Endpoint, body: Mapping[str, Any]
) -> int | None:
    """None if the pod does not say. The caller bounds the wait."""
    headers = {"user-agent": USER_AGENT, **credentials_for(config.current, endpoint)}
    url = f"http://{endpoint.address}/tokenize"
    try:
        async with http.post(url, json=body, headers=headers, allow_redirects=False) as reply:
            if reply.status != 200 or (reply.content_length or MAX_REPLY_BYTES) >= MAX_REPLY_BYTES:
                return None
            return len(msgspec.json.decode(await reply.read(), type=_Reply).tokens)
    except (aiohttp.ClientError, OSError, msgspec.DecodeError):
        return None
