"""With keys, prices and limits on, a tenant pays for what a real llama.cpp server did for it."""

import time

import pytest

from testkit.billing import (
    CONSONANTS,
    STORY,
    BillingGateway,
    call_every_api_with_the_sdks,
    is_close,
    messages,
)
from testkit.coding_agents import AGENTS
from testkit.llama import MODEL, SLOTS, LlamaServer
from testkit.tenants import tenant
from testkit.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on legacy completions

PROMPTS = ["a", "The keeper lit the lamp. " * 8]
FOUR_TOKENS = {"max_tokens": 4, "ignore_eos": True}
LIMITS = {"crafty": 800, "endless": 200}
# A parser that accepts no output, which makes llama.cpp quote all of it in an error.
FAILING_PARSER = '{"parsers":[{"type":"literal","literal":"zz"}],"rules":{},"root":0}'


@pytest.fixture(scope="module")
def llama(run_for_module):
    return run_for_module(LlamaServer())


@pytest.fixture(scope="module")
def gateway(run_for_module, llama):
    limited = [tenant(name, {"tokens": size, "per": "month"}) for name, size in LIMITS.items()]
    return run_for_module(BillingGateway(llama, MODEL, *limited, requests={"defaultMaxTokens": 30}))


def is_idle(llama):
    time.sleep(1.5)  # it notices a hang-up only after a second in which it has answered nobody
    return not any(slot["is_processing"] for slot in llama.http.get("/slots").json())


def tokens_in(llama, *texts):
    return sum(len(llama.http.post("/tokenize", json={"content": text}).json()["tokens"]) for text in texts)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completions", {"prompt": PROMPTS}),
        ("/completions", {"prompt": PROMPTS, "stream": True}),
        ("/v1/completions", {"prompt": PROMPTS, "stream": True}),
        ("/v1/completions", {"prompt": PROMPTS, "stream": True, "n": "2"}),
        ("/v1/completions", {"prompt": [PROMPTS[1]], "stream": True, "n": 2}),
        ("/v1/completions", {"prompt": [PROMPTS[1]], "chat_format": 2, "chat_parser": FAILING_PARSER}),
    ],
    ids=["native", "native stream", "stream", "n as text", "two choices", "failing parser"],
)
def test_every_prompt_and_choice_is_billed_exactly(gateway, llama, path, fields):
    before = llama.tokens_predicted()
    reply = gateway.post(path, FOUR_TOKENS | fields)
    assert gateway.settled(reply)["outcome"] == "ok"
    assert "stream_truncated" not in reply.text
    output = llama.tokens_predicted() - before
    assert gateway.usage_of(reply) == (tokens_in(llama, *fields["prompt"]), output, "reported")


def test_an_unstreamed_reply_that_counts_only_its_first_prompt_is_a_close_estimate(gateway, llama):
    prompts = ["a", PROMPTS[1] * 2]
    prompt, output, source = gateway.usage_of(
        gateway.post("/v1/completions", {"prompt": prompts, **FOUR_TOKENS})
    )
    assert (is_close(prompt, tokens_in(llama, *prompts)), output >= 8, source) == (True, True, "estimated")


def test_dense_output_of_a_choice_that_the_reply_does_not_count_is_recounted(gateway, llama):
    before = llama.tokens_predicted()
    fields = {"stop": [","], "max_tokens": 60, "temperature": 0, "grammar": "root ::= [0-9,]+"}
    reply = gateway.post("/v1/completions", {"prompt": ["1,2,3,4", "3141592653589793"], **fields})
    _, output, source = gateway.usage_of(reply)
    assert (output, source) == (pytest.approx(llama.tokens_predicted() - before, abs=4), "estimated")


@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
def test_a_response_is_made_once_whatever_n_says(gateway, llama, stream):
    before = llama.tokens_predicted()
    body = {"input": STORY, "n": 2, "max_output_tokens": 4, "ignore_eos": True, "stream": stream}
    reply = gateway.post("/v1/responses", body)
    assert gateway.usage_of(reply)[1:] == (4, "reported")
    assert llama.tokens_predicted() - before == 4


@pytest.mark.parametrize(
    "fields", [{"response_fields": ["content"]}, {"n_cmpl": 2}, {"lora": [{"id": 0, "scale": 1}]}], ids=str
)
def test_a_field_that_would_bend_the_bill_is_refused_by_name(gateway, fields):
    reply = gateway.post("/completions", {"prompt": STORY, **FOUR_TOKENS, **fields})
    assert reply.status_code == 400
    assert f"`{next(iter(fields))}`" in reply.json()["error"]["message"]
    assert gateway.metric("extproc_engine_controls_total", control=next(iter(fields)), action="refused") == 1


def test_a_limit_on_output_that_is_written_as_text_binds_the_server(gateway):
    reply = gateway.post("/v1/completions", {"prompt": STORY, "max_tokens": "2", "ignore_eos": True})
    assert gateway.usage_of(reply)[1:] == (2, "reported")


def test_an_abandoned_stream_is_exact(gateway, llama):
    prompt = "灯塔守护人每天晚上都点亮那盏灯。"
    body = {"prompt": prompt, "max_tokens": 200, "ignore_eos": True, "temperature": 0}
    reply, events = gateway.abandon("/v1/completions", body, events=6)
    billed_prompt, billed_output, source = gateway.usage_of(reply)
    assert (billed_prompt, source) == (tokens_in(llama, prompt), "reported")
    assert 6 <= billed_output < 200
    assert not any("timings" in event for event in events)


