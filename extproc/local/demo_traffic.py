"""The demo's made-up tenants, and what they send."""

import asyncio
import json
import random
from contextlib import suppress
from typing import Any

import aiohttp

LARGE = "simulated-large"
SMALL = "simulated-small"
BROKEN = "simulated-broken"
ALIAS = "chat"
PREVIEW = "preview"  # an alias of the broken model, with a fallback
# Each tenant's share of the traffic. The curl line has a tenant of its own, which no limit can stop.
TENANTS = {"support": 6, "search": 3, "trial": 1, "analytics": 0, "you": 0}
BATCH_LINES = 120

_ROLES = ("tutor", "editor", "travel agent", "librarian")
# Long enough for the servers' prefix caches to matter.
_HOUSE_RULES = (
    "Answer in the language of the question, in short sentences and without jargon. Give the answer first "
    "and the reasons after it. If a question is unclear, say what you assumed. If you do not know, say so "
    "and suggest where to look. Never make up a price, a date or an address. Given several questions, "
    "take them in order and number your answers. End by asking whether anything is still unclear."
)
_QUESTIONS = (
    "What is a prefix cache?",
    "Plan a day in Lisbon.",
    "Shorten this sentence.",
    "Why is the sky blue?",
)


def key_of(tenant: str) -> str:
    return f"demo-{tenant}"


class Traffic:
    def __init__(self, http: aiohttp.ClientSession, gateway: str) -> None:
        self._http, self._url = http, f"http://{gateway}/v1"

    async def send_samples(self, count: int) -> None:
        await asyncio.gather(*(self._send_sample() for _ in range(count)))

    async def keep_sending(self) -> None:
        while True:
            with suppress(aiohttp.ClientError):
                await self.send_samples(random.randint(1, 4))
            await asyncio.sleep(random.uniform(0, 0.6))

    async def keep_a_batch_running(self) -> None:
        while True:
            with suppress(aiohttp.ClientError):
                await self._run_batch()
            await asyncio.sleep(1)

    async def _send_sample(self) -> None:
        path = random.choices(("chat/completions", "messages", "responses", "embeddings"), (6, 2, 2, 1))[0]
        model = random.choice((ALIAS, LARGE, SMALL, PREVIEW))
        body = _sample(path, model, stream=random.random() < 0.7)
        tenant = random.choices(list(TENANTS), list(TENANTS.values()))[0]
        async with self._http.post(f"{self._url}/{path}", json=body, headers=_signed(tenant)) as reply:
            await reply.read()

    async def _run_batch(self) -> None:
        line = {"method": "POST", "url": "/v1/chat/completions"}
        lines = (
            json.dumps(
                line
                | {"custom_id": f"line-{number}", "body": _sample("chat/completions", ALIAS, stream=False)}
            )
            for number in range(BATCH_LINES)
        )
        upload = aiohttp.FormData({"purpose": "batch"})
        upload.add_field("file", "\n".join(lines).encode(), filename="simulated.jsonl")
        file = await self._call("POST", "files", data=upload)
        order = {"input_file_id": file["id"], "endpoint": line["url"], "completion_window": "24h"}
        batch = await self._call("POST", "batches", json=order)
        while batch["status"] in ("validating", "in_progress", "finalizing"):
            await asyncio.sleep(1)
            batch = await self._call("GET", f"batches/{batch['id']}")

    async def _call(self, method: str, path: str, **options: Any) -> Any:
        url, headers = f"{self._url}/{path}", _signed("analytics")
        async with self._http.request(
            method, url, headers=headers, raise_for_status=True, **options
        ) as reply:
            return await reply.json()


def _signed(tenant: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key_of(tenant)}"}


def _sample(path: str, model: str, stream: bool) -> dict[str, Any]:
    system = f"You are a patient {random.choice(_ROLES)}. {_HOUSE_RULES}"
    question = f"Ticket {random.randrange(10_000)}. " + " ".join(
        random.sample(_QUESTIONS, random.randint(1, 4))
    )
    user, length = {"role": "user", "content": question}, random.randint(8, 120)
    common = {"model": model, "stream": stream}
    bodies: dict[str, dict[str, Any]] = {
        "chat/completions": {"messages": [{"role": "system", "content": system}, user], "max_tokens": length},
        "messages": {"system": system, "messages": [user], "max_tokens": length},
        "responses": {"instructions": system, "input": question, "max_output_tokens": length},
    }
    return common | bodies[path] if path in bodies else {"model": SMALL, "input": question}
