"""Fifty requests at once, of kinds that are hard to size, stay near a token limit on a real vLLM."""

import base64
import random

import pytest

from testkit.billing import CONSONANTS, STORY, BillingGateway, messages
from testkit.tenants import tenant

LIMIT = 4000
SMALL_LIMIT = 600
ALLOWED_EXCESS = 0.3

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"

PIXELS = base64.b64encode(random.Random(0).randbytes(900)).decode()
TEXTS = {
    "html": f'<p>Our lighthouse:</p><img src="data:image/png;base64,{PIXELS}">',
    "chinese": "请讲一个关于灯塔守护人的故事，他每天晚上都点亮那盏灯，等待远方的船只平安归来。" * 5,
    "russian": "Смотритель маяка каждый вечер зажигал лампу и ждал возвращения кораблей. " * 8,
    "amharic": "የመብራት ቤቱ ጠባቂ በየምሽቱ መብራቱን ያበራል። " * 6,
    "csv": "".join(f"{row},{row * 7919 % 10007},{row / 7:.4f}\n" for row in range(30)),
    "consonants": CONSONANTS,
    "tabs": " \t" * 400,
    "rare ideographs": "".join(map(chr, range(0x3400, 0x3490))),
}
FINISHED = {
    **{name: (CHAT, {"messages": messages(text), "max_tokens": 4}) for name, text in TEXTS.items()},
    "token ids": (COMPLETIONS, {"prompt": list(range(100, 500)), "max_tokens": 4}),
    "several prompts": (COMPLETIONS, {"prompt": ["a", STORY * 20, STORY * 20], "max_tokens": 4}),
}
KINDS = [*FINISHED, "follow-up", "abandoned chat", "abandoned response"]


@pytest.fixture(scope="module")
def gateway(run_for_module, vllm):
    tenants = [tenant(payer(kind), {"tokens": LIMIT, "per": "month"}) for kind in KINDS]
    gateway = run_for_module(BillingGateway(vllm, vllm.model, *tenants))
    gateway.teach()
    return gateway


def payer(kind):
    return kind.replace(" ", "-")


@pytest.fixture
def stays_near_the_limit(vllm):
    """Checks what vLLM has counted since the test began, once all of the requests are over."""
    before = sum(vllm.tokens_used())

    def check(gateway, send, limit=LIMIT):
        lines = gateway.in_parallel(send)
        used = sum(vllm.tokens_used()) - before
        billed = [(line["usage"]["input"], line["usage"]["output"]) for line in lines if line["usage"]]
        print(f"used {used} of {limit}, and billed {billed}")
        assert any(line["status"] == 429 for line in lines)
        assert 0 < used <= limit * (1 + ALLOWED_EXCESS)
        return lines

    return check


@pytest.mark.parametrize("kind", FINISHED)
def test_prompts_that_are_hard_to_size(gateway, stays_near_the_limit, kind):
    stays_near_the_limit(gateway, lambda: gateway.post(*FINISHED[kind], payer(kind)))


def test_follow_ups_on_a_long_history(gateway, stays_near_the_limit):
    first = gateway.post(RESPONSES, {"input": STORY * 50, "max_output_tokens": 4}, "follow-up").json()
    body = {"input": "Go on.", "previous_response_id": first["id"], "max_output_tokens": 4}
    stays_near_the_limit(gateway, lambda: gateway.post(RESPONSES, body, "follow-up"))


@pytest.mark.parametrize(
    ("kind", "path", "body"),
    [
        ("abandoned chat", CHAT, {"messages": messages(TEXTS["chinese"]), "max_tokens": 50}),
        ("abandoned response", RESPONSES, {"input": TEXTS["chinese"], "max_output_tokens": 50}),
    ],
    ids=["chat", "response"],
)
def test_abandoned_streams(gateway, stays_near_the_limit, kind, path, body):
    stays_near_the_limit(gateway, lambda: gateway.abandon(path, body, events=10, payer=payer(kind)))


@pytest.fixture
def untaught(run, vllm):
    """It has learned nothing, and holds little for a reply, so that a CPU soon outgrows that."""
    small = tenant("small", {"tokens": SMALL_LIMIT, "per": "month"})
    return run(BillingGateway(vllm, vllm.model, small, requests={"defaultMaxTokens": 40}))


def test_tiny_chats_on_a_model_that_has_never_answered(untaught, stays_near_the_limit):
    body = {"messages": messages("Hi there"), "max_tokens": 1}
    stays_near_the_limit(untaught, lambda: untaught.post(CHAT, body, "small"), SMALL_LIMIT)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": messages(), "stream": True}),
        (CHAT, {"messages": messages()}),
        (RESPONSES, {"input": STORY, "stream": True}),
    ],
    ids=["chat", "unstreamed chat", "response"],
)
def test_replies_with_no_limit_of_their_own(untaught, stays_near_the_limit, path, body):
    texts = []
    lines = stays_near_the_limit(
        untaught,
        lambda: texts.append(untaught.read_until_reset(path, body | {"ignore_eos": True}, "small")),
        SMALL_LIMIT,
    )
    assert {line["error_code"] for line in lines} == {"rate_limit_exceeded", "limit_overrun"}
    assert any("the limit of 600 tokens per month was passed" in text for text in texts)