def test_output_that_llama_cpp_turns_into_an_error_is_not_free(gateway):
    half_a_character = [[250, 100]]
    reply = gateway.post(
        "/v1/chat/completions", {"messages": messages(), "logit_bias": half_a_character, **FOUR_TOKENS}
    )
    prompt, output, source = gateway.usage_of(reply)
    assert (reply.status_code, prompt > 0, output > 0, source) == (500, True, True, "estimated")


@pytest.mark.parametrize("last", [[5] * 3000, [10**7]], ids=["too long", "unknown id"])
def test_prompts_that_ran_before_a_later_one_was_refused_are_not_free(gateway, llama, last):
    reply = gateway.post("/v1/completions", {"prompt": [PROMPTS[1], "a", last], "max_tokens": 1})
    assert (reply.status_code, gateway.usage_of(reply)[0] >= tokens_in(llama, PROMPTS[1])) == (400, True)
    assert gateway.settled(gateway.post("/v1/completions", {"prompt": last}))["usage"] is None


def test_embeddings_without_counts_are_a_close_estimate(run):
    llama = run(LlamaServer("--embeddings", "--pooling", "mean"))
    gateway = run(BillingGateway(llama, MODEL))
    for text in (PROMPTS[1] * 2, CONSONANTS[:300]):
        prompt, output, source = gateway.usage_of(gateway.post("/v1/embeddings", {"content": text}))
        assert (is_close(prompt, tokens_in(llama, text)), output, source) == (True, 0, "estimated")


def test_a_burst_of_text_made_to_fool_the_estimate_stays_near_its_limit(gateway):
    body = {"prompt": CONSONANTS[:200], "max_tokens": 1}
    lines = gateway.in_parallel(lambda: gateway.post("/v1/completions", body, "crafty"))
    used = sum(line["usage"]["input"] + line["usage"]["output"] for line in lines if line["status"] == 200)
    assert 0.7 < used / LIMITS["crafty"] < 1.3


def test_a_burst_of_streams_with_no_limit_of_their_own_is_ended(gateway, llama):
    body = {"prompt": STORY, "ignore_eos": True, "stream": True}
    texts = []
    lines = gateway.in_parallel(
        lambda: texts.append(gateway.read_until_reset("/v1/completions", body, "endless"))
    )
    assert {line["error_code"] for line in lines} == {"rate_limit_exceeded", "limit_overrun"}
    assert any("the limit of 200 tokens per month was passed" in text for text in texts)
    wait_for(lambda: is_idle(llama), 60)


def test_a_burst_of_unstreamed_requests_with_no_limit_of_their_own_is_ended_on_the_pod_too(run, llama):
    small = tenant("small", {"tokens": 250, "per": "month"})
    gateway = run(BillingGateway(llama, MODEL, small, requests={"defaultMaxTokens": 33}))
    before = llama.metric("n_decode_total")
    body = {"prompt": STORY, "ignore_eos": True}
    lines = gateway.in_parallel(lambda: gateway.post("/v1/completions", body, "small", timeout=60))
    assert {line["error_code"] for line in lines} == {"rate_limit_exceeded", "limit_overrun"}
    assert llama.metric("requests_processing") == llama.metric("requests_deferred") == 0
    generated = SLOTS * (llama.metric("n_decode_total") - before)
    billed = sum(line["usage"]["output"] for line in lines if line["usage"])
    assert billed == pytest.approx(generated, rel=0.5)  # by time, on a machine whose speed varies


def test_an_unstreamed_request_that_other_traffic_keeps_running_after_a_hang_up_is_paid_for(gateway, llama):
    before = llama.tokens_predicted()
    body = {"prompt": STORY, "ignore_eos": True, "max_tokens": 150}
    settled = len(gateway.logs("request")) + 1
    assert gateway.give_up("/v1/completions", body, 0.5) is None
    wait_for(lambda: llama.tokens_predicted() > before, 60)  # each of these readings is such traffic
    wait_for(lambda: len(gateway.logs("request")) == settled)
    assert is_close(gateway.logs("request")[-1]["usage"]["output"], llama.tokens_predicted() - before)


def test_a_model_that_has_never_answered_bills_its_template(run, llama):
    gateway = run(BillingGateway(llama, MODEL))
    body = {"input": STORY, "max_output_tokens": 20, "ignore_eos": True}
    abandoned, _ = gateway.abandon("/v1/responses", body, events=6)
    billed_prompt, _, source = gateway.usage_of(abandoned)
    real_prompt = gateway.usage_of(gateway.post("/v1/responses", body))[0]
    assert (billed_prompt, source) == (pytest.approx(real_prompt, abs=4), "estimated")


def test_the_official_sdks_are_refused_nothing(gateway):
    call_every_api_with_the_sdks(gateway)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_coding_agent_is_refused_nothing(gateway, agent):
    line = gateway.settled(gateway.post(**AGENTS[agent]))
    assert (line["outcome"], line["usage"]["source"]) == ("ok", "reported")
