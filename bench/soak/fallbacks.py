"""Pools that fail whole or stand at zero, with simulated pods behind a real Envoy."""

import asyncio
import time
from contextlib import closing

import aiohttp

from bench.soak.checks import Checks
from testkit.pods import Pod, json_reply
from testkit.product import Up, chat, pool

REQUESTS_PER_SECOND = 40


async def ask(http: aiohttp.ClientSession, gateway: Up, model: str, number: int) -> str:
    """The model that served it, or an empty string if it failed."""
    body = chat(f"question {number}", model, stream=number % 2 == 0, max_tokens=8)
    async with http.post(f"{gateway.url}/v1/chat/completions", json=body) as reply:
        await reply.read()
        return reply.headers["x-extproc-model"] if reply.status == 200 else ""


async def steady_traffic(http: aiohttp.ClientSession, gateway: Up, model: str, requests: int) -> list[str]:
    asked = []
    for number in range(requests):
        asked.append(asyncio.create_task(ask(http, gateway, model, number)))
        await asyncio.sleep(1 / REQUESTS_PER_SECOND)
    return await asyncio.gather(*asked)


async def all_pods_fail(checks: Checks, http: aiohttp.ClientSession) -> None:
    print(" All of an alias's pods fail, with a fallback", flush=True)
    with closing(Pod(["main"])) as one, closing(Pod(["main"])) as two, closing(Pod(["spare"])) as spare:
        alias = {"name": "chat", "targets": [{"model": "main"}], "fallbacks": [{"model": "spare"}]}
        config = {"pools": [pool(one, two), pool(spare, name="spare")], "models": [alias]}
        with closing(await asyncio.to_thread(Up, config)) as gateway:
            healthy = await steady_traffic(http, gateway, "chat", 40)
            checks.expect(set(healthy) == {"main"}, "while its pods were healthy, none fell back")
            one.script = two.script = json_reply({"error": {"message": "The engine is dead."}}, 503)
            failed = (await steady_traffic(http, gateway, "chat", 1000)).count("")
            checks.expect(failed < 20, f"{failed} of 1,000 requests failed")

            one.script = two.script = None
            mended_at = time.monotonic()
            served = []
            while set(served) != {"main"} and time.monotonic() - mended_at < 60:
                served = await steady_traffic(http, gateway, "chat", REQUESTS_PER_SECOND)
            seconds = time.monotonic() - mended_at
            checks.expect(set(served) == {"main"}, f"all traffic was back {seconds:.0f} s after they mended")


async def pool_wakes(checks: Checks, http: aiohttp.ClientSession) -> None:
    print(" A pool at zero gets a pod within the wait", flush=True)
    waking = {"models": ["m"], "wake": {"maxWaitSeconds": 120}}
    with (
        closing(Pod(token_seconds=0.1)) as pod,
        closing(await asyncio.to_thread(Up, {"pools": [pool(**waking)]})) as gateway,
    ):
        traffic = asyncio.create_task(steady_traffic(http, gateway, "m", 400))
        await asyncio.sleep(5)
        demand = await asyncio.to_thread(gateway.metric, "extproc_pool_demand", pool="default")
        checks.expect(demand > 0 and not pod.received, f"{demand:.0f} requests showed as its demand")
        await asyncio.to_thread(gateway.reload, {"pools": [pool(pod, **waking)]})
        while not pod.received and not traffic.done():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        checks.expect(
            len(pod.received) < demand / 2, f"{len(pod.received)} reached the pod in its first 0.2 s"
        )
        failed = (await traffic).count("")
        checks.expect(not failed, f"{failed} of 400 requests failed")


async def run(checks: Checks) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await all_pods_fail(checks, http)
        await pool_wakes(checks, http)
