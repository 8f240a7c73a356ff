"""A real prefiller and decoder behind the gateway, with NIXL between them."""

import json
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import httpx2 as httpx
import pytest

from testkit.billing import STORY, messages
from testkit.product import Up
from testkit.vllm import LEASE_SECONDS, VllmServer
from testkit.waiting import wait_for

TRANSFERRED = ("vllm:prompt_tokens_by_source_total", {"source": "external_kv_transfer"})
COMPUTED = ("vllm:prompt_tokens_by_source_total", {"source": "local_compute"})
READS = ("vllm:nixl_bytes_transferred_count", {})
APIS = {
    "/v1/chat/completions": lambda text: {"messages": messages(text), "max_tokens": 6, "logprobs": True},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 6},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 6},
    "/v1/messages": lambda text: {"messages": messages(text), "max_tokens": 6},
}

pytestmark = pytest.mark.skipif(
    "TEST_VLLM_ADDRESS" in os.environ and "TEST_VLLM_DECODER" not in os.environ,
    reason="with a vLLM of your own, also set TEST_VLLM_PREFILLER and TEST_VLLM_DECODER",
)


@pytest.fixture(scope="module")
def pair():
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        starting = [threads.submit(VllmServer, role) for role in ("prefiller", "decoder")]
        for each in starting:
            if not each.exception():
                stack.enter_context(closing(each.result()))
        yield [each.result() for each in starting]


def config_for(prefiller, decoder):
    prefill = {"endpoints": [prefiller.address], "when": "always", "leaseSeconds": LEASE_SECONDS}
    pool = {"name": "pool", "endpoints": [decoder.address], "prefill": prefill}
    return {"pools": [pool], "admission": {"maxWaitSeconds": 0}}


@pytest.fixture(scope="module")
def gateway(run_for_module, pair):
    return run_for_module(Up(config_for(*pair)))


def request(server, path, **fields):
    text = f"Story {secrets.token_hex(8)}. {STORY * 12}"
    return {"model": server.model, "temperature": 0, **APIS[path](text), **fields}


def text_of(reply):
    """Every piece of generated text, from any API, streamed or not."""

    def pieces(value):
        if isinstance(value, dict):
            for key, each in value.items():
                yield from (
                    [each] if key in ("content", "text", "delta") and isinstance(each, str) else pieces(each)
                )
        elif isinstance(value, list):
            for each in value:
                yield from pieces(each)

    assert reply.status_code == 200, reply.text
    events = [line[5:] for line in reply.text.splitlines() if line.startswith("data: {")]
    return "".join(pieces([json.loads(each) for each in events or [reply.text]]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_the_pair_writes_what_one_pod_does_from_a_cache_that_was_transferred(gateway, pair, path, stream):
    prefiller, decoder = pair
    body = request(decoder, path, stream=stream)
    before = [decoder.metric(*TRANSFERRED), decoder.metric(*COMPUTED)]
    reply = gateway.http.post(path, json=body, timeout=120)
    transferred = decoder.metric(*TRANSFERRED) - before[0]
    computed = decoder.metric(*COMPUTED) - before[1]

    assert text_of(reply) == text_of(prefiller.http.post(path, json=body, timeout=120)) != ""
    usage = gateway.settled(reply)["usage"]
    assert (usage["output"], usage["source"]) == (6, "reported")
    assert transferred >= usage["input"] - 32 > 50  # it may have the template's first block
    assert computed <= 1
    assert usage["cached_input"] <= 32


def test_a_repeat_is_billed_with_the_prefillers_hits(gateway, pair):
    body = request(pair[1], "/v1/messages")
    first, again = (gateway.settled(gateway.http.post("/v1/messages", json=body, timeout=120)) for _ in "12")
    tokens = first["usage"]["input"]
    assert again["usage"]["input"] == tokens
    assert again["usage"]["cached_input"] == (tokens - 1) // 32 * 32
    assert (
        gateway.metric("extproc_prefills_total") == gateway.metric("extproc_prefills_total", result="ok") > 1
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_decoder_that_queues_a_request_past_the_lease_keeps_its_handle_alive(gateway, pair, stream):
    prefiller, decoder = pair
    body = request(decoder, "/v1/completions", stream=stream)
    endless = request(decoder, "/v1/completions", stream=True, n=64, max_tokens=1500, ignore_eos=True)
    with ThreadPoolExecutor() as threads:
        with decoder.http.stream("POST", "/v1/completions", json=endless | {"temperature": 1}):
            wait_for(decoder.waiting, 60)
            reads = decoder.metric(*READS)
            sending = threads.submit(gateway.http.post, "/v1/completions", json=body, timeout=120)
            time.sleep(1.5 * LEASE_SECONDS)
            assert (sending.done(), decoder.metric(*READS)) == (False, reads)
        reply = sending.result()
    assert text_of(reply) == text_of(prefiller.http.post("/v1/completions", json=body, timeout=120))
    assert decoder.metric(*READS) == reads + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_decoder_that_stalls_past_the_lease_never_reads_the_handle(pair, stream):
    prefiller, decoder = pair
    body = request(decoder, "/v1/completions", stream=stream)
    reads = decoder.metric(*READS)
    with closing(Up(config_for(*pair))) as gateway:
        wait_for(lambda: gateway.metric("extproc_endpoint_load_known") == 2)
        with decoder.engine_stalled(), suppress(httpx.RemoteProtocolError):  # a stream is reset
            reply = gateway.http.post("/v1/completions", json=body, timeout=3 * LEASE_SECONDS)
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "prefill_expired")
        [settled] = wait_for(lambda: gateway.logs("request"))
        assert (settled["error_code"], gateway.metric("extproc_tokens_total")) == ("prefill_expired", 0)
    alone = [text_of(each.http.post("/v1/completions", json=body, timeout=120)) for each in pair]
    assert alone[0] == alone[1]
    assert decoder.metric(*READS) == reads
    assert prefiller.metric("vllm:nixl_num_kv_expired_reqs_total", {}) > 0
