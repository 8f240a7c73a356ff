"""Asks a doubted server for a short reply, to see whether it still finishes one."""

import asyncio
from typing import Any, Protocol

import aiohttp

from extproc.config import LiveConfig
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.probes import credentials_for

TICK_SECONDS = 0.2
TIMEOUT_SECONDS = 20
USER_AGENT = "llm-extproc-canary"

_PROMPT = "Count from 1 to 20."
_GENERATION = {"max_tokens": 16, "stream": True}
# In order, until the server takes one: a base model has no chat template, and some models only embed.
_REQUESTS: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": _PROMPT}], **_GENERATION},
    "/v1/completions": {"prompt": _PROMPT, **_GENERATION},
    "/v1/embeddings": {"input": _PROMPT},
}
_NOT_TAKEN = (400, 404, 405, 501)


class CanaryListener(Protocol):
    """Routing's Watchdog, as the sender sees it."""

    def due(self) -> list[tuple[Endpoint, str]]: ...

    def answered(self, endpoint: Endpoint) -> None: ...

    def broke(self, endpoint: Endpoint) -> None: ...

    def timed_out(self, endpoint: Endpoint) -> None: ...


class CanarySender:
    """Sends the canaries that its listener asks for. Any whole reply is an answer, whatever its status."""

    def __init__(self, config: LiveConfig, http: aiohttp.ClientSession, listener: CanaryListener) -> None:
        self._config = config
        self._http = http
        self._listener = listener

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                for endpoint, model in self._listener.due():
                    group.create_task(self.send(endpoint, model))
                await asyncio.sleep(TICK_SECONDS)

    async def send(self, endpoint: Endpoint, model: str) -> None:
        report = self._listener.timed_out
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                # Twice, since the first may only have met a connection that was closing.
                is_whole = await self._ask(endpoint, model) or await self._ask(endpoint, model)
            report = self._listener.answered if is_whole else self._listener.broke
        except TimeoutError:
            pass
        finally:
            report(endpoint)

    async def _ask(self, endpoint: Endpoint, model: str) -> bool:
        """Says whether the server finished its reply."""
        headers = {"user-agent": USER_AGENT, **credentials_for(self._config.current, endpoint)}
        try:
            for path, body in _REQUESTS.items():
                url = f"http://{endpoint.address}{path}"
                async with self._http.post(
                    url, json={"model": model, **body}, headers=headers, allow_redirects=False
                ) as reply:
                    is_whole = await _read_to_end(reply)
                if reply.status not in _NOT_TAKEN:
                    break
        except aiohttp.ClientError:
            return False
        return is_whole


async def _read_to_end(reply: aiohttp.ClientResponse) -> bool:
    """Says whether a reply is whole. A stream can stop early and still close cleanly."""
    ending = b""
    async for chunk in reply.content.iter_any():
        ending = (ending + chunk)[-4096:]
    is_stream = reply.status == 200 and reply.content_type == "text/event-stream"
    return not is_stream or any(mark in ending for mark in (b"[DONE]", b'"length"', b'"stop"', b'"error"'))
