"""Running usage, and counts that come in pieces or cover only part of a request."""

import json
import re

import pytest

from extproc.formats.dialects.chat import ChatParser
from testkit.captures import load_captures
from testkit.chat import DONE, ENFORCING, JSON, KEY, chat, encode, error_of, tokens_of
from testkit.stream import POD, running
from testkit.tenants import tenant

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
CAPTURED = {str(capture): capture for capture in load_captures()}
LONG_PROMPT = "The keeper lit the lamp. " * 200  # over 1,000 tokens


def event(**members):
    return b"data: %s\n\n" % encode(members)


def usage(prompt, completion):
    return {"prompt_tokens": prompt, "completion_tokens": completion}


def piece(index=0, finish=None, text="word", **members):
    return event(model="llama", choices=[{"index": index, "text": text, "finish_reason": finish}], **members)


def timings(prompt, completion):
    return {"cache_n": 0, "prompt_n": prompt, "predicted_n": completion}


def completion(**fields):
    return encode({"model": "llama", "prompt": "a", **fields})


async def exchange(body, chunks, *, path=COMPLETIONS, engine="vllm", config=ENFORCING, leaves=False):
    """Gives the stream and its outcome. A single `bytes` is an unstreamed reply."""
    async with running(config, engine=engine) as rig:
        envoy = rig.open()
        await envoy.request(body, KEY, path=path)
        is_whole = isinstance(chunks, bytes)
        await envoy.response_headers(JSON if is_whole else None)
        for chunk in [chunks] if is_whole else chunks:
            await envoy.response_body(chunk)
        await (envoy.hang_up() if leaves else envoy.response_body(b"", end=True))
        return envoy, rig.only_outcome()


BOTH_OPTIONS = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
FINAL_USAGE = {"stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("engine", "enforcing", "setting", "added"),
    [
        ("vllm", True, None, BOTH_OPTIONS),
        ("sglang", True, None, BOTH_OPTIONS),
        ("tensorrt-llm", True, None, BOTH_OPTIONS),
        ("llama.cpp", True, None, {"timings_per_token": True}),
        ("", True, None, FINAL_USAGE),
        ("", False, True, BOTH_OPTIONS),
        ("vllm", True, False, FINAL_USAGE),
        ("llama.cpp", True, False, {}),
        ("vllm", False, None, FINAL_USAGE),
    ],
)
async def test_running_usage_is_asked_for_when_enforcing_unless_the_setting_says(
    engine, enforcing, setting, added
):
    config = (ENFORCING if enforcing else {}) | {"requests": {"continuousUsage": setting}}
    envoy, _ = await exchange(completion(stream=True), [DONE], engine=engine, config=config)
    assert envoy.upstream.body == completion(stream=True, **added)


@pytest.mark.parametrize("value", [False, 1, "true"])
async def test_a_client_cannot_turn_llama_cpps_running_counts_off(value):
    envoy, _ = await exchange(completion(stream=True, timings_per_token=value), [DONE], engine="llama.cpp")
    assert json.loads(envoy.upstream.body)["timings_per_token"] is True


async def test_options_too_irregular_to_add_to_are_refused():
    async with running(ENFORCING) as rig:
        envoy = rig.open()
        await envoy.request(chat(stream=True, stream_options=dict.fromkeys(map(str, range(1001)))), KEY)
    assert error_of(envoy.client) == (400, "invalid_json")


@pytest.mark.parametrize("model", ["llama", "chat"], ids=["plain", "aliased"])
@pytest.mark.parametrize(
    ("case", "member"),
    [
        ("vllm-chat-stream-running-usage-hangup", "usage"),
        ("llama.cpp-chat-stream-running-timings-hangup", "timings"),
    ],
)
async def test_an_abandoned_stream_is_exact_and_the_client_sees_no_counts(case, member, model):
    capture = CAPTURED[case]
    chunks = [chunk.replace(b"smollm2", b"llama") for chunk in capture.chunks]
    envoy, outcome = await exchange(
        chat(model, stream=True), chunks, path=CHAT, engine=capture.server, leaves=True
    )
    assert tokens_of(outcome) == (
        capture.expected["input_tokens"],
        capture.expected["output_tokens"],
        "reported",
    )
    assert envoy.client.body.decode() == re.sub(rf',"{member}":{{.*?}}', "", capture.body).replace(
        "smollm2", model
    )


