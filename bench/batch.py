"""What a batch costs the sidecar, how busy it keeps pods, and what it does to live requests.

Every figure comes from `extproc up`, with a real Envoy, in front of modelled pods. No model runs.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import openai
import psutil
import uvloop
from openai.types import Batch

from extproc.batch.reader import MAX_INPUT_BYTES, MAX_LINES
from extproc.config.tuning import MIB
from extproc.local.simulated import BYTES_PER_TOKEN
from testkit.product import Up, chat, client_for
from testkit.services import Postgres
from testkit.simulation.pods import modelled_pods
from testkit.stores import ENDED, request_line, sdk

PATH = "/v1/chat/completions"
PODS = 2
MAX_RUNNING = 256
LIVE_PER_SECOND = 8
# Prompt tokens, output tokens, and how many such lines are about 30 s of work.
SHAPES = {"1k in, 200 out": (1000, 200, 1500), "8k in, 50 out": (8000, 50, 200)}

Body = dict[str, Any]
# Digits are estimated at a token each, which is far from what a simulated pod counts.
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "ghilmnoprs")


def bodies(count: int, prompt_tokens: int, output_tokens: int, seed: str) -> Iterator[Body]:
    """No two share a prefix, so the work is the same in any order."""
    draw = random.Random(seed)
    for _ in range(count):
        text = draw.randbytes(prompt_tokens * BYTES_PER_TOKEN // 2).hex().translate(_DIGITS_AS_LETTERS)
        yield chat(text, max_tokens=output_tokens)


@contextmanager
def gateway_for(addresses: Sequence[str], database: str) -> Iterator[tuple[Up, openai.OpenAI]]:
    with ExitStack() as stack:
        store = {"dataDir": "data"}
        if database == "postgres":
            store = {"database": stack.enter_context(closing(Postgres())).new_database()}
        config = {"pools": [{"name": "default", "endpoints": list(addresses)}], **store}
        gateway = stack.enter_context(closing(Up(config)))
        yield gateway, sdk(gateway.address)


def upload(client: openai.OpenAI, lines: Iterator[Body]) -> openai.types.FileObject:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input.jsonl")
        with path.open("w") as file:
            file.writelines(request_line(f"{number:05}", body) + "\n" for number, body in enumerate(lines))
        with path.open("rb") as content:
            return client.files.create(file=content, purpose="batch")


def start(client: openai.OpenAI, file_id: str) -> Batch:
    return client.batches.create(
        input_file_id=file_id, endpoint="/v1/chat/completions", completion_window="24h"
    )


def wait(client: openai.OpenAI, batch: Batch) -> Batch:
    while (batch := client.batches.retrieve(batch.id)).status not in ENDED:
        time.sleep(0.2)
    return batch


def lines_done(batch: Batch) -> int:
    return batch.request_counts.completed if batch.request_counts else 0


def work_seconds(addresses: Sequence[str]) -> float:
    """Time spent on tokens. The fixed cost of a step is left out, since one request pays all of it."""
    total = 0.0
    for address in addresses:
        with client_for(address) as pod:
            total += float(pod.get("/metrics").text.split("modelled:work_seconds_total")[1].split()[0])
    return total


def size(options: argparse.Namespace) -> bool:
    prompt_tokens = (MAX_INPUT_BYTES // MAX_LINES - 160) // BYTES_PER_TOKEN
    with modelled_pods(PODS, speed=100) as pods, gateway_for(pods, options.database) as (gateway, client):
        process = psutil.Process(gateway.process.pid)
        before, cpu_before, began = process.memory_info().rss, sum(process.cpu_times()[:2]), time.monotonic()
        file = upload(client, bodies(options.lines, prompt_tokens, 16, "size"))
        batch = wait(client, start(client, file.id))
        with client.files.with_streaming_response.content(batch.output_file_id or "") as reply:
            downloaded = sum(chunk.count(b"\n") for chunk in reply.iter_bytes())
        assert downloaded == lines_done(batch) == options.lines, batch
        seconds, cpu = time.monotonic() - began, sum(process.cpu_times()[:2]) - cpu_before
        peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        buckets = gateway.samples("extproc_event_loop_lag_seconds_bucket")
    p99 = next(float(each.labels["le"]) for each in buckets if each.value >= 0.99 * buckets[-1].value)
    print(f"{options.lines} lines, {file.bytes / MIB:.0f} MB, on {options.database}: upload to download")
    print(f"  {seconds:.0f} s, {1000 * cpu / options.lines:.2f} ms of the sidecar's CPU a line")
    print(f"  peak memory rose by {(peak - before) / MIB:.0f} MB (target: under 100)")
    print(f"  event-loop lag at p99 is at most {1000 * p99:.0f} ms (target: 20)")
    return peak - before < 100 * MIB and p99 <= 0.02


async def saturate(addresses: Sequence[str], work: Iterator[Body]) -> None:
    """Straight to the pods, with more requests open than they can run."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:

        async def keep_sending(address: str) -> None:
            for body in work:
                async with http.post(f"http://{address}{PATH}", json=body) as reply:
                    await reply.read()

        await asyncio.gather(*(keep_sending(each) for _ in range(MAX_RUNNING + 32) for each in addresses))


