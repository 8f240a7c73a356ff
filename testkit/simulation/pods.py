"""Modelled pods in real time, over HTTP. Run as a module, it prints their addresses on one line.

A token is four bytes of prompt, and a reply has `max_tokens` tokens. To spare the machine that runs the
benchmark, a stream carries only its first token and its ending, each at the time the model makes it.
"""

import argparse
import asyncio
import logging
import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop
from aiohttp import web
from xxhash import xxh3_64_intdigest

from extproc.formats.apis import find_api
from extproc.formats.request import ParsedRequest, read_request
from extproc.local.simulated import BYTES_PER_TOKEN, DEFAULT_OUTPUT_TOKENS, SimulatedServer, prompt_tokens
from extproc.local.simulated_replies import Generation
from testkit.simulation.engine import BLOCK_TOKENS, Engine, Job

MODEL = "m"
BLOCK_BYTES = BLOCK_TOKENS * BYTES_PER_TOKEN


class ModelledPod(SimulatedServer):
    def __init__(self, engine: Engine) -> None:
        super().__init__([MODEL])
        self.engine = engine
        self._timer: asyncio.TimerHandle | None = None

    async def handle(self, request: web.Request) -> web.StreamResponse:
        api, _ = find_api(request.method, request.path)
        if request.path == "/health":
            return web.Response()
        if not (api.kind == "inference" and api.generates_text):
            return await super().handle(request)
        ask = read_request(await request.read())
        started, done = asyncio.Event(), asyncio.Event()
        output = ask.max_tokens or DEFAULT_OUTPUT_TOKENS
        job = Job(_blocks(ask), max(1, prompt_tokens(ask)), output, started.set, done.set)
        clock = asyncio.get_running_loop().time
        self.engine.submit(job, clock())
        self._schedule()
        try:
            await started.wait()
            reply = Generation(
                api.dialect, MODEL, job.prompt_tokens, job.cached_tokens, output, ask.wants_usage
            )
            response = await _respond(request, reply, ask.stream, done)
        finally:
            if not done.is_set():
                self.engine.cancel(job, clock())
                self._schedule()
        self.totals.update(requests=1, input=job.prompt_tokens, cached=job.cached_tokens, output=output)
        return response

    def metrics_page(self) -> str:
        engine = self.engine
        blocks = engine.cache_tokens // BLOCK_TOKENS
        return (
            "# A modelled server, using vLLM's names.\n"
            f"vllm:num_requests_running {engine.running}\n"
            f"vllm:num_requests_waiting {len(engine.waiting)}\n"
            f"vllm:kv_cache_usage_perc {engine.cache_use}\n"
            f'vllm:cache_config_info{{block_size="{BLOCK_TOKENS}",num_gpu_blocks="{blocks}"}} 1\n'
            f"vllm:prompt_tokens_total {self.totals['input']}\n"
            f"vllm:prompt_tokens_cached_total {self.totals['cached']}\n"
            f"vllm:generation_tokens_total {self.totals['output']}\n"
            f"modelled:busy_seconds_total {engine.busy_seconds}\n"
            f"modelled:work_seconds_total {engine.work_seconds}\n"
        )

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.engine.due != math.inf:
            self._timer = asyncio.get_running_loop().call_at(self.engine.due, self._advance)

    def _advance(self) -> None:
        self.engine.advance()
        while self.engine.due <= asyncio.get_running_loop().time():
            self.engine.advance()
        self._schedule()


async def _respond(
    request: web.Request, reply: Generation, stream: bool, done: asyncio.Event
) -> web.StreamResponse:
    if not stream:
        await done.wait()
        return web.json_response(reply.whole())
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    try:
        await response.prepare(request)
        await response.write(reply.opening() + next(reply.tokens()))
        await done.wait()
        await response.write(reply.closing())
    except ConnectionError:
        raise asyncio.CancelledError from None
    return response


def _blocks(ask: ParsedRequest) -> list[int]:
    prompt, blocks = b"".join(ask.prompt), [0]
    for end in range(BLOCK_BYTES, min(len(prompt), prompt_tokens(ask) * BYTES_PER_TOKEN) + 1, BLOCK_BYTES):
        blocks.append(xxh3_64_intdigest(prompt[end - BLOCK_BYTES : end], blocks[-1]))
    return blocks[1:]


@contextmanager
def modelled_pods(
    count: int, cache_tokens: int = 1_000_000, speed: float = 1, max_running: int = 1024
) -> Iterator[list[str]]:
    """Runs pods in a process of their own, and gives their addresses. `speed` multiplies the pace of time."""
    options = {"pods": count, "cache-tokens": cache_tokens, "speed": speed, "max-running": max_running}
    command = [sys.executable, "-m", __spec__.name, *(f"--{name}={value}" for name, value in options.items())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()
        finally:
            process.kill()


async def _serve(options: argparse.Namespace) -> None:
    logging.getLogger("aiohttp.server").disabled = True  # sglang-router tries gRPC on each pod first
    engines = (Engine(options.cache_tokens, options.speed, options.max_running) for _ in range(options.pods))
    pods = [ModelledPod(engine) for engine in engines]
    for pod in pods:
        await pod.start()
    print(*(pod.address for pod in pods), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=8)
    parser.add_argument("--cache-tokens", type=int, default=1_000_000)
    parser.add_argument("--speed", type=float, default=1)
    parser.add_argument("--max-running", type=int, default=1024)
    uvloop.run(_serve(parser.parse_args()))
