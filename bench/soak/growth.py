"""Time and memory at ten times the usual prompt, stream and fleet. `make bench-batch` covers batches."""

import asyncio
from collections.abc import Callable

import aiohttp

from bench.overhead import pods
from bench.overhead.subjects import OURS, background, start
from bench.overhead.workloads import Client, Figures, cpu_for_each
from bench.soak.checks import Checks
from extproc.domain.address import split_address
from extproc.local.children import free_address

# Ten times, and room for noise. Anything quadratic would be near a hundred.
MOST_GROWTH = 15

# For a scale of 1 or 10: how many pods, and one request's prompt and fields.
SIZES: dict[str, Callable[[int], tuple[int, str, dict[str, bool]]]] = {
    "prompt (100k tokens, 1M)": lambda scale: (4, "some more words " * 25_000 * scale, {}),
    "stream (200 chunks, 2,000)": lambda scale: (4, f"{200 * scale} tokens, 1 ms apart", {"stream": True}),
    "fleet (100 pods, 1,000)": lambda scale: (100 * scale, "some more words " * 1000, {}),
}


async def _measure(port: int, pod_count: int, prompt: str, fields: dict[str, bool]) -> Figures:
    figures: Figures = {}
    with start(OURS, pods.addresses(pod_count, port), None) as subject:
        assert subject.process is not None
        async with aiohttp.ClientSession() as http:
            client = Client(http, subject, pods.MODEL)
            bodies = [client.body(f"{number} {prompt}", **fields) for number in range(4 if fields else 40)]
            with cpu_for_each(subject, len(bodies), figures):
                await client.send_all(bodies, 2)
        return figures | {"memory": subject.process.memory_info().rss}


async def run(checks: Checks) -> None:
    port = split_address(free_address())[1]
    with background("bench.overhead.pods", 1000, port):
        await asyncio.sleep(2)
        for title, size in SIZES.items():
            usual, tenfold = await _measure(port, *size(1)), await _measure(port, *size(10))
            cpu = f"{usual['cpu'] * 1000:.1f} to {tenfold['cpu'] * 1000:.1f} ms of CPU a request"
            memory = f"{usual['memory'] / 1e6:.0f} to {tenfold['memory'] / 1e6:.0f} MB"
            linear = tenfold["cpu"] < usual["cpu"] * MOST_GROWTH and tenfold["memory"] < usual["memory"] * 2
            checks.expect(linear, f"{title}: {cpu}, {memory}")