def alone(options: argparse.Namespace) -> bool:
    ratios = []
    print("A batch alone: the share of time that pods work on tokens, from create to completed")
    for name, (prompt_tokens, output_tokens, count) in SHAPES.items():
        with modelled_pods(PODS, max_running=MAX_RUNNING) as pods:
            began = time.monotonic()
            uvloop.run(saturate(pods, bodies(count, prompt_tokens, output_tokens, "alone")))
            best = work_seconds(pods) / PODS / (time.monotonic() - began)
        with (
            modelled_pods(PODS, max_running=MAX_RUNNING) as pods,
            gateway_for(pods, options.database) as (_, client),
        ):
            file = upload(client, bodies(count, prompt_tokens, output_tokens, "alone"))
            began = time.monotonic()
            assert lines_done(wait(client, start(client, file.id))) == count
            ours = work_seconds(pods) / PODS / (time.monotonic() - began)
        print(f"  {name}: batch {ours:.0%}, saturating client {best:.0%}: {ours / best:.2f} (target: 0.85)")
        ratios.append(ours / best)
    return min(ratios) >= 0.85


async def first_token_times(url: str, seconds: float, seed: str) -> list[float]:
    """Streams of 1,000 tokens in and 200 out. They arrive at random, but at the same moments in every run."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:

        async def one(at: float, body: Body) -> float:
            await asyncio.sleep(at)
            began = time.monotonic()
            async with http.post(url + PATH, data=json.dumps(body | {"stream": True})) as reply:
                await reply.content.readany()
                waited = time.monotonic() - began
                await reply.read()
            return waited

        draw, count = random.Random(0), int(seconds * LIVE_PER_SECOND)
        arrivals = sorted(draw.uniform(0, seconds) for _ in range(count))
        return await asyncio.gather(*map(one, arrivals, bodies(count, 1000, 200, seed)))


def live(options: argparse.Namespace) -> bool:
    met, seconds = True, options.seconds
    print(f"Live time to first token, {LIVE_PER_SECOND} streams a second for {seconds} s")
    for name, (prompt_tokens, output_tokens, count) in SHAPES.items():
        with (
            modelled_pods(PODS, max_running=MAX_RUNNING) as pods,
            gateway_for(pods, options.database) as (up, client),
        ):
            file = upload(client, bodies(2 * count, prompt_tokens, output_tokens, "live"))

            def measure(seed: str, url: str = up.url) -> list[float]:
                return uvloop.run(first_token_times(url, seconds, seed))

            if options.batch_first:
                batch = start(client, file.id)
                time.sleep(8)
                lines_before, beside = lines_done(client.batches.retrieve(batch.id)), measure("beside")
                lines = lines_done(client.batches.cancel(batch.id)) - lines_before
                wait(client, batch)
                without = measure("without")
            else:
                without = measure("without")
                batch = start(client, file.id)
                beside = measure("beside")
                lines = lines_done(client.batches.cancel(batch.id))
        base, mean = statistics.mean(without), statistics.mean(beside)
        print(f"  {name}: mean {1000 * base:.0f} ms alone, {1000 * mean:.0f} ms beside the batch", end=" ")
        print(f"(target: +15% or +30 ms); worst {1000 * max(beside):.0f} ms; {lines / seconds:.1f} lines/s")
        met &= mean <= max(1.15 * base, base + 0.03)
    return met


if __name__ == "__main__":
    parts = {"size": size, "alone": alone, "live": live}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--database", choices=("sqlite", "postgres"), default="sqlite")
    parser.add_argument("--lines", type=int, default=MAX_LINES, help="for size")
    parser.add_argument("--seconds", type=int, default=20, help="for live")
    parser.add_argument("--batch-first", action="store_true", help="for live: it arrives on saturated pods")
    arguments = parser.parse_args()
    missed = [name for name in arguments.only or parts if not parts[name](arguments)]
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    raise SystemExit(f"missed: {', '.join(missed)}" if missed else 0)
