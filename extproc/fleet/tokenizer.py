"""Asks a pod how many tokens something has."""

from collections.abc import Mapping
from typing import Annotated, Any

import aiohttp
import msgspec

from extproc.config import LiveConfig
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.probes import credentials_for

USER_AGENT = "llm-extproc-recount"
MAX_REPLY_BYTES = 4 * 1024 * 1024
MAX_TOKENS = 2_000_000  # about as many as a reply can list


class _Reply(msgspec.Struct):
    tokens: list[int] | None = None
    input_tokens: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)] | None = None


async def count_tokens(
    config: LiveConfig, http: aiohttp.ClientSession, endpoint: Endpoint, path: str, body: Mapping[str, Any]
) -> int | None:
    """None if the pod does not say. The caller bounds the wait."""
    headers = {"user-agent": USER_AGENT, **credentials_for(config.current, endpoint)}
    url = f"http://{endpoint.address}{path}"
    try:
        async with http.post(url, json=body, headers=headers, allow_redirects=False) as reply:
            if reply.status != 200 or (reply.content_length or MAX_REPLY_BYTES) >= MAX_REPLY_BYTES:
                return None
            count = msgspec.json.decode(await reply.read(), type=_Reply)
            return count.input_tokens if count.tokens is None else len(count.tokens)
    except (aiohttp.ClientError, OSError, msgspec.DecodeError):
        return None
