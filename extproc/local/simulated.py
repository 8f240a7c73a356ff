"""A simulated model server, for the demo and for tests of faults and load. It runs no model."""

import asyncio
import math
import zlib
from collections import Counter, OrderedDict
from collections.abc import Sequence

from aiohttp import web

from extproc.domain.address import join_address
from extproc.formats.apis import canonical_path, find_api
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.request import ParsedRequest, read_request
from extproc.local.simulated_replies import Generation, scores

BYTES_PER_TOKEN = 4
BLOCK_TOKENS = 16
CACHE_BLOCKS = 8192
DEFAULT_OUTPUT_TOKENS = 24


class SimulatedServer:
    def __init__(
        self, models: Sequence[str], first_token_seconds: float = 0, token_seconds: float = 0
    ) -> None:
        self.models = list(models)
        self.first_token_seconds, self.token_seconds = first_token_seconds, token_seconds
        self.address = ""
        self.running = 0
        self.totals: Counter[str] = Counter()  # requests, input and output, of the replies that finished
        self._cache: OrderedDict[int, None] = OrderedDict()
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self.handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self, host: str = "127.0.0.1", port: int = 0) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=4096).start()
        self.address = join_address(host, self._runner.addresses[0][1])

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        api, _ = find_api(request.method, canonical_path(request.raw_path))
        if request.path == "/metrics":
            return web.Response(text=self.metrics_page())
        if api.kind == "models":
            cards = [
                {"id": name, "object": "model", "created": 0, "owned_by": "simulated"} for name in self.models
            ]
            return web.json_response({"object": "list", "data": cards})
        if api.kind != "inference":
            return _error(404, "The simulated server has no such route.")
        try:
            ask = read_request(await request.read())
        except InvalidJson:
            return _error(400, "The body is not JSON.")
        if self.models and ask.model and ask.model not in self.models:
            return _error(404, "The simulated server has no such model.")

        model = ask.model or next(iter(self.models), "simulated")
        output = (ask.max_tokens or DEFAULT_OUTPUT_TOKENS) if api.generates_text else 0
        self.running += 1
        try:
            await asyncio.sleep(self.first_token_seconds)
            if api.generates_text:
                counts = (prompt_tokens(ask), self._use_cache(ask), output)
                generation = Generation(
                    api.dialect.name, model, *counts, ask.wants_usage, ask.wants_running_usage
                )
                response = await self._generate(request, generation, ask.stream)
            else:
                response = web.json_response(scores(api.operation, model, prompt_tokens(ask)))
        finally:
            self.running -= 1
        self.totals.update(requests=1, input=prompt_tokens(ask), output=output)
        return response

    def metrics_page(self) -> str:
        return (
            "# A simulated server, using vLLM's names.\n"
            f"vllm:num_requests_running {self.running}\n"
            "vllm:num_requests_waiting 0\n"
            f"vllm:kv_cache_usage_perc {len(self._cache) / CACHE_BLOCKS}\n"
            f'vllm:cache_config_info{{block_size="{BLOCK_TOKENS}",num_gpu_blocks="{CACHE_BLOCKS}"}} 1\n'
            f"vllm:prompt_tokens_total {self.totals['input']}\n"
            f"vllm:generation_tokens_total {self.totals['output']}\n"
        )

    async def _generate(
        self, request: web.Request, generation: Generation, stream: bool
    ) -> web.StreamResponse:
        if not stream:
            await asyncio.sleep(self.token_seconds * generation.output_tokens)
            return web.json_response(generation.whole())
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        try:
            await response.prepare(request)
            await response.write(generation.opening())
            for event in generation.tokens():
                await response.write(event)
                await asyncio.sleep(self.token_seconds)
            await response.write(generation.closing())
        except ConnectionError:
            raise asyncio.CancelledError from None  # the client left, as aiohttp would soon report
        return response

    def _use_cache(self, ask: ParsedRequest) -> int:
        prompt, size = b"".join(ask.prompt), BLOCK_TOKENS * BYTES_PER_TOKEN
        block = hits = 0
        for start in range(0, min(len(prompt), CACHE_BLOCKS * size) - size, size):
            block = zlib.crc32(prompt[start : start + size], block)
            hits += block in self._cache and hits * size == start
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) > CACHE_BLOCKS:
            self._cache.popitem(last=False)
        return min(hits * BLOCK_TOKENS, prompt_tokens(ask))


def prompt_tokens(parsed: ParsedRequest) -> int:
    """A simulated server's count. It has no tokenizer, and goes by the prompt's bytes."""
    return parsed.size.token_ids or math.ceil(sum(map(len, parsed.prompt)) / BYTES_PER_TOKEN)


def _error(status: int, message: str) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "simulated", "code": status}}, status=status
    )
