"""The traffic, and what is measured while it runs."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

import aiohttp
import msgspec
import psutil

from bench.overhead.pods import MODEL
from bench.overhead.subjects import ALIAS, BYPASS, ENVOY, FLOOR, LARGER_CHUNKS, SGLANG, Subject
from testkit.product import client_for

Figures = dict[str, float]

STREAMS, TOKENS, TOKEN_GAP_MS = 80, 150, 20
SMALL_REQUESTS, LARGE_REQUESTS, CLIENTS = 900, 180, 4
LARGE_PROMPT_BYTES = 400_000  # about 100,000 tokens
LARGEST_PROMPT_BYTES = 32 * 1024 * 1024 - 200
BYPASSING_STREAMS = 4
OPEN_STREAMS = 5000
IDLE_SECONDS = 10

_WORDS = ("the", "of", "a", "model", "token", "cache", "prompt", "server", "request", "stream", "answer")
_serial = count()


class Client:
    def __init__(self, http: aiohttp.ClientSession, subject: Subject, model: str) -> None:
        self.http, self.subject, self.model = http, subject, model
        self._url = f"http://{subject.address}/v1/chat/completions"

    def body(self, prompt: str = "What is the capital of France?", **fields: Any) -> bytes:
        messages = [{"role": "user", "content": f"{prompt} {next(_serial)}"}]
        return msgspec.json.encode({"model": self.model, "messages": messages, **fields})

    async def open(self, body: bytes, path: str = "") -> aiohttp.ClientResponse:
        url = f"http://{self.subject.address}{path}" if path else self._url
        reply = await self.http.post(url, data=body, headers={"content-type": "application/json"})
        assert reply.status == 200, await reply.text()
        return reply

    async def send(self, body: bytes) -> bytes:
        return await (await self.open(body)).read()

    def send_blocking(self, body: bytes) -> None:
        with closing(client_for(self.subject.address)) as http:
            http.post(
                self._url, content=body, headers={"content-type": "application/json"}
            ).raise_for_status()

    async def send_all(self, bodies: list[bytes], clients: int) -> list[float]:
        """Gives each request's seconds."""
        waiting, seconds = iter(bodies), []

        async def one_client() -> None:
            for body in waiting:
                started = time.perf_counter()
                await self.send(body)
                seconds.append(time.perf_counter() - started)

        await asyncio.gather(*(one_client() for _ in range(clients)))
        return seconds


@contextmanager
def cpu_for_each(subject: Subject, units: float, figures: Figures) -> Iterator[None]:
    processes = {
        name: each for name, each in (("cpu", subject.process), ("envoy_cpu", subject.envoy)) if each
    }
    before = {name: _cpu_seconds(process) for name, process in processes.items()}
    yield
    figures |= {name: (_cpu_seconds(process) - before[name]) / units for name, process in processes.items()}
    figures["all_cpu"] = sum(figures[name] for name in processes)


def _cpu_seconds(process: psutil.Process) -> float:
    """From the process's own clock, as Linux numbers it. /proc counts only hundredths of a second."""
    return time.clock_gettime((~process.pid << 3) | 2)


async def chunks(client: Client, streams: int = STREAMS, **fields: Any) -> Figures:
    async def stream(number: int) -> None:
        await asyncio.sleep(number / streams * TOKEN_GAP_MS / 1000)
        reply = await client.send(
            client.body(f"{TOKENS} tokens, {TOKEN_GAP_MS} ms apart", stream=True, **fields)
        )
        assert reply.count(b'"%s"' % client.model.encode()) > TOKENS / client.subject.tokens_per_chunk

    figures: Figures = {}
    with cpu_for_each(client.subject, streams * TOKENS, figures):
        await asyncio.gather(*map(stream, range(streams)))
    return figures


