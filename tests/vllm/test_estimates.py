"""Estimates against the server's own counters, with running usage turned off."""

import random
from contextlib import closing
from itertools import cycle, islice

import pytest

from testkit.billing import CONSONANTS, BillingGateway, is_close, messages
from testkit.texts import KINDS, excerpt
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
ENDLESS = {"max_tokens": 900, "ignore_eos": True}


@pytest.fixture(scope="module")
def gateway(vllm):
    """It has seen 50 mixed requests, and timed a few replies."""
    with closing(BillingGateway(vllm, vllm.model, requests={"continuousUsage": False})) as gateway:
        draw = random.Random(0)
        for kind in islice(cycle(KINDS), 50):
            text = excerpt(kind, 0, draw.choice((30, 100, 250)), draw)
            assert gateway.post(CHAT, {"messages": messages(text), "max_tokens": 1}).status_code == 200
        for _ in range(3):
            gateway.post(CHAT, {"messages": messages(), "max_tokens": 40, "ignore_eos": True})
        yield gateway


def used_by(vllm, send):
    """What the server counted for a request, and what `send` gave."""
    before = vllm.tokens_used()
    sent = send()
    return [after - start for after, start in zip(vllm.tokens_used(), before, strict=True)], sent


@pytest.mark.parametrize("kind", KINDS)
def test_an_abandoned_stream_is_billed_near_what_it_used(vllm, gateway, kind):
    text = excerpt(kind, 1, 400, random.Random(kind))
    body = {"prompt": text, "echo": True, **ENDLESS}
    used, (reply, _) = used_by(vllm, lambda: gateway.abandon("/v1/completions", body, events=60))
    *billed, source = gateway.usage_of(reply)
    print(kind, "billed", billed, "used", used)
    assert source == "estimated"
    assert all(map(is_close, billed, used))


def test_a_four_word_chat_pays_for_its_template(vllm, gateway):
    body = {"messages": messages("Tell me a story"), **ENDLESS}
    used, (reply, _) = used_by(vllm, lambda: gateway.abandon(CHAT, body, events=3))
    print("four words billed", gateway.usage_of(reply), "used", used)
    assert gateway.usage_of(reply)[0] == pytest.approx(used[0], abs=6)


def test_an_unstreamed_hang_up_is_billed_by_time(vllm, gateway):
    """The bound is wide, since a CPU's speed varies with whatever else it is doing."""
    body = {"messages": messages(CONSONANTS[:200]), **ENDLESS}
    used, _ = used_by(vllm, lambda: gateway.give_up(CHAT, body, seconds=12))
    usage = wait_for(lambda: [line for line in gateway.logs("request") if line["status"] == 408])[0]["usage"]
    print("unstreamed billed", usage, "used", used)
    assert usage["source"] == "estimated"
    assert is_close(usage["input"], used[0])
    assert used[1] / 2 < usage["output"] < used[1] * 2