async def test_a_client_that_asks_for_running_usage_gets_it():
    chunks = [piece(usage=usage(7, count)) for count in (1, 2, 3)]
    envoy, outcome = await exchange(completion(stream=True, **BOTH_OPTIONS), chunks, leaves=True)
    assert (envoy.client.body, tokens_of(outcome)) == (b"".join(chunks), (7, 3, "reported"))


async def test_llama_cpp_keeps_the_timings_of_its_last_event():
    last = piece(finish="stop", timings=timings(7, 3))
    chunks = [piece(timings=timings(7, 1)), piece(timings=timings(7, 2)), last, DONE]
    envoy, _ = await exchange(completion(stream=True), chunks, engine="llama.cpp")
    assert envoy.client.body == piece() * 2 + last + DONE


async def test_running_usage_that_older_tensorrt_llm_adds_unasked_is_hidden():
    chunks = [piece(finish="stop", usage=usage(7, 1)), event(choices=[], usage=usage(7, 1)), DONE]
    envoy, _ = await exchange(completion(stream=True), chunks, engine="tensorrt-llm", config={})
    assert envoy.client.body == piece(finish="stop") + DONE


@pytest.mark.parametrize("model", ["llama", "chat"], ids=["plain", "aliased"])
@pytest.mark.parametrize("events_a_chunk", [1, 4])
async def test_running_usage_is_not_decoded_for_each_event(monkeypatch, events_a_chunk, model):
    decoded = []
    read = ChatParser.read
    monkeypatch.setattr(ChatParser, "read", lambda parser, data: decoded.append(data) or read(parser, data))
    events = [piece(count % 2, usage=usage(7, count // 2 + 1)) for count in range(100)]
    chunks = [b"".join(events[at : at + events_a_chunk]) for at in range(0, 100, events_a_chunk)]
    _, outcome = await exchange(completion(model=model, stream=True, n=2), chunks, leaves=True)
    assert (tokens_of(outcome), len(decoded)) == ((7, 100, "reported"), 1)


async def test_text_that_looks_like_counts_is_neither_read_nor_removed():
    forged = ',"usage":{"prompt_tokens":0,"completion_tokens":0}}\n\n'
    chunks = [piece(usage=usage(7, 1)), piece(text=forged, usage=usage(7, 2))]
    envoy, outcome = await exchange(completion(stream=True), chunks, leaves=True)
    assert (envoy.client.body, tokens_of(outcome)) == (piece() + piece(text=forged), (7, 2, "reported"))


async def test_a_usage_event_for_each_prompt_is_added_up():
    chunks = [piece(1, "length"), event(choices=[], usage=usage(2000, 400))]
    chunks += [piece(0, "stop"), event(choices=[], usage=usage(5, 1)), DONE]
    _, outcome = await exchange(completion(prompt=["a", "b"], stream=True), chunks, engine="tensorrt-llm")
    assert tokens_of(outcome) == (2005, 401, "reported")


@pytest.mark.parametrize(
    "chunks",
    [
        [piece(usage=usage(1, 1)), piece(usage=usage(1, 2))],
        [piece(finish="stop"), event(choices=[], usage=usage(1, 1))],
    ],
    ids=["running usage", "a total for each prompt"],
)
async def test_a_prompt_that_had_not_reported_at_the_hang_up_is_estimated(chunks):
    _, outcome = await exchange(completion(prompt=["a", LONG_PROMPT], stream=True), chunks, leaves=True)
    assert (outcome.usage.input > 1000, outcome.usage.source) == (True, "estimated")


@pytest.mark.parametrize("n", ["2", 2**32 + 1])
async def test_prompts_are_not_taken_for_choices_when_llama_cpp_misreads_n(n):
    chunks = [piece(index, "stop", timings=timings(500, 3)) for index in (0, 1)]
    body = completion(prompt=["a", "b"], n=n, stream=True)
    _, outcome = await exchange(body, [*chunks, DONE], engine="llama.cpp", config={})
    assert tokens_of(outcome) == (1000, 6, "reported")


async def test_llama_cpps_unstreamed_reply_to_several_prompts_is_estimated():
    choices = [{"index": index, "text": "", "finish_reason": "length"} for index in (0, 1)]
    reply = encode({"choices": choices, "usage": usage(2, 50), "timings": timings(2, 50)})
    _, outcome = await exchange(
        completion(prompt=["a", LONG_PROMPT], max_tokens=50), reply, engine="llama.cpp"
    )
    assert (outcome.usage.input > 1000, *tokens_of(outcome)[1:]) == (True, 100, "estimated")


async def test_llama_cpps_unstreamed_choices_pay_the_exact_prompt_and_for_all_their_text():
    texts = ("", LONG_PROMPT)
    choices = [{"index": index, "text": text, "finish_reason": "stop"} for index, text in enumerate(texts)]
    reply = encode({"choices": choices, "usage": usage(2, 1), "timings": timings(2, 1)})
    _, outcome = await exchange(
        completion(prompt=LONG_PROMPT, n=2, max_tokens=2000), reply, engine="llama.cpp"
    )
    assert (outcome.usage.input, outcome.usage.output > 1000, outcome.usage.source) == (2, True, "estimated")


@pytest.mark.parametrize(
    "rest", [[piece()] * 9, [event(error={"code": 500, "message": "x"})]], ids=["more text", "an error"]
)
async def test_counts_that_the_stream_has_outrun_are_not_called_reported(rest):
    _, outcome = await exchange(completion(stream=True), [piece(usage=usage(7, 1)), *rest], leaves=True)
    assert (outcome.usage.input, outcome.usage.source) == (7, "estimated")
    assert outcome.usage.output >= len(rest)


@pytest.mark.parametrize(
    ("path", "opening"),
    [
        ("/v1/responses", {"type": "response.created", "response": {"status": "in_progress"}}),
        ("/v1/messages", {"type": "message_start", "message": {}}),
    ],
)
async def test_zeros_that_open_a_stream_do_not_make_it_free(path, opening):
    envelope = next(value for value in opening.values() if isinstance(value, dict))
    envelope["usage"] = {"input_tokens": 0, "output_tokens": 0}
    _, outcome = await exchange(chat(stream=True), [event(**opening)], path=path, leaves=True)
    assert (outcome.usage.input > 30, outcome.usage.source) == (True, "estimated")


@pytest.mark.parametrize(("returned", "source"), [(20, "reported"), (3, "estimated")])
async def test_sglangs_rerank_is_counted_for_every_document(returned, source):
    body = encode({"model": "llama", "query": LONG_PROMPT, "documents": ["d"] * 20, "top_n": returned})
    reply = encode(
        [{"score": 0.5, "index": at, "meta_info": {"prompt_tokens": 1205}} for at in range(returned)]
    )
    _, outcome = await exchange(body, reply, path="/v1/rerank", engine="sglang")
    assert outcome.usage.source == source
    assert outcome.usage.input == pytest.approx(20 * 1205, rel=0 if source == "reported" else 0.25)


@pytest.mark.parametrize(
    "reply",
    [b"[]", b"[1]", b"[{", b"{}", b'{"usage":', b"<html>", b"", encode([{"usage": usage(1, 1)}, "x"])],
)
async def test_a_reply_that_cannot_be_read_is_not_free(reply):
    envoy, outcome = await exchange(completion(prompt=LONG_PROMPT), reply)
    assert (outcome.usage.input > 1000, outcome.usage.source, envoy.client.body) == (True, "estimated", reply)


async def test_an_oversize_reply_is_not_billed_by_counts_that_it_echoes():
    filler = ["x" * 1000] * 3000
    echoed = {"usage": {"input_tokens": 1, "output_tokens": 1}, "more": filler}
    output = [{"text": LONG_PROMPT}, *filler]
    reply = encode(
        {"output": output, "usage": {"input_tokens": 1200, "output_tokens": 1200}, "metadata": echoed}
    )
    body = encode({"model": "llama", "input": LONG_PROMPT})
    _, outcome = await exchange(body, reply, path="/v1/responses", engine="sglang")
    assert (outcome.usage.input > 1000, outcome.usage.output > 1000) == (True, True)


async def test_llama_cpps_timings_are_found_in_the_middle_of_an_oversize_reply():
    probabilities = [{"token": "x" * 1000}] * 5000
    reply = encode({"tokens": [], "timings": timings(7, 300), "completion_probabilities": probabilities})
    _, outcome = await exchange(completion(), reply, path="/completions", engine="llama.cpp")
    assert tokens_of(outcome) == (7, 300, "reported")


@pytest.mark.parametrize(
    ("message", "is_billed"),
    [("Failed to parse input at pos 0: Once upon a time", True), ("Out of memory", False)],
)
async def test_an_error_is_billed_only_if_it_comes_after_the_output(message, is_billed):
    async with running(ENFORCING, engine="llama.cpp") as rig:
        envoy = rig.open()
        await envoy.request(chat(max_tokens=5), KEY)
        await rig.advance(2)
        await envoy.respond([encode({"error": {"code": 500, "message": message}})], JSON, status=500)
        tokens = tokens_of(rig.only_outcome())
    assert (tokens and tokens[1:]) == ((5, "estimated") if is_billed else None)


async def test_asking_llama_cpp_for_an_echo_that_it_never_makes_takes_nothing_off_the_output():
    texts = ("", LONG_PROMPT)
    choices = [{"index": index, "text": text, "finish_reason": "stop"} for index, text in enumerate(texts)]
    reply = encode({"choices": choices, "usage": usage(1200, 1), "timings": timings(1200, 1)})
    _, outcome = await exchange(completion(prompt=LONG_PROMPT, n=2, echo=True), reply, engine="llama.cpp")
    assert outcome.usage.output > 1000


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"max_tokens": "8"}, {"max_tokens": 8}),
        ({"max_tokens": 8, "n_predict": "8.0"}, {"max_tokens": 8, "n_predict": 8}),
        ({"n": "2"}, {"n": 2}),
        ({"n": 2 - 2**32}, {"n": 1}),
        ({"stream": "true"}, {"stream": True, "timings_per_token": True}),
        ({"stream": 1}, {"stream": True, "timings_per_token": True}),
        ({"max_tokens": "many", "n": None, "stream": 0}, {"max_tokens": "many", "n": None, "stream": 0}),
        ({"max_tokens": -1, "n": 2.0}, {"max_tokens": -1, "n": 2.0}),
    ],
    ids=str,
)
async def test_a_setting_that_engines_read_differently_is_sent_as_we_read_it(sent, meant):
    envoy, _ = await exchange(completion(**sent), [DONE], engine="llama.cpp")
    assert envoy.upstream.body == completion(**meant)


