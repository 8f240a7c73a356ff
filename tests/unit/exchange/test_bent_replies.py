"""A client that shapes its server's reply, or provokes an error, still pays for the work."""

import json

import pytest

from testkit.chat import ENFORCING, JSON, KEY, chat, encode, length_of, tokens_of
from testkit.stream import POD, running

SPEED = 100
MIB = 2**20
PROSE = "The keeper lit the lamp. " * 100
USAGE = {"input_tokens": 1500, "output_tokens": 900, "input_tokens_details": {"cached_tokens": 0}}
FALSE_COUNTS = {"usage": {"input_tokens": 1, "output_tokens": 1}, "x": {"timings": {}}, "timings": {"a": "{"}}
TOOLS = [{"description": '{\\"usage":{', "parameters": FALSE_COUNTS | {"b": "{"}}]


async def send(rig, path, **fields):
    envoy = rig.open()
    await envoy.request(encode({"model": "llama", **fields}), KEY, path=path)
    return envoy


async def work(rig, seconds, is_step_a_token=True):
    for _ in range(seconds * 4):
        await rig.advance(0.25)
        rig.read_steps(POD, SPEED / 4, is_step_a_token)


def in_chunks(body, size):
    return [body[at : at + size] for at in range(0, len(body), size)]


def event(kind, **fields):
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode({"type": kind, **fields}))


@pytest.mark.parametrize("size", [65_521, MIB, 20 * MIB])
@pytest.mark.parametrize("padded", ["instructions", "user"])
@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
async def test_an_oversize_response_is_billed_its_servers_counts_whatever_it_echoes(stream, padded, size):
    response = {"instructions": "", "tools": TOOLS, "status": "completed", "usage": USAGE, "user": "}"}
    response[padded] += "x" * 9 * MIB
    body = encode(response)
    if stream:
        zeros = {"status": "in_progress", "usage": {"input_tokens": 0, "output_tokens": 0}}
        body = event("response.created", response=response | zeros)
        body += event("response.output_text.delta", delta="Hi")
        body += event("response.completed", response=response)
    async with running(ENFORCING) as rig:
        envoy = await send(rig, "/v1/responses", input="Hi", stream=stream)
        await envoy.respond(in_chunks(body, size), *([] if stream else [JSON | length_of(body)]))
        assert tokens_of(rig.only_outcome()) == (1500, 900, "reported")
        assert envoy.client.body == body


async def test_the_end_of_an_oversize_event_is_not_taken_for_an_event():
    start, end = event("response.created", response={"user": "x" * 9 * MIB + "error: no"}).split(b"error")
    async with running(ENFORCING) as rig:
        envoy = await send(rig, "/v1/responses", input="Hi", stream=True)
        completed = event("response.completed", response={"usage": USAGE})
        await envoy.respond([start, b"error" + end + completed])
        assert (rig.only_outcome().result, tokens_of(rig.outcomes[0])) == ("ok", (1500, 900, "reported"))


async def test_an_echoed_delta_does_not_hide_the_time_before_the_text():
    async with running(ENFORCING) as rig:
        envoy = await send(rig, "/v1/responses", input="Hi", stream=True, include_reasoning=False)
        await envoy.response_headers()
        await envoy.response_body(event("response.created", response={"metadata": {"delta": "x"}}))
        await work(rig, 10, is_step_a_token=False)
        await envoy.response_body(event("response.output_text.delta", delta="Hi"))
        await envoy.hang_up()
        assert rig.only_outcome().usage.output == pytest.approx(300, abs=2)


