"""Asks each endpoint which models it serves."""

import asyncio
import random

import aiohttp
import msgspec
import structlog

from extproc.config import LiveConfig
from extproc.fleet.endpoint import Endpoint, ModelCard
from extproc.fleet.registry import Fleet

MODELS_INTERVAL_SECONDS = 10
RETRY_SECONDS = 1
TIMEOUT_SECONDS = 3
MAX_PAGE_BYTES = 8 * 1024 * 1024

_ENGINES_BY_OWNER = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}

log = structlog.get_logger()


class ProbeFailed(Exception):
    pass


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class Prober:
    def __init__(self, config: LiveConfig, fleet: Fleet, http: aiohttp.ClientSession) -> None:
        self._config, self._fleet, self._http = config, fleet, http
        self._changed = asyncio.Event()
        fleet.subscribe(self._changed.set)

    async def run(self) -> None:
        """Keeps one task for each endpoint, so that a slow one delays no other."""
        tasks: dict[Endpoint, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                self._changed.clear()
                present = set(self._fleet.endpoints)
                for endpoint in tasks.keys() - present:
                    tasks.pop(endpoint).cancel()
                for endpoint in present - tasks.keys():
                    tasks[endpoint] = group.create_task(self._follow_models(endpoint))
                await self._changed.wait()

    async def _follow_models(self, endpoint: Endpoint) -> None:
        failures = 0
        while True:
            models = endpoint.models  # a failed probe keeps the last list: slow is not dead
            try:
                cards = msgspec.json.decode(await self._get(endpoint, "/v1/models"), type=_ModelList).data
                models = {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
                failures = 0
            except (ProbeFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if not failures:
                    log.warning(
                        "cannot list an endpoint's models", endpoint=endpoint.address, error=str(error)
                    )
                failures += 1
            changed = not endpoint.probed or models.keys() != endpoint.models.keys()
            endpoint.models, endpoint.probed = models, True
            for card in models.values():
                endpoint.engine = endpoint.engine or _ENGINES_BY_OWNER.get(str(card.get("owned_by")), "")
            if changed:
                self._fleet.changed()
            wait = min(RETRY_SECONDS * failures, MODELS_INTERVAL_SECONDS) or MODELS_INTERVAL_SECONDS
            await asyncio.sleep(wait * random.uniform(0.8, 1))

    async def _get(self, endpoint: Endpoint, path: str) -> bytes:
        key = self._config.current.upstream_api_key
        headers = {"authorization": f"Bearer {key}"} if key else {}
        url = f"http://{endpoint.address}{path}"
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._http.get(url, headers=headers, allow_redirects=False) as reply,
            ):
                if reply.status != 200:
                    raise ProbeFailed(f"{path} answered {reply.status}")
                page = bytearray()
                async for chunk in reply.content.iter_any():
                    page += chunk
                    if len(page) > MAX_PAGE_BYTES:
                        raise ProbeFailed(f"{path} is over {MAX_PAGE_BYTES} bytes")
                return bytes(page)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ProbeFailed(str(error) or f"{path} timed out") from None
