"""Too many streams for a sidecar that runs for 10 ms in every 100, as under a CPU limit of 100m."""

import asyncio
import json
import signal
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import takewhile
from typing import NamedTuple

import aiohttp

from bench.overhead import pods
from bench.overhead.subjects import background
from bench.soak.checks import Checks
from extproc.domain.address import split_address
from extproc.local.children import free_address
from testkit.product import Envoy, Sidecar, chat
from testkit.tenants import signed, tenant
from testkit.waiting import wait_for

FIRST_RATE = 15  # streams a second
RISE_PER_SECOND = 1
LONGEST_RISE_SECONDS = 120
OVERLOAD_SECONDS = 30
TOKENS = 600
TOKEN_GAP_MS = 50
RUNNING_SECONDS = 0.01
STOPPED_SECONDS = 0.09
QUICK_SECONDS = 5


class Result(NamedTuple):
    tenant: str
    kind: str  # whole, refused, or what else happened
    seconds_to_headers: float
    has_larger_chunks: bool = False


@contextmanager
def throttled(sidecar: Sidecar) -> Iterator[None]:
    is_over = threading.Event()

    def stop_and_go() -> None:
        while not is_over.wait(RUNNING_SECONDS):
            sidecar.process.send_signal(signal.SIGSTOP)
            time.sleep(STOPPED_SECONDS)
            sidecar.process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=stop_and_go)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


async def ask(http: aiohttp.ClientSession, number: int) -> Result:
    name = "high" if number % 10 == 0 else "low"
    body = chat(f"{TOKENS} tokens, {TOKEN_GAP_MS} ms apart", pods.MODEL, stream=True)
    sent_at = time.monotonic()
    try:
        async with http.post("/v1/chat/completions", json=body, headers=signed(name)) as reply:
            seconds = time.monotonic() - sent_at
            text = await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        return Result(name, type(error).__name__, 0)
    if reply.status == 200:
        kind = "whole" if text.endswith(b"[DONE]\n\n") else "cut"
        return Result(name, kind, seconds, has_larger_chunks=text.count(b"\n\n") < TOKENS)
    is_shaped = "retry-after" in reply.headers and json.loads(text)["error"]["code"] == "gateway_overloaded"
    return Result(name, "refused" if is_shaped else f"status {reply.status}", seconds)


async def overload(http: aiohttp.ClientSession) -> list[Result]:
    """Opens streams ever faster until one is refused, then keeps that rate. Machines differ in speed."""
    streams: list[asyncio.Task[Result]] = []

    async def open_for_a_second(rate: int) -> None:
        for _ in range(rate):
            streams.append(asyncio.create_task(ask(http, len(streams))))
            await asyncio.sleep(1 / rate)

    for second in range(LONGEST_RISE_SECONDS):
        rate = FIRST_RATE + second * RISE_PER_SECOND
        await open_for_a_second(rate)
        if any(stream.done() and stream.result().kind == "refused" for stream in streams):
            break
    print(f"The rate rose to {rate} streams a second", flush=True)
    for _ in range(OVERLOAD_SECONDS):
        await open_for_a_second(rate)
    return await asyncio.gather(*streams)


async def run(checks: Checks) -> None:
    port = split_address(free_address())[1]
    addresses = pods.addresses(2, port)
    config = {
        "pools": [{"name": "default", "endpoints": addresses}],
        "tenants": [tenant("low"), tenant("high", priority=10)],
    }
    with ExitStack() as stack:
        stack.enter_context(background("bench.overhead.pods", len(addresses), port))
        sidecar = stack.enter_context(closing(Sidecar(config)))
        wait_for(lambda: sidecar.metric("extproc_endpoint_load_known") == len(addresses), 60)
        envoy = stack.enter_context(closing(Envoy([sidecar], {"default": addresses})))
        async with aiohttp.ClientSession(envoy.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            with throttled(sidecar):
                results = await overload(http)
            await asyncio.sleep(1)
            afterwards = await http.post(
                "/v1/chat/completions", json=chat(model=pods.MODEL), headers=signed("low")
            )
        check(checks, sidecar, results)
        checks.expect(afterwards.status == 200, "with its CPU back, it takes requests again")


def check(checks: Checks, sidecar: Sidecar, results: list[Result]) -> None:
    kinds = Counter(result.kind for result in results)
    checks.expect(
        kinds.keys() <= {"whole", "refused"}, f"each stream was whole or cleanly refused: {dict(kinds)}"
    )
    checks.expect(kinds["refused"] > 0, "the load was enough to be refused")
    slowest = max(result.seconds_to_headers for result in results)
    checks.expect(
        slowest < 2 * QUICK_SECONDS, f"no request waited over {slowest:.1f} s for its answer to begin"
    )
    waits = [result.seconds_to_headers for result in results if result.kind == "refused"] or [0]
    text = f"refusals took {statistics.median(waits):.1f} s at the median, and at most {max(waits):.1f} s"
    checks.expect(max(waits) < QUICK_SECONDS, text)
    low, high = (
        statistics.mean(result.kind == "refused" for result in results if result.tenant == name)
        for name in ("low", "high")
    )
    checks.expect(high <= low / 2, f"{low:.0%} of the low priority were refused, and {high:.0%} of the high")
    checks.expect(
        sidecar.metric("extproc_shed_requests_total") == kinds["refused"], "the metric has each refusal"
    )
    larger = sidecar.metric("extproc_larger_chunk_streams_total")
    before_refusals = takewhile(lambda result: result.kind != "refused", results)
    early = sum(result.has_larger_chunks for result in before_refusals)
    checks.expect(early > 0, f"{larger:.0f} streams came in larger chunks, {early} before the first refusal")