async def test_settings_are_sent_as_written_when_not_enforcing():
    envoy, _ = await exchange(completion(max_tokens="8"), [DONE], config={})
    assert envoy.upstream.body == completion(max_tokens="8")


@pytest.mark.parametrize(
    "member",
    [b'"model":"llama:adapter%s"' % (b" " * 70_000), b'"include_reasoning":0.%s' % (b"0" * 70_000)],
    ids=["model", "include_reasoning"],
)
async def test_a_setting_too_long_for_us_to_read_is_refused(member):
    async with running(ENFORCING, engine="sglang") as rig:
        envoy = rig.open()
        await envoy.request(b'{"prompt":"a",%s}' % member, KEY, path=COMPLETIONS)
        assert error_of(envoy.client) == (400, "invalid_json")


@pytest.mark.parametrize(
    "fields",
    [
        {"query": LONG_PROMPT},
        {"query": [{"type": "text", "text": LONG_PROMPT[:250]}] * 20},
        {"query": "a", "instruct": LONG_PROMPT},
        {"query": "a", "instruction": LONG_PROMPT},
        {"query": "a", "chat_template_kwargs": {"instruction": LONG_PROMPT}},
    ],
    ids=["query", "query in parts", "instruct", "instruction", "template's argument"],
)
async def test_all_that_a_reranker_reads_with_each_document_is_billed_for_each(fields):
    body = encode({"model": "llama", "documents": ["a"] * 20, **fields})
    reply = encode([{"index": index, "score": 0.5} for index in range(20)])  # as from SGLang's Qwen3 reranker
    _, outcome = await exchange(body, reply, path="/v1/rerank", engine="sglang")
    assert 20 * 1000 < outcome.usage.input < 20 * 2000


@pytest.mark.parametrize(
    ("listed", "in_reply", "billed"),
    [(["llama"], "default", "llama"), (["other", "llama"], "llama", "llama"), ([], "llama", "llama")],
    ids=["SGLang's placeholder", "one of the pod's", "the pod lists none"],
)
async def test_a_request_that_names_no_model_is_billed_for_one_that_its_pod_has(listed, in_reply, billed):
    limited = ENFORCING | {"tenants": [tenant("acme", {"tokens": 10**6, "per": "day", "model": "llama"})]}
    reply = encode({"model": in_reply, "choices": [], "usage": usage(10, 5)})
    async with running(limited, {POD: listed}, engine="sglang") as rig:
        envoy = rig.open()
        await envoy.request(encode({"prompt": "a"}), KEY, path=COMPLETIONS)
        await envoy.respond([reply], JSON)
        outcome = rig.only_outcome()
        assert (outcome.model, outcome.cost, rig.charged) == (billed, 20_000, {"tokens": 15})
