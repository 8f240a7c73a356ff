"""Replays a workload in real time, over HTTP, through real routers, each with modelled pods of its own.

The pods and the arrivals run `speed` times faster than life and the results are scaled back, so a router's
own delays count that many times over.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial

import aiohttp
import msgspec
import uvloop

from bench.routing.compare import report_ratio
from extproc.local.children import free_address
from testkit.product import Envoy, Sidecar, client_for
from testkit.services import Valkey
from testkit.simulation.playback import Result
from testkit.simulation.pods import MODEL, modelled_pods
from testkit.simulation.workloads import Call, Workload
from testkit.waiting import wait_for

MAX_LAG_SECONDS = 0.05


@contextmanager
def behind_envoy(replicas: int, shared: bool, pods: Sequence[str], **settings: object) -> Iterator[str]:
    config = {"pools": [{"name": "default", "endpoints": list(pods)}], "log": {"requests": False}, **settings}
    with ExitStack() as stack:
        flags = ("--valkey", stack.enter_context(closing(Valkey())).url) if shared else ()
        sidecars = [stack.enter_context(closing(Sidecar(config, *flags))) for _ in range(replicas)]
        yield stack.enter_context(closing(Envoy(sidecars, {"default": pods}))).address


@contextmanager
def sglang_router(pods: Sequence[str]) -> Iterator[str]:
    address = free_address()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--policy", "cache_aware"]
    command += ["--host", "127.0.0.1", "--port", address.split(":")[1], "--log-level", "error"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_address().split(":")[1]]
    command += ["--worker-urls", *(f"http://{pod}" for pod in pods)]

    def has_every_pod() -> bool:
        assert process.poll() is None, "sglang-router exited; `make bench-setup` installs it"
        try:
            workers = client.get("/workers").json()["workers"]
        except Exception:
            return False
        return sum(worker["is_healthy"] for worker in workers) == len(pods)

    environment = os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        try:
            with client_for(address) as client:
                wait_for(has_every_pod, 60)
            yield address
        finally:
            process.kill()


ROUTERS: dict[str, Callable[[Sequence[str]], AbstractContextManager[str]]] = {
    "one-replica": partial(behind_envoy, 1, False),
    "sglang-router": sglang_router,
    "three-shared": partial(behind_envoy, 3, True),
    "three-unshared": partial(behind_envoy, 3, False),
}


def print_table(workload: Workload, routers: Sequence[str], speed: float, has_targets: bool) -> bool:
    """Says whether every target was met."""
    print(f"\n{len(workload.calls)} requests in real time, {speed:g} times faster. The pods are modelled.\n")
    print("| Router | Mean first token (s) | Mean end to end (s) | Cache hits | Timer lag (s) |")
    print("|---|---|---|---|---|")
    with ExitStack() as stack:
        addresses = []
        for name in routers:
            pods = stack.enter_context(
                modelled_pods(len(workload.pods), workload.pods[0].cache_tokens, speed)
            )
            addresses.append(stack.enter_context(ROUTERS[name](pods)))
        measured = uvloop.run(_replay_to_all(workload.calls, addresses, speed))
    results = {}
    for name, (result, lag) in zip(routers, measured, strict=True):
        results[name] = result
        cells = f"{result.first_token:.3f} | {result.end_to_end:.1f} | {result.cache_hits:.1%}"
        print(f"| {name} | {cells} | {lag:.3f} |")

    if max(lag for _, lag in measured) > MAX_LAG_SECONDS:
        print("\nThe machine was too busy for these times to mean anything. Try a lower --speed.")
        return False
    all_met, one = True, results.get("one-replica") if has_targets else None
    if one and "sglang-router" in results:
        all_met = report_ratio("sglang-router", one, results["sglang-router"], 0.60)
    if one and (three := results.get("three-shared")):
        hits, first_token = three.cache_hits / one.cache_hits, three.first_token / one.first_token
        met = hits >= 0.95 and first_token <= 1.1
        print(
            f"Three shared replicas against one: cache hits {hits:.2f} (target 0.95), "
            f"first token {first_token:.2f} (target 1.10){'' if met else ' MISSED'}"
        )
        all_met &= met
    return all_met


async def _replay_to_all(
    calls: Sequence[Call], addresses: Sequence[str], speed: float
) -> list[tuple[Result, float]]:
    """Side by side, so that all meet the same machine, and a second apart, so that none always goes first."""
    now = time.monotonic()
    replays = (_replay(calls, address, speed, now + turn) for turn, address in enumerate(addresses))
    return await asyncio.gather(*replays)


async def _replay(calls: Sequence[Call], address: str, speed: float, began: float) -> tuple[Result, float]:
    """Also gives how late the requests left, on average. A busy machine adds that several times to each."""
    tasks, lag = [], 0.0
    async with session(address) as http, asyncio.TaskGroup() as group:
        for call in calls:
            await asyncio.sleep(began + call.at / speed - time.monotonic())
            lag += max(0, (time.monotonic() - began) * speed - call.at) / len(calls)
            tasks.append(group.create_task(send(http, call)))
    first_tokens, durations, cached = zip(*(task.result() for task in tasks), strict=True)
    hits = sum(cached) / sum(call.prompt_tokens for call in calls)
    return Result(statistics.fmean(first_tokens) * speed, statistics.fmean(durations) * speed, hits), lag


def session(address: str) -> aiohttp.ClientSession:
    """With no limit on connections or on time."""
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(f"http://{address}", connector=connector, timeout=aiohttp.ClientTimeout())


async def send(http: aiohttp.ClientSession, call: Call) -> tuple[float, float, int]:
    """The seconds to the first token and to the end, and the tokens that the pod had cached."""
    fields = {"model": MODEL, "prompt": call.text().decode(), "max_tokens": call.output_tokens}
    body = msgspec.json.encode(fields | {"stream": True, "stream_options": {"include_usage": True}})
    began = time.monotonic()
    async with http.post("/v1/completions", data=body, headers={"content-type": "application/json"}) as reply:
        reply.raise_for_status()
        events = await reply.content.readany()
        first_token = time.monotonic() - began
        events += await reply.content.read()
    usage = msgspec.json.decode(events.split(b"data: ")[-2])["usage"]
    return first_token, time.monotonic() - began, usage["prompt_tokens_details"]["cached_tokens"]
