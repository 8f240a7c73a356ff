"""`up`, with simulated model servers and sample traffic."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from extproc.config import LiveConfig, load_config
from extproc.local.simulated import SimulatedServer
from extproc.local.up import up
from extproc.telemetry import LogWriter

LARGE, SMALL, ALIAS = "simulated-large", "simulated-small", "chat"
FIRST_REQUESTS = 40

_SYSTEM_PROMPTS = [f"You are a patient {role}. " * 40 for role in ("tutor", "editor", "travel agent")]
_QUESTIONS = (
    "What is a prefix cache?",
    "Plan a day in Lisbon.",
    "Shorten this sentence.",
    "Why is the sky blue?",
)


async def demo(overrides: dict[str, Any], logs: LogWriter, once: bool) -> None:
    large = [SimulatedServer([LARGE], 0.08, 0.012) for _ in range(3)]
    small = [SimulatedServer([SMALL], 0.03, 0.005)]
    async with AsyncExitStack() as stack:
        for server in large + small:
            await server.start()
            stack.push_async_callback(server.stop)
        settings = {
            "pools": [
                {"name": LARGE, "endpoints": [server.address for server in large]},
                {"name": SMALL, "endpoints": [server.address for server in small]},
            ],
            "models": [{"name": ALIAS, "targets": [{"model": LARGE, "weight": 3}, {"model": SMALL}]}],
            "recordBodies": True,
        }
        http = await stack.enter_async_context(aiohttp.ClientSession())

        async def show(gateway: str, admin: str) -> bool:
            await asyncio.gather(*(_send_sample(http, gateway) for _ in range(FIRST_REQUESTS)))
            async with http.get(f"http://{admin}/metrics") as reply:
                _print_welcome(await reply.text(), gateway, admin)
            while not once:
                with suppress(aiohttp.ClientError):
                    await asyncio.gather(*(_send_sample(http, gateway) for _ in range(random.randint(1, 6))))
                await asyncio.sleep(random.uniform(0.1, 1))
            return True

        await up(LiveConfig(load_config(None, settings | overrides)), logs, show)


async def _send_sample(http: aiohttp.ClientSession, gateway: str) -> None:
    system, question = random.choice(_SYSTEM_PROMPTS), random.choice(_QUESTIONS)
    user, length = {"role": "user", "content": question}, random.randint(8, 80)
    common = {"model": random.choice((ALIAS, LARGE, SMALL)), "stream": random.random() < 0.7}
    samples: dict[str, dict[str, Any]] = {
        "chat/completions": {
            **common,
            "messages": [{"role": "system", "content": system}, user],
            "max_tokens": length,
        },
        "messages": {**common, "system": system, "messages": [user], "max_tokens": length},
        "responses": {**common, "instructions": system, "input": question, "max_output_tokens": length},
        "embeddings": {"model": SMALL, "input": question},
    }
    path = random.choices(list(samples), (6, 2, 2, 1))[0]
    async with http.post(f"http://{gateway}/v1/{path}", json=samples[path]) as reply:
        await reply.read()


def _print_welcome(metrics: str, gateway: str, admin: str) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for family in text_string_to_metric_families(metrics):
        if family.name in ("extproc_requests", "extproc_tokens"):
            for sample in family.samples:
                counts[sample.labels["model"]][sample.labels.get("type", "requests")] += int(sample.value)
    columns = ("requests", "input", "cached_input", "output")
    table = Table("model", *columns, title="Requests and tokens (simulated servers, real Envoy)")
    for model, row in sorted(counts.items()):
        table.add_row(model, *(f"{row[column]:,}" for column in columns))
    Console().print(table)
    body = json.dumps({"model": ALIAS, "stream": True, "messages": [{"role": "user", "content": "Hello"}]})
    print(
        f"\nTry it:\n  curl -N http://{gateway}/v1/chat/completions -d '{body}'\n\n"
        f"Console: http://{admin}/\nMetrics: http://{admin}/metrics\nCtrl-C stops the demo.",
        flush=True,
    )
