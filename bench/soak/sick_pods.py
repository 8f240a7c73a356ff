"""Simulated pods that refuse, sleep, hang or reset, behind a real Envoy. It also runs alone, with -m."""

import asyncio
import json
import random
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass

import aiohttp
import uvloop
from aiohttp import web

from bench.soak.checks import Checks
from extproc.fleet import canary
from extproc.local.simulated import SimulatedServer
from testkit.product import Up, chat, pool

REQUESTS_PER_SECOND = 20
CLIENT_PATIENCE_SECONDS = 3
GRACE_SECONDS = 15
PREFILL_TOKENS_PER_SECOND = 30_000


class SickPod(SimulatedServer):
    """Has one fault at a time. It reads prompts in turn, and reads on when their clients leave."""

    def __init__(self) -> None:
        super().__init__(["m"], token_seconds=0.01)
        self.fault = ""
        self.requests = 0
        self.canaries = 0
        self._free_at = 0.0

    def metrics_page(self) -> str:
        awake = int(self.fault != "sleeps")
        return super().metrics_page() + f'vllm:engine_sleep_state{{sleep_state="awake"}} {awake}\n'

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.method != "POST":
            return await super().handle(request)
        is_canary = request.headers.get("user-agent") == canary.USER_AGENT
        self.canaries += is_canary
        self.requests += not is_canary
        tokens = len(await request.read()) / 4
        if self.fault == "answers 429":
            return web.json_response({"error": {"message": "Too many requests."}}, status=429)
        if self.fault in ("hangs", "sleeps"):
            await asyncio.Event().wait()
        if self.fault.startswith("resets"):
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            if self.fault == "resets its streams":
                await response.prepare(request)
                await response.write(b'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n')
                await asyncio.sleep(0.05)
            request.transport.abort()
            return response
        self._free_at = max(self._free_at, time.monotonic()) + tokens / PREFILL_TOKENS_PER_SECOND
        await asyncio.sleep(self._free_at - time.monotonic())
        return await super().handle(request)


@dataclass
class Scene:
    """A gateway with two pods, of which the first is the one to fall sick."""

    gateway: Up
    pods: list[SickPod]
    http: aiohttp.ClientSession

    async def ask(self, body: dict, patience: float = CLIENT_PATIENCE_SECONDS) -> bool:
        """Says whether a whole reply came in time."""
        with suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(patience),
                self.http.post(f"{self.gateway.url}/v1/chat/completions", json=body) as reply,
            ):
                text = await reply.read()
                return reply.status == 200 and (b"[DONE]" in text or "choices" in json.loads(text))
        return False

    async def steady_traffic(self, seconds: float) -> list[float]:
        """Short requests, half of them streamed. Gives the second at which each failed one was sent."""
        asked = {}
        began = time.monotonic()
        for number in range(round(seconds * REQUESTS_PER_SECOND)):
            await asyncio.sleep(began + number / REQUESTS_PER_SECOND - time.monotonic())
            body = chat(f"question {number}", stream=number % 2 == 0)
            asked[time.monotonic() - began] = asyncio.create_task(self.ask(body))
        return [sent_at for sent_at, task in asked.items() if not await task]

    async def metric(self, name: str, **labels: str) -> float:
        return await asyncio.to_thread(self.gateway.metric, name, **labels)

    async def shows(self, problem: str) -> bool:
        """Whether the metrics and the console give this as the first pod's problem."""
        address = self.pods[0].address
        fleet = (await asyncio.to_thread(self.gateway.admin.get, "/console/fleet")).json()
        shown = {each["address"]: each["problem"] for each in fleet["endpoints"]}[address]
        exported = await self.metric("extproc_endpoint_problem", endpoint=address, reason=problem)
        return shown == problem and exported == 1

    async def expect_return(self, checks: Checks) -> None:
        """Mends the first pod, and sends traffic until it gets some."""
        sick = self.pods[0]
        sick.fault = ""
        before = sick.totals["requests"]
        began = time.monotonic()
        failed = []
        while sick.totals["requests"] < before + 5 and time.monotonic() - began < 60:
            failed += await self.steady_traffic(1)
        seconds = time.monotonic() - began
        checks.expect(seconds < 60 and not failed, f"once mended it served again within {seconds:.0f} s")


