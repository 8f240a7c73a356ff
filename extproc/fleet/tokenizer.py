"""Asks a pod how many tokens a short text has."""

import aiohttp
import msgspec

from extproc.config import LiveConfig
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.engines import engine_named
from extproc.fleet.probes import credentials_for

USER_AGENT = "llm-extproc-recount"
MAX_REPLY_BYTES = 256 * 1024


class _Reply(msgspec.Struct):
    tokens: list[int]


async def count_tokens(
    config: LiveConfig, http: aiohttp.ClientSession, endpoint: Endpoint, model: str, text: str
) -> int | None:
    """None if the pod does not say. The caller bounds the wait."""
    field = engine_named(endpoint.engine).tokenize_field
    body = {"model": model, field: text, "add_special_tokens": False}
    headers = {"user-agent": USER_AGENT, **credentials_for(config.current, endpoint)}
    url = f"http://{endpoint.address}/tokenize"
    try:
        async with http.post(url, json=body, headers=headers, allow_redirects=False) as reply:
            if reply.status != 200 or (reply.content_length or MAX_REPLY_BYTES) >= MAX_REPLY_BYTES:
                return None
            tokens = len(msgspec.json.decode(await reply.read(), type=_Reply).tokens)
    except (aiohttp.ClientError, OSError, msgspec.DecodeError):
        return None
    return min(tokens, len(text.encode()))  # no tokenizer makes more, so a pod cannot inflate a bill past it
