"""A gateway with keys, prices and limits in front of one real engine, and ways for a tenant to use it."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import anthropic
import httpx2 as httpx
import openai

from testkit.product import Up, pool
from testkit.tenants import key_of, signed, tenant
from testkit.texts import KINDS, excerpt
from testkit.waiting import wait_for

PAYER = "payer"
PARALLEL_REQUESTS = 50
STORY = "Tell a long story about a lighthouse."
# Text that has about three times the tokens that its letters suggest.
CONSONANTS = "".join(random.Random(0).choices("bcdfghlmnprstwxy", k=600))


class BillingGateway(Up):
    """`PAYER` has a limit that it never reaches. `tenants` are added, and `settings` go in the config."""

    def __init__(self, engine, model, *tenants, flags=(), **settings):
        config = {
            "pools": [pool(engine)],
            "tenants": [tenant(PAYER, {"tokens": 10**9, "per": "day"}), *tenants],
            "prices": [{"model": model, "input": 1, "cachedInput": 0.1, "output": 4}],
            **settings,
        }
        self.model = model
        super().__init__(config, *flags)

    def post(self, path, body, payer=PAYER, headers=None, timeout=300):
        headers = {**signed(payer), **(headers or {})}
        return self.http.post(path, json={"model": self.model, **body}, headers=headers, timeout=timeout)

    def abandon(self, path, body, events, payer=PAYER):
        """Hangs up on a stream once it has sent that many events. Gives the reply and the events."""
        body = {"model": self.model, "stream": True, **body}
        seen = []
        with self.http.stream("POST", path, json=body, headers=signed(payer), timeout=300) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    seen.append(json.loads(line.removeprefix("data: ")))
                if len(seen) == events:
                    break
        return reply, seen

    def read_until_reset(self, path, body, payer=PAYER):
        """Reads a reply for as long as it can, whatever errors are in it. Gives its text."""
        body = {"model": self.model, **body}
        text = ""
        with (
            suppress(httpx.RemoteProtocolError, httpx.ReadError),
            self.http.stream("POST", path, json=body, headers=signed(payer), timeout=300) as reply,
        ):
            for piece in reply.iter_text():
                text += piece
        return text

    def give_up(self, path, body, seconds, payer=PAYER):
        """Hangs up on an unstreamed request that takes longer. Gives the reply if there was one."""
        try:
            return self.post(path, body, payer, timeout=seconds)
        except httpx.ReadTimeout:
            return None

    def teach(self):
        """Has the model answer 50 mixed prompts, after which the manual's bound on estimates holds."""
        draw = random.Random(0)
        for kind in islice(cycle(KINDS), 50):
            text = excerpt(kind, 0, draw.randrange(20, 120), draw)
            reply = self.post("/v1/chat/completions", {"messages": messages(text), "max_tokens": 1})
        self.settled(reply)

    def usage_of(self, reply):
        """The input and output tokens billed for the request, and their source."""
        usage = self.settled(reply)["usage"]
        return usage["input"], usage["output"], usage["source"]

    def in_parallel(self, send):
        """Makes many calls of `send` at once. Gives their requests' log lines, when all have settled."""
        self.wait_until_idle()
        settled = self.metric("extproc_requests_total") + PARALLEL_REQUESTS
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
            for call in [threads.submit(send) for _ in range(PARALLEL_REQUESTS)]:
                call.result()
        wait_for(lambda: len(self.logs("request")) == settled, what="every request to settle")
        return self.logs("request")[-PARALLEL_REQUESTS:]


def messages(text=STORY):
    return [{"role": "user", "content": text}]


def is_close(estimate, truth):
    """The bound that the manual gives for an estimate."""
    return abs(estimate - truth) <= max(0.25 * truth, 30)


def call_every_api_with_the_sdks(gateway):
    """Streamed and not. Fails unless each call is served, and billed from the server's own counts."""
    gpt = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key_of(PAYER), max_retries=0)
    claude = anthropic.Anthropic(base_url=gateway.url, api_key=key_of(PAYER), max_retries=0)
    calls = [
        partial(gpt.chat.completions.create, messages=messages(), max_completion_tokens=4, n=1, user="u"),
        partial(gpt.completions.create, prompt=STORY, max_tokens=4, best_of=1, seed=1),
        partial(gpt.responses.create, input=STORY, max_output_tokens=4, metadata={"priority": "high"}),
        partial(claude.messages.create, messages=messages(), max_tokens=4, metadata={"user_id": "u"}),
    ]
    before = len(gateway.logs("request"))
    for call in calls:
        assert call(model=gateway.model).usage
        assert list(call(model=gateway.model, stream=True))
    wait_for(lambda: len(gateway.logs("request")) == before + 2 * len(calls))
    assert {(line["outcome"], line["usage"]["source"]) for line in gateway.logs("request")[before:]} == {
        ("ok", "reported")
    }