@pytest.mark.parametrize(
    ("engine", "choices", "cached"),
    [("vllm", 1, 1488), ("vllm", 2, None), ("sglang", 2, None), ("llama.cpp", 2, 1488)],
)
async def test_a_prompt_that_one_choice_read_for_another_is_not_billed_as_cached(engine, choices, cached):
    usage = {"prompt_tokens": 1500, "completion_tokens": 8, "prompt_tokens_details": {"cached_tokens": 1488}}
    finished = [{"index": at, "finish_reason": "length"} for at in range(choices)]
    body = encode({"choices": finished, "usage": usage})
    async with running(ENFORCING, engine=engine) as rig:
        envoy = rig.open()
        await envoy.request(chat(n=choices), KEY)
        await envoy.respond([body], JSON | length_of(body))
        assert rig.only_outcome().usage.cached_input == cached


CUT_CALL = "Unterminated string starting at: line 1 column 10 (char 9)"
TOO_LONG = {"type": "exceed_context_size_error", "message": "request (3000 tokens) exceeds the context"}


@pytest.mark.parametrize(
    ("path", "fields", "error", "is_billed"),
    [
        ("/v1/completions", {"prompt": [PROSE, "a"]}, TOO_LONG, True),
        ("/v1/completions", {"prompt": [PROSE, "a"], "stream": True}, TOO_LONG, True),
        ("/v1/completions", {"prompt": [PROSE, "a"]}, {"message": "Prompt contains invalid tokens"}, True),
        ("/v1/completions", {"prompt": [PROSE, "a"]}, {"message": "Failed to parse grammar"}, False),
        ("/v1/completions", {"prompt": PROSE, "n": 2}, TOO_LONG, False),
        ("/v1/responses", {"input": PROSE}, {"message": "'utf-8' codec can't encode character"}, True),
        ("/v1/messages", {"system": PROSE}, {"message": CUT_CALL}, True),
        ("/v1/chat/completions", {"messages": [PROSE]}, {"message": CUT_CALL}, False),
    ],
)
async def test_an_error_is_billed_only_if_it_comes_after_the_work(path, fields, error, is_billed):
    async with running(ENFORCING) as rig:
        envoy = await send(rig, path, max_tokens=50, max_output_tokens=50, **fields)
        await work(rig, 2)
        await envoy.respond([encode({"error": error})], JSON, status=400)
        usage = rig.only_outcome().usage
        assert (usage.input > 500 and usage.output >= 50) if is_billed else usage is None


async def test_echo_takes_nothing_off_the_output_of_an_engine_that_ignores_it():
    replies = [{"content": "the cat " * 60, "probs": [0] * MIB * 2, "stop": True} for _ in range(2)]
    body = encode(replies)
    async with running(ENFORCING, engine="llama.cpp") as rig:
        envoy = await send(rig, "/completions", prompt=[PROSE, PROSE], echo=True)
        await envoy.respond(in_chunks(body, MIB), JSON | length_of(body))
        assert rig.only_outcome().usage.output > 120


@pytest.mark.parametrize(("reasons", "output"), [(["stop", "length"], 200), (["stop", *["length"] * 2], 400)])
async def test_choices_that_a_reply_does_not_count_are_billed_the_pods_steps(reasons, output):
    choices = [{"index": at, "finish_reason": each, "text": " the" * 20} for at, each in enumerate(reasons)]
    body = encode({"choices": choices, "timings": {"prompt_n": 4, "predicted_n": 1}})
    async with running(ENFORCING, engine="llama.cpp") as rig:
        envoy = await send(rig, "/v1/completions", prompt=["a"] * len(reasons), max_tokens=200)
        await work(rig, 2)
        await envoy.respond([body], JSON | length_of(body))
        assert rig.only_outcome().usage.output == pytest.approx(output, abs=2)


async def test_an_escaped_role_still_counts_its_message():
    plain = json.dumps({"model": "llama", "input": [{"role": "user", "content": "yes"}] * 100}).encode()
    async with running(ENFORCING) as rig:
        for body in (plain, plain.replace(b"role", rb"r\u006Fle")):
            envoy = rig.open()
            await envoy.request(body, KEY, path="/v1/responses")
            await envoy.hang_up()
        assert rig.outcomes[1].usage.input >= rig.outcomes[0].usage.input > 500