@asynccontextmanager
async def scene(title: str) -> AsyncIterator[Scene]:
    print(f" {title}", flush=True)
    pods = [SickPod(), SickPod()]
    for pod in pods:
        await pod.start()
    try:
        with closing(await asyncio.to_thread(Up, {"pools": [pool(*pods)]})) as gateway:
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                yield Scene(gateway, pods, http)
    finally:
        for pod in pods:
            await pod.stop()


async def turns_away(checks: Checks) -> None:
    async with scene("One of two pods answers 429") as now:
        sick = now.pods[0]
        sick.fault = "answers 429"
        failed = await now.steady_traffic(15)
        checks.expect(not failed, f"{len(failed)} of {15 * REQUESTS_PER_SECOND} requests failed")
        checks.expect(sick.requests < 40, f"it was tried {sick.requests} times")
        checks.expect(await now.shows("turning_away"), "it shows as turning requests away")
        await now.expect_return(checks)


async def sleeps(checks: Checks) -> None:
    async with scene("One of two pods sleeps, from one idle probe before the traffic") as now:
        sick = now.pods[0]
        sick.fault = "sleeps"
        await asyncio.sleep(2.5)
        failed = await now.steady_traffic(10)
        checks.expect(not failed, f"{len(failed)} of {10 * REQUESTS_PER_SECOND} requests failed")
        checks.expect(sick.requests + sick.canaries == 0, f"it got {sick.requests + sick.canaries} requests")
        checks.expect(await now.shows("asleep"), "it shows as asleep")
        await now.expect_return(checks)


def breaks(fault: str, problem: str) -> Callable:
    async def scenario(checks: Checks) -> None:
        async with scene(f"One of two pods {fault}") as now:
            await now.steady_traffic(2)
            now.pods[0].fault = fault
            failed = await now.steady_traffic(40)
            last = max(failed, default=0)
            what = f"{len(failed)} of {40 * REQUESTS_PER_SECOND} failed, the last sent {last:.1f} s in"
            checks.expect(0 < last < GRACE_SECONDS, what)
            ejected = await now.metric("extproc_endpoint_ejected", endpoint=now.pods[0].address)
            checks.expect(ejected == 1 and await now.shows(problem), f"it is ejected, as {problem}")
            await now.expect_return(checks)

    return scenario


async def long_prompts(checks: Checks) -> None:
    async with scene("Healthy pods, 100,000-token prompts, and a third of the clients hang up") as now:
        draw = random.Random(1)
        results: dict[bool, list[bool]] = {True: [], False: []}  # by whether the client is patient
        stop_at = time.monotonic() + 60

        async def client(size: int) -> None:
            while time.monotonic() < stop_at:
                is_patient = draw.random() > 1 / 3
                body = chat(draw.randbytes(size // 2).hex(), stream=draw.random() < 0.7, max_tokens=200)
                results[is_patient].append(await now.ask(body, 120 if is_patient else draw.uniform(0.2, 2)))

        await asyncio.gather(*map(client, [400_000] * 4 + [200] * 4))
        patient = results[True]
        checks.expect(all(patient), f"{sum(patient)} of {len(patient)} patient clients were served")
        ejections = await now.metric("extproc_endpoint_ejections_total")
        canaries = sum(pod.canaries for pod in now.pods)
        hang_ups = results[False].count(False)
        checks.expect(
            ejections == 0, f"{ejections:.0f} ejections, after {hang_ups} hang-ups and {canaries} canaries"
        )


SCENARIOS = (
    turns_away,
    sleeps,
    breaks("hangs", "silent"),
    breaks("resets its streams", "resetting"),
    breaks("resets before answering", "resetting"),
    long_prompts,
)


async def run(checks: Checks) -> None:
    for scenario in SCENARIOS:
        await scenario(checks)


if __name__ == "__main__":
    results = Checks()
    uvloop.run(run(results))
    sys.exit(f"{results.failed} checks failed" if results.failed else 0)
