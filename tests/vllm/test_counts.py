"""Our counts against vLLM's own, on every API, with keys, prices and limits on."""

import json
from uuid import uuid4

import pytest

from testkit.billing import CONSONANTS, PAYER, STORY, BillingGateway, is_close, messages
from testkit.tenants import signed
from testkit.waiting import wait_for

TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}
CHINESE = "请讲一个关于灯塔守护人的故事，他每天晚上都点亮那盏灯，等待远方的船只平安归来。" * 4

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


def request_for(path, tokens, text=STORY):
    return {
        CHAT: {"messages": messages(text), "max_tokens": tokens, "ignore_eos": True},
        COMPLETIONS: {"prompt": text, "max_tokens": tokens, "ignore_eos": True},
        RESPONSES: {"input": text, "max_output_tokens": tokens, "ignore_eos": True},
        MESSAGES: {"messages": messages(text), "max_tokens": tokens},
    }[path] | {"temperature": 0}


@pytest.fixture(scope="module")
def gateway(run_for_module, vllm):
    gateway = run_for_module(BillingGateway(vllm, vllm.model))
    gateway.teach()
    return gateway


@pytest.fixture
def used(vllm):
    """Gives the prompt and output tokens that vLLM has counted since the test began."""
    before = vllm.tokens_used()

    def since():
        wait_for(lambda: vllm.tokens_used() != before, what="vLLM to count the request")
        return tuple(now - then for now, then in zip(vllm.tokens_used(), before, strict=True))

    return since


@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_finished_request_is_billed_what_vllm_counted(gateway, used, path, stream):
    reply = gateway.post(path, request_for(path, 16) | {"stream": stream})
    assert gateway.usage_of(reply) == (*used(), "reported")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_larger_chunks_carry_the_same_text_and_counts(run, vllm, used, path):
    gateway = run(BillingGateway(vllm, vllm.model, requests={"tokensPerChunk": 8}))

    def pieces(reply):
        events = (json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {"))
        choices = [event["choices"][0] for event in events]
        return list(
            filter(None, (each.get("text") or each.get("delta", {}).get("content") for each in choices))
        )

    request = request_for(path, 33) | {"stream": True, "skip_special_tokens": False}  # so that each has text
    reply = gateway.post(path, request)
    assert gateway.usage_of(reply) == (*used(), "reported")
    single = pieces(gateway.post(path, request | {"stream_interval": 1}))
    assert (len(pieces(reply)), len(single)) == (5, 33)
    assert pieces(reply)[0] == single[0]
    assert "".join(pieces(reply)) == "".join(single)


@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": ["a", "The lighthouse stood on a rock. " * 10]}),
        (COMPLETIONS, {"prompt": list(range(100, 160))}),
        (COMPLETIONS, {"echo": True}),
        (CHAT, {"tools": [TOOL], "tool_choice": "required", "ignore_eos": False}),
    ],
    ids=["several prompts", "token ids", "echo", "tool call"],
)
def test_other_forms_of_request_are_billed_what_vllm_counted(gateway, used, path, fields, stream):
    reply = gateway.post(path, request_for(path, 8) | fields | {"stream": stream})
    assert gateway.usage_of(reply) == (*used(), "reported")


def test_several_choices_pay_for_their_prompt_once(gateway, used):
    reply = gateway.post(CHAT, request_for(CHAT, 8) | {"n": 3, "temperature": 1, "stream": True})
    prompts, output = used()
    assert gateway.usage_of(reply) == (prompts // 3, output, "reported")


def test_several_choices_do_not_make_a_new_prompt_cached(gateway):
    body = request_for(CHAT, 2, f"{uuid4()} {STORY * 10}") | {"n": 2, "temperature": 1}
    reply = gateway.post(CHAT, body)
    assert not gateway.settled(reply)["usage"]["cached_input"]


@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
def test_a_response_that_echoes_megabytes_and_false_counts_is_billed_its_own(gateway, used, stream):
    false = {"usage": {"input_tokens": 1, "output_tokens": 1}, "x": {"timings": {}}, "timings": {"a": "{"}}
    tool = {"type": "function", "name": "f", "description": "{", "parameters": false | {"b": "{"}}
    echoed = {"tool_choice": "none", "tools": [tool], "user": "}" + "x" * 9 * 2**20}
    reply = gateway.post(RESPONSES, request_for(RESPONSES, 8) | echoed | {"stream": stream})
    assert gateway.usage_of(reply) == (*used(), "reported")


def test_a_response_that_vllm_cannot_encode_is_not_free(gateway, used):
    body = json.dumps(request_for(RESPONSES, 8) | {"model": gateway.model, "user": "\ud800"})
    headers = signed(PAYER) | {"content-type": "application/json"}
    reply = gateway.http.post(RESPONSES, content=body, headers=headers, timeout=300)
    prompt, output, source = gateway.usage_of(reply)
    assert (reply.status_code, is_close(prompt, used()[0]), output > 0, source) == (
        400,
        True,
        True,
        "estimated",
    )


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_running_usage_does_not_reach_a_client_that_did_not_ask(gateway, path):
    reply = gateway.post(path, request_for(path, 8) | {"stream": True})
    assert reply.text.count("data: {") >= 8
    assert "prompt_tokens" not in reply.text


@pytest.mark.parametrize(
    ("path", "text", "fields"),
    [
        (CHAT, STORY, {}),
        (CHAT, CHINESE, {}),
        (CHAT, STORY, {"stream_interval": 1000}),
        (COMPLETIONS, STORY, {}),
        (COMPLETIONS, STORY * 20, {"echo": True}),
        (COMPLETIONS, STORY, {"stop": ["x" * 500]}),
    ],
    ids=["chat", "Chinese", "chunks held back", "completions", "echo", "text held back"],
)
def test_an_abandoned_stream_is_exact_where_vllm_has_running_usage(gateway, used, path, text, fields):
    reply, _ = gateway.abandon(path, request_for(path, 500, text) | fields, events=20)
    prompt, output = used()
    billed_prompt, billed_output, source = gateway.usage_of(reply)
    assert (billed_prompt, source) == (prompt, "reported")
    assert output - 4 <= billed_output <= output < 40  # vLLM makes a few more before it hears of the hang-up


@pytest.mark.parametrize("text", [STORY, CHINESE, CONSONANTS], ids=["English", "Chinese", "consonants"])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_an_abandoned_stream_is_a_close_estimate_elsewhere(gateway, used, path, text):
    reply, _ = gateway.abandon(path, request_for(path, 500, text), events=20)
    prompt, output = used()
    billed_prompt, billed_output, source = gateway.usage_of(reply)
    assert source == "estimated"
    assert is_close(billed_prompt, prompt)
    assert is_close(billed_output, output)


@pytest.mark.parametrize(("path", "field"), [(RESPONSES, "text"), (MESSAGES, "output_config")])
def test_a_model_that_has_never_answered_bills_its_template_and_no_schema(run, vllm, used, path, field):
    gateway = run(BillingGateway(vllm, vllm.model))
    schema = {"type": "string", "minLength": 400, "description": CONSONANTS}
    asked = {field: {"format": {"type": "json_schema", "name": "story", "schema": schema}}}
    reply, _ = gateway.abandon(path, request_for(path, 500) | asked, events=8)
    billed_prompt, _, source = gateway.usage_of(reply)
    assert (billed_prompt, source) == (pytest.approx(used()[0], abs=4), "estimated")
    assert gateway.metric("extproc_recounts_total", result="failed") == 0