async def requests(client: Client, bodies: list[bytes]) -> Figures:
    """CPU with several clients at once, then latency with one."""
    figures: Figures = {}
    alone, busy = bodies[: len(bodies) // 3], bodies[len(bodies) // 3 :]
    with cpu_for_each(client.subject, len(busy), figures):
        await client.send_all(busy, CLIENTS)
    percentiles = statistics.quantiles(await client.send_all(alone, 1), n=100)
    return figures | {"p50": percentiles[49], "p99": percentiles[98]}


async def small_requests(client: Client) -> Figures:
    return await requests(client, [client.body() for _ in range(SMALL_REQUESTS)])


async def large_requests(client: Client) -> Figures:
    """The first half of each prompt is one of ten shared documents, and the rest is its own."""

    def half(seed: int) -> str:
        return " ".join(random.Random(seed).choices(_WORDS, k=LARGE_PROMPT_BYTES // 10))[
            : LARGE_PROMPT_BYTES // 2
        ]

    shared, own = [half(seed) for seed in range(10)], half(10)
    prompts = (f"{shared[number % 10]} {next(_serial)} {own}" for number in range(LARGE_REQUESTS))
    return await requests(client, [client.body(prompt) for prompt in prompts])


async def largest_request(client: Client) -> Figures:
    """The longest gap in a stream while a request of the largest size passes, with its body edited.

    Envoy's part is the longest gap in streams that bypass the processor: several, since each of its workers
    may be the one that is held up. Our own is the longest between two answers of the admin port.
    """
    text = " ".join(_WORDS)
    body = client.body(text * (LARGEST_PROMPT_BYTES // len(text)), stream=True)
    asking = client.body("10000 tokens, 2 ms apart", stream=True)
    stream = await client.open(asking)
    admin_address = client.subject.admin_address
    bypassing = [await client.open(asking, BYPASS) for _ in range(BYPASSING_STREAMS if admin_address else 0)]
    sending = asyncio.create_task(asyncio.to_thread(client.send_blocking, body))

    async def longest_gap(arrival: Callable[[], Awaitable[object]]) -> float:
        arrivals = [time.perf_counter()]
        while not sending.done() or len(arrivals) < 2:
            await arrival()
            arrivals.append(time.perf_counter())
        return max(later - earlier for earlier, later in pairwise(arrivals))

    async def ask_admin() -> None:
        await asyncio.sleep(0.002)
        await (await client.http.get(f"http://{admin_address}/healthz")).read()

    watched = [stream.content.readany, *[ask_admin] * bool(admin_address)]
    watched += [each.content.readany for each in bypassing]
    stall, *parts = await asyncio.gather(*map(longest_gap, watched))
    await sending
    for each in (stream, *bypassing):
        each.close()
    return {"stall": stall} | ({"own_stall": parts[0], "envoy_stall": max(parts[1:])} if parts else {})


async def idle(client: Client) -> Figures:
    figures: Figures = {}
    with cpu_for_each(client.subject, IDLE_SECONDS, figures):
        await asyncio.sleep(IDLE_SECONDS)
    return figures


async def open_streams(client: Client) -> Figures:
    """Memory for each stream once all are open, and again after each has carried more chunks."""
    process = client.subject.process or client.subject.envoy
    assert process is not None
    before, room = process.memory_info().rss, asyncio.Semaphore(50)

    async def open_one() -> aiohttp.ClientResponse:
        async with room:
            return await client.open(client.body("1000 tokens, 2500 ms apart", stream=True))

    replies = await asyncio.gather(*(open_one() for _ in range(OPEN_STREAMS)))
    figures = {"base_memory": before}
    for name, wait in (("stream_memory", 3), ("stream_memory_later", 20)):
        await asyncio.sleep(wait)
        figures[name] = (process.memory_info().rss - before) / OPEN_STREAMS
    assert not any(reply.content.is_eof() or reply.content.exception() for reply in replies)
    for reply in replies:
        reply.close()
    return figures


class Workload(NamedTuple):
    title: str
    run: Callable[[Client], Awaitable[Figures]]
    pods: int = 4
    model: str = MODEL  # for llm-extproc; the others have no aliases
    once: bool = False
    repeats: int = 1  # of each round, for a workload whose rounds are short and vary much
    leaves_out: tuple[str, ...] = (LARGER_CHUNKS,)  # subjects whose figures would add only minutes


_WITH_USAGE = {"stream_options": {"include_usage": True}}
_ONLY_PROCESSORS = (ENVOY, SGLANG, LARGER_CHUNKS)

WORKLOADS = {
    "chunk": Workload("A streamed chunk", partial(chunks, **_WITH_USAGE)),
    "injected": Workload("A streamed chunk, usage injected", chunks, leaves_out=_ONLY_PROCESSORS),
    "alias": Workload("A streamed chunk under an alias", chunks, model=ALIAS, leaves_out=_ONLY_PROCESSORS),
    "fast": Workload(
        "A token, at 12,000 a second",
        partial(chunks, streams=3 * STREAMS, **_WITH_USAGE),
        leaves_out=(ENVOY, FLOOR),
    ),
    "small": Workload("A small unstreamed request", small_requests, repeats=3),
    "streams": Workload(
        f"{OPEN_STREAMS:,} open streams", open_streams, once=True, leaves_out=(FLOOR, *_ONLY_PROCESSORS)
    ),
    "large": Workload("A 100k-token prompt, 100 pods", large_requests, pods=100, repeats=3),
    "largest": Workload("A request of 32 MiB", largest_request, leaves_out=(FLOOR, SGLANG, LARGER_CHUNKS)),
    "idle": Workload("Idle, 100 pods", idle, pods=100, once=True, leaves_out=(FLOOR, *_ONLY_PROCESSORS)),
}
