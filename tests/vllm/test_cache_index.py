"""The hits that routing predicts, against those that the server reports."""

import random
import uuid
from contextlib import closing

import pytest

from testkit.product import Up, pool
from testkit.texts import excerpt
from testkit.waiting import wait_for

# About 1,400 tokens of each for SmolLM2, to which a Chinese character is two or three.
CHARACTERS = {"English": 5500, "zh": 650}
TOLERANCE = 0.2


@pytest.fixture
def gateway(vllm):
    """It has seen no request, so it knows nothing yet of the model's tokenizer."""
    with closing(Up({"pools": [pool(vllm)]})) as gateway:
        wait_for(lambda: gateway.metric("extproc_endpoint_load_known"))
        yield gateway


def hits(gateway):
    return [
        gateway.metric("extproc_cache_hit_tokens_total", source=each) for each in ("predicted", "reported")
    ]


def send(gateway, vllm, path, **body):
    """Gives the reply's usage, once the metrics have counted it."""
    counted = gateway.metric("extproc_requests_total")
    reply = gateway.http.post(path, json={"model": vllm.model, "max_tokens": 1, **body}, timeout=300)
    assert reply.status_code == 200, reply.text
    wait_for(lambda: gateway.metric("extproc_requests_total") > counted)
    return reply.json()["usage"]


@pytest.mark.parametrize("times_the_cache", [0.6, 1.6])
@pytest.mark.parametrize("kind", CHARACTERS)
def test_predicted_hits_are_near_those_reported(vllm, gateway, kind, times_the_cache):
    """Each prompt is sent twice, a round apart. Past the cache's size, the second finds nothing left."""

    def ask(text):
        messages = [{"role": "user", "content": text}]
        return send(gateway, vllm, "/v1/chat/completions", messages=messages)["prompt_tokens"]

    draw = random.Random(0)
    texts = []
    tokens = 0
    while tokens < times_the_cache * gateway.metric("extproc_endpoint_cache_tokens"):
        texts.append(f"{uuid.uuid4()} {excerpt(kind, 0, CHARACTERS[kind], draw)}")
        tokens += ask(texts[-1])
    for text in texts:
        ask(text)
    predicted, reported = hits(gateway)
    print(f"{kind} at {times_the_cache}: {predicted} predicted and {reported} reported, of {tokens}")
    if times_the_cache < 1:
        assert reported > 0.9 * tokens
        assert predicted == pytest.approx(reported, rel=TOLERANCE)
    else:
        assert reported < 0.1 * tokens
        assert predicted == pytest.approx(reported, abs=TOLERANCE * tokens)


def test_claude_codes_changing_first_line_breaks_neither_the_cache_nor_our_index(vllm, gateway):
    rules = f"{uuid.uuid4()} {excerpt('English', 0, CHARACTERS['English'], random.Random(0))}"
    for stamp in ("a5145", "0be7f"):
        lines = (f"x-anthropic-billing-header: cc_version=2.1.101; cc_entrypoint=cli; cch={stamp};", rules)
        system = [{"type": "text", "text": line} for line in lines]
        send(gateway, vllm, "/v1/messages", system=system, messages=[{"role": "user", "content": "Begin."}])
    predicted, reported = hits(gateway)
    print(f"Claude Code: {predicted} predicted and {reported} reported")
    assert reported > 1000
    assert predicted == pytest.approx(reported, rel=TOLERANCE)
