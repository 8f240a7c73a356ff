"""`up`, with simulated model servers and sample traffic."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from itertools import chain
from typing import Any

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from extproc.config import LiveConfig, load_config
from extproc.local.demo_traffic import ALIAS, BROKEN, LARGE, PREVIEW, SMALL, TENANTS, Traffic, key_of
from extproc.local.simulated import SimulatedServer
from extproc.local.up import up
from extproc.telemetry import LogWriter
from extproc.tenants.records import key_digest

FIRST_REQUESTS = 40
SENDERS = 3

_LIMITS = {
    "support": [{"spend": 500, "per": "day"}],
    "search": [{"tokens": 30_000, "per": "minute"}],
    "trial": [{"spend": 0.05, "per": "hour"}],  # it fills in a few minutes
}
_SETTINGS = {
    "models": [
        {"name": ALIAS, "targets": [{"model": LARGE, "weight": 3}, {"model": SMALL}]},
        {"name": PREVIEW, "targets": [{"model": BROKEN}], "fallbacks": [{"model": LARGE}]},
    ],
    "tenants": [
        {"name": name, "keys": [f"sha256:{key_digest(key_of(name))}"], "limits": _LIMITS.get(name, [])}
        for name in TENANTS
    ],
    "prices": [
        {"model": LARGE, "input": 5, "cachedInput": 1, "output": 20},
        {"model": "*", "input": 1, "output": 4},
    ],
    "batches": {"maxConcurrentLines": 2},  # slow enough to watch
    "recorder": {"perModel": 200},  # time to open one before it goes
    "recordBodies": True,
}


class _BrokenServer(SimulatedServer):
    """A simulated server that answers its probes and fails its requests, so that there is a sick pod."""

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.method == "POST":
            error = {"message": "A simulated failure.", "type": "server_error", "code": "simulated_failure"}
            return web.json_response({"error": error}, status=500)
        return await super().handle(request)


async def demo(overrides: dict[str, Any], logs: LogWriter, once: bool) -> None:
    """Sends a first round of samples, prints their counts, and unless `once` goes on sending."""
    servers: dict[str, list[SimulatedServer]] = {
        LARGE: [SimulatedServer([LARGE], first_token, 0.012) for first_token in (0.07, 0.09, 0.12)],
        SMALL: [SimulatedServer([SMALL], 0.03, 0.005)],
        BROKEN: [_BrokenServer([BROKEN])],
    }
    async with AsyncExitStack() as stack:
        for server in chain(*servers.values()):
            await server.start()
            stack.push_async_callback(server.stop)
        pools = [{"name": name, "endpoints": [each.address for each in servers[name]]} for name in servers]
        http = await stack.enter_async_context(aiohttp.ClientSession())

        async def show(gateway: str, admin: str) -> bool:
            traffic = Traffic(http, gateway)
            await traffic.send_samples(FIRST_REQUESTS)
            async with http.get(f"http://{admin}/metrics") as reply:
                _print_welcome(await reply.text(), gateway, admin)
            if not once:
                await asyncio.gather(
                    traffic.keep_a_batch_running(), *(traffic.keep_sending() for _ in range(SENDERS))
                )
            return True

        await up(LiveConfig(load_config(None, {"pools": pools, **_SETTINGS, **overrides})), logs, show)


def _print_welcome(metrics: str, gateway: str, admin: str) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name in ("extproc_requests_total", "extproc_tokens_total"):
                counts[sample.labels["model"]][sample.labels.get("type", "requests")] += int(sample.value)
    columns = ("requests", "input", "cached_input", "output")
    table = Table("model", *columns, title="Requests and tokens (simulated servers, real Envoy)")
    for model, row in sorted(counts.items()):
        table.add_row(model, *(f"{row[column]:,}" for column in columns))
    Console().print(table)
    body = json.dumps({"model": ALIAS, "stream": True, "messages": [{"role": "user", "content": "Hello"}]})
    headers = f"-H 'Authorization: Bearer {key_of('you')}' -H 'Content-Type: application/json'"
    print(
        f"\nTry it:\n  curl -N http://{gateway}/v1/chat/completions {headers} -d '{body}'\n\n"
        f"The tenant `trial` will use up its budget, {BROKEN} has a sick pod, and `{PREVIEW}` falls back.\n\n"
        f"Console: http://{admin}/\nMetrics: http://{admin}/metrics\nCtrl-C stops the demo.",
        flush=True,
    )
