"""Mixed traffic through a real Envoy while clients, simulated pods and the config misbehave."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import count
from typing import Any

import aiohttp
import psutil
from aiohttp import web

from bench.soak.checks import Checks
from extproc.domain.address import split_address
from extproc.formats.request import read_request
from extproc.local.simulated import SimulatedServer, prompt_tokens
from testkit.product import Up, pool

CLIENTS = 48
PATHS = {"chat/completions": 5, "completions": 1, "responses": 1, "messages": 2, "embeddings": 1}
POD_FAULTS = {"": 94, "500": 1, "reset": 1, "stall": 1, "garbage": 1, "cut": 2}
CLIENT_FAULTS = {
    "": 88,
    "hang up early": 4,
    "hang up": 4,
    "stop reading": 2,
    "bad JSON": 1,
    "no such model": 1,
}
MOST_REFUSED = 0.05  # two in a hundred ask for it

_EVENT = b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n'

# The input and output tokens that a pod worked out for each request number.
Truth = dict[int, tuple[int, int]]


class FaultyPod(SimulatedServer):
    def __init__(self, truth: Truth) -> None:
        super().__init__(["m"], token_seconds=0.002)
        self._truth = truth

    async def handle(self, request: web.Request) -> web.StreamResponse:
        fault = request.headers.get("x-fault")
        if fault == "500":
            return web.Response(status=500)
        if not fault:
            ask = read_request(await request.read() or b"{}")
            if "seed" in ask.parameters:  # the sidecar's own probes and canaries have none
                self._truth[ask.parameters["seed"]] = (prompt_tokens(ask), ask.max_tokens or 0)
            return await super().handle(request)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(random.randbytes(2000) if fault == "garbage" else _EVENT)
        await asyncio.sleep(60 if fault == "stall" else 0.005)
        if fault == "reset" and request.transport:
            request.transport.abort()
        return response


class Traffic:
    def __init__(self, gateway: Up, http: aiohttp.ClientSession) -> None:
        self.sent = 0
        self.completed: set[int] = set()  # read to the end by the client, from a pod with no fault
        self._gateway, self._http = gateway, http
        self._draw = random.Random(1)

    async def send_one(self) -> None:
        number, draw = self.sent, self._draw
        self.sent += 1
        path, pod_fault, fault = (
            draw.choices(list(each), list(each.values()))[0] for each in (PATHS, POD_FAULTS, CLIENT_FAULTS)
        )
        prompt = f"system prompt {draw.randrange(20)} " * 40 + f"question {number} " * draw.randrange(1, 200)
        body: dict[str, Any] = {"model": draw.choice(("m", "alias")), "seed": number, "input": prompt}
        if path != "embeddings":
            body |= {"max_tokens": draw.randrange(1, 6), "stream": draw.random() < 0.6}
        if fault == "no such model":
            body["model"] = f"absent-{number}"
        data = json.dumps(body)[: -1 if fault == "bad JSON" else None]
        headers = {"x-team": f"team-{number % 7}", "x-fault": pod_fault}
        patience = draw.uniform(0, 0.05) if fault == "hang up early" else 1 if pod_fault == "stall" else 60
        with suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(patience),
                self._http.post(f"{self._gateway.url}/v1/{path}", data=data, headers=headers) as reply,
            ):
                if fault in ("hang up", "stop reading"):
                    if fault == "stop reading" and reply.connection and reply.connection.transport:
                        reply.connection.transport.pause_reading()
                        await asyncio.sleep(0.5)
                    reply.close()
                elif await reply.read() and reply.status == 200 and not pod_fault:
                    self.completed.add(number)


async def run(checks: Checks, requests: int, seconds: float) -> None:
    truth: Truth = {}
    pods = [FaultyPod(truth) for _ in range(4)]
    for pod in pods:
        await pod.start()
    config = {
        "pools": [pool(*pods)],
        "models": [{"name": "alias", "targets": [{"model": "m"}]}],
        "tenantHeader": "x-team",
        "tenants": [
            {"name": "team-0", "limits": [{"tokens": 10**12, "per": "day"}, {"concurrent": CLIENTS * 4}]}
        ],
        "recordBodies": True,
        "dataDir": "data",
    }
    with closing(await asyncio.to_thread(Up, config)) as gateway:
        process, memory = psutil.Process(gateway.process.pid), []
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            traffic, stop_at = Traffic(gateway, http), time.monotonic() + seconds

            async def client() -> None:
                while traffic.sent < requests and time.monotonic() < stop_at:
                    await traffic.send_one()

            async def disturb() -> None:
                for turn in count():
                    await asyncio.sleep(2)
                    memory.append(process.memory_info().rss / 1e6)
                    gateway.write_config(config | {"prices": [{"model": "m", "input": turn}]})
                    if turn % 4 == 3:  # a pod dies, and comes back at the same address
                        dying = pods.pop(0)
                        await dying.stop()
                        await asyncio.sleep(1)
                        pods.append(FaultyPod(truth))
                        await pods[-1].start(*split_address(dying.address))

            disturbing = asyncio.create_task(disturb())
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
            disturbing.cancel()
        await asyncio.sleep(2)
        await asyncio.to_thread(_check, checks, gateway, traffic, truth, memory)
    for pod in pods:
        await pod.stop()


def _check(checks: Checks, gateway: Up, traffic: Traffic, truth: Truth, memory: list[float]) -> None:
    lines = gateway.logs("request")
    outcomes = dict(Counter(line["outcome"] for line in lines))
    print(f"{traffic.sent:,} requests and {len(gateway.logs('config reloaded'))} reloads: {outcomes}")
    refusals = Counter(line["error_code"] for line in lines if line["outcome"] == "rejected")
    checks.expect(refusals.total() < traffic.sent * MOST_REFUSED, f"few were refused: {dict(refusals)}")
    halfway, end = memory[len(memory) // 2], memory[-1]
    checks.expect(end < halfway * 1.05, f"memory is flat: {halfway:.0f} MB halfway, {end:.0f} MB at the end")
    for name in (
        "inflight_requests",
        "endpoint_requests",
        "open_requests",
        "buffered_request_bytes",
        "internal_faults_total",
    ):
        samples = gateway.metric(f"extproc_{name}")
        checks.expect(samples == 0, f"extproc_{name} is {samples:.0f}")

    numbered = [(line["parameters"]["seed"], line) for line in lines if line["parameters"]]
    times = Counter(number for number, _ in numbered)
    checks.expect(set(times.values()) == {1} and truth.keys() <= times.keys(), "each request settled once")
    reported = {
        number: (line["usage"]["input"], line["usage"]["output"])
        for number, line in numbered
        if line["usage"] and line["usage"]["source"] == "reported"
    }
    # A stream that its dying pod ended cleanly reaches the client whole, with our error event.
    finished = traffic.completed - {
        number for number, line in numbered if line["error_code"] == "stream_truncated"
    }
    checks.expect(finished <= reported.keys(), f"all {len(finished):,} finished requests have reported usage")
    # With running usage, a stream that its client left has the pod's count up to that moment.
    left = {number for number, line in numbered if line["outcome"] == "aborted"} & reported.keys()
    whole = {number: counts for number, counts in reported.items() if number not in left}
    checks.expect(whole.items() <= truth.items(), f"all {len(whole):,} reported counts equal the pods'")
    are_within = all(reported[at][0] == truth[at][0] and reported[at][1] <= truth[at][1] for at in left)
    checks.expect(are_within, f"{len(left):,} abandoned streams have the pod's input, and no more output")

    start = int(lines[0]["time"]) - 3600
    ledger = [
        result
        for api in ("completions", "embeddings")
        for bucket in gateway.admin.get(f"/v1/organization/usage/{api}?start_time={start}").json()["data"]
        for result in bucket["results"]
    ]
    for kind in ("input", "output"):
        logged = sum(line["usage"][kind] for line in lines if line["usage"])
        totals = {
            logged,
            gateway.metric("extproc_tokens_total", type=kind),
            sum(row.get(f"{kind}_tokens", 0) for row in ledger),
        }
        checks.expect(
            len(totals) == 1, f"the log, the metrics and the ledger agree on {kind} tokens: {totals}"
        )
    checks.expect("Traceback" not in gateway.output(), "no traceback was logged")
