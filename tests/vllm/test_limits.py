"""Fifty requests at once, of kinds that are hard to size, stay near a token limit on a real vLLM."""

import base64
import random

import pytest

from testkit.billing import STORY, BillingGateway, messages
from testkit.tenants import tenant

LIMIT = 4000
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
def stays_near_the_limit(gateway, vllm):
    """Checks what vLLM has counted since the test began, once all of the requests are over."""
    before = sum(vllm.tokens_used())

    def check(send):
        lines = gateway.in_parallel(send)
        used = sum(vllm.tokens_used()) - before
        print(f"used {used} of {LIMIT}")
        assert any(line["status"] == 429 for line in lines)
        assert 0 < used <= LIMIT * (1 + ALLOWED_EXCESS)

    return check


@pytest.mark.parametrize("kind", FINISHED)
def test_prompts_that_are_hard_to_size(gateway, stays_near_the_limit, kind):
    stays_near_the_limit(lambda: gateway.post(*FINISHED[kind], payer(kind)))


def test_follow_ups_on_a_long_history(gateway, stays_near_the_limit):
    first = gateway.post(RESPONSES, {"input": STORY * 50, "max_output_tokens": 4}, "follow-up").json()
    body = {"input": "Go on.", "previous_response_id": first["id"], "max_output_tokens": 4}
    stays_near_the_limit(lambda: gateway.post(RESPONSES, body, "follow-up"))


@pytest.mark.parametrize(
    ("kind", "path", "body"),
    [
        ("abandoned chat", CHAT, {"messages": messages(TEXTS["chinese"]), "max_tokens": 50}),
        ("abandoned response", RESPONSES, {"input": TEXTS["chinese"], "max_output_tokens": 50}),
    ],
    ids=["chat", "response"],
)
def test_abandoned_streams(gateway, stays_near_the_limit, kind, path, body):
    stays_near_the_limit(lambda: gateway.abandon(path, body, events=10, payer=payer(kind)))
