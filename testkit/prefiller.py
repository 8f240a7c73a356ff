"""The in-process request path, with a scripted prefiller on loopback."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from aiohttp import web

from testkit.chat import ENFORCING, KEY, chat, encode
from testkit.stream import POD, running

HANDLE = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]], "added_later": {"x": 1}}


def usage(cached, output):
    return {
        "prompt_tokens": 90,
        "completion_tokens": output,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


PREFILLED = {"choices": [], "usage": usage(32, 1), "kv_transfer_params": HANDLE}
DECODED = encode({"choices": [{"index": 0, "finish_reason": "stop"}], "usage": usage(90, 7)})


class Prefiller:
    """Keeps each request open until the test answers it."""

    def __init__(self):
        self.requests = []
        self.hang_ups = 0
        self._replies = asyncio.Queue()

    def answer(self, body=PREFILLED, status=200):
        self._replies.put_nowait(web.json_response(body, status=status))

    async def handle(self, request):
        self.requests.append((request.path, request.headers, await request.json()))
        try:
            return await self._replies.get()
        except asyncio.CancelledError:
            self.hang_ups += 1
            raise

    @property
    def body(self):
        [(_, _, body)] = self.requests
        return body


async def until(condition):
    """Lets the sockets run while the rig's clock stands still."""
    give_up_at = time.perf_counter() + 20
    while not condition():
        assert time.perf_counter() < give_up_at
        await asyncio.sleep(0)


@asynccontextmanager
async def pair(config=ENFORCING, engine="vllm", pool=(), **prefill):
    prefiller = Prefiller()
    runner = web.ServerRunner(web.Server(prefiller.handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    prefiller.address = f"127.0.0.1:{runner.addresses[0][1]}"
    prefiller.stop = next(iter(runner.sites)).stop
    settings = {"name": "pool", "endpoints": [POD], "prefill": {"when": "always", **prefill}, **dict(pool)}
    try:
        async with running({**config, "pools": [settings]}, engine=engine) as rig:
            rig.set_pods({POD: ["llama"], prefiller.address: ["llama"]}, roles={prefiller.address: "prefill"})
            yield rig, prefiller
    finally:
        await runner.cleanup()


async def begin(rig, prefiller, body=None, headers=KEY, **first):
    envoy = rig.open()
    before = len(prefiller.requests)
    await envoy.request(body or chat(), headers, **first)
    await until(lambda: len(prefiller.requests) > before)
    return envoy


async def forwarded(envoy):
    """The body that the decoder gets, or None if the request is refused."""
    give_up_at = time.perf_counter() + 20
    while not (envoy.destination or envoy.client.status):
        assert time.perf_counter() < give_up_at
        await envoy.catch_up()
    return json.loads(envoy.upstream.body) if envoy.destination else None
