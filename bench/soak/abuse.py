"""Hostile input under a memory cap, while one honest stream shows whether others are made to wait."""

import asyncio
import gzip
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing

import aiohttp
import psutil
from aiohttp import web

from bench.soak.checks import Checks
from extproc.config.tuning import MIB
from extproc.local.simulated import SimulatedServer
from testkit.product import Up, chat, pool

MEMORY_CAP = 1024 * MIB  # the chart's limit
LONGEST_STALL_SECONDS = 1
LARGEST = 32 * MIB - 200
RESET = 0  # in place of a status: Envoy closes after a refusal, which a client that is still sending may miss


class HostilePod(SimulatedServer):
    def __init__(self) -> None:
        super().__init__([], token_seconds=0.01)
        self._bomb = gzip.compress(b'{"a":"' + b"0" * 1024 * MIB, 1)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        reply = request.headers.get("x-reply")
        if reply == "bomb":
            return web.Response(body=self._bomb, headers={"content-encoding": "gzip"})
        if reply == "short":
            while await request.content.readany():
                pass
            return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 1}})
        if reply is None:
            return await super().handle(request)
        start, piece, times = {
            "endless event": (b"data: ", b"x" * MIB, 1100),
            "endless JSON": (b'{"a":"', b"x" * MIB, 1100),
            "endless events": (b"", b'data: {"usage":{"prompt_tokens":1},"model":"m"}\n\n' * 1000, 200),
            "blank lines": (b":", b"\n" * (MIB - 1) + b":", 20),
            "deep": (b"data: ", b'{"usage":' + b"[" * MIB + b"\n\ndata: ", 20),
        }[reply]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for data in (start, *[piece] * times):
            await response.write(data)
        return response


class Attacks:
    """Each gives the statuses that it met."""

    def __init__(self, gateway: Up, http: aiohttp.ClientSession) -> None:
        self._url, self._http = f"{gateway.url}/v1/chat/completions", http

    async def send(self, body: bytes, reply: str = "short", tenant: str = "t") -> int:
        async with self._http.post(
            self._url, data=_pieces(body), headers={"x-team": tenant, "x-reply": reply}
        ) as response:
            while await response.content.readany():
                pass
            return response.status

    async def bodies(self, *bodies: bytes) -> list[int]:
        return await asyncio.gather(*map(self.send, bodies))

    async def flood(self, body: bytes, at_once: int) -> list[int]:
        """The bodies declare no length, so Envoy holds them and ends those that its heap has no room for."""

        async def send_or_be_cut_off() -> int:
            try:
                return await self.send(body)
            except aiohttp.ClientOSError:
                return RESET

        return await asyncio.gather(*(send_or_be_cut_off() for _ in range(at_once)))

    async def replies(self, kind: str, at_once: int = 1) -> list[int]:
        body = json.dumps(chat(model="alias", stream=True)).encode()
        return await asyncio.gather(*(self.send(body, kind) for _ in range(at_once)))

    async def many_names(self) -> list[int]:
        numbers = iter(range(10_000))

        async def client() -> list[int]:
            return [
                await self.send(json.dumps(chat(model=f"m{each}")).encode(), tenant=f"t{each}")
                for each in numbers
            ]

        return [
            status for statuses in await asyncio.gather(*(client() for _ in range(8))) for status in statuses
        ]

    async def honest_stream(self, gaps: list[float]) -> None:
        body = chat(stream=True, max_tokens=100_000)
        async with self._http.post(self._url, json=body, headers={"x-team": "honest"}) as response:
            while True:
                before = time.monotonic()
                assert await response.content.readany(), "the honest stream was cut"
                gaps.append(time.monotonic() - before)


async def _pieces(body: bytes) -> AsyncIterator[memoryview]:
    for start in range(0, len(body), MIB):
        yield memoryview(body)[start : start + MIB]


def _filled(start: bytes, piece: bytes, end: bytes) -> bytes:
    return start + piece * (LARGEST // len(piece)) + end


async def run(checks: Checks) -> None:
    pod = HostilePod()
    await pod.start()
    config = {
        "pools": [pool(pod)],
        "models": [{"name": "alias", "targets": [{"model": "m"}]}],
        "tenantHeader": "x-team",
        "tenantDefaults": {"limits": [{"requests": 10**6, "per": "day"}]},
        "recordBodies": True,
        "dataDir": "data",
    }
    largest = _filled(b'{"model":"alias","stream":true,"messages":"', b"some words ", b'"}')
    many_keys = b"{%s}" % b",".join(b'"%x":0' % number for number in range(LARGEST // 12))
    with closing(await asyncio.to_thread(Up, config)) as gateway:
        process = psutil.Process(gateway.process.pid)
        process.rlimit(
            psutil.RLIMIT_DATA, (MEMORY_CAP + process.memory_info().data - process.memory_info().rss,) * 2
        )
        timeout = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(timeout=timeout, auto_decompress=False) as http:
            attack = Attacks(gateway, http)
            attacks: dict[str, tuple[Callable[[], Awaitable[list[int]]], set[int]]] = {
                "a request nested 30 million deep": (
                    lambda: attack.bodies(_filled(b'{"a":', b"[", b"")),
                    {400},
                ),
                "a request of 3 million keys": (lambda: attack.bodies(many_keys), {400}),
                "a malformed request of 10 million values": (
                    lambda: attack.bodies(_filled(b'{"a":[', b"[],", b"NaN")),
                    {400},
                ),
                "a request of 10 million prompts": (
                    lambda: attack.bodies(_filled(b'{"prompt":[', b'"",', b'""]}')),
                    {200},
                ),
                "40 largest-size requests at once": (lambda: attack.flood(largest, 40), {200, 503, RESET}),
                "a gzip bomb": (lambda: attack.replies("bomb", 4), {200}),
                "an event of 1.1 GB": (lambda: attack.replies("endless event"), {200}),
                "a JSON reply of 1.1 GB": (lambda: attack.replies("endless JSON"), {200}),
                "four bursts of 200,000 events that all need decoding": (
                    lambda: attack.replies("endless events", 4),
                    {200},
                ),
                "20 million blank lines": (lambda: attack.replies("blank lines"), {200}),
                "events nested a million deep": (lambda: attack.replies("deep"), {200}),
                "10,000 model names and tenants": (attack.many_names, {200}),
            }
            for title, (launch, allowed) in attacks.items():
                gaps, peak, started = [0.0], 0, time.monotonic()
                honest = asyncio.create_task(attack.honest_stream(gaps))
                await asyncio.sleep(0.2)
                attacking = asyncio.ensure_future(launch())
                while not attacking.done():
                    peak = max(peak, process.memory_info().rss)
                    await asyncio.sleep(0.02)
                seconds, statuses = time.monotonic() - started, Counter(attacking.result())
                await asyncio.sleep(0.2)
                held = not honest.done() and statuses.keys() <= allowed and max(gaps) < LONGEST_STALL_SECONDS
                honest.cancel()
                figures = (
                    f"{seconds:.1f} s, peak {peak / 1e6:.0f} MB, longest stall {max(gaps) * 1000:.0f} ms"
                )
                checks.expect(held, f"{title}: {dict(statuses)}, {figures}")
        await asyncio.to_thread(gateway.wait_until_idle)
        series = gateway.admin.get("/metrics").text.count("\n")
        checks.expect(series < 15_000, f"/metrics has {series:,} lines")
        checks.expect(gateway.metric("extproc_internal_faults_total") == 0, "no internal fault")
    await pod.stop()
