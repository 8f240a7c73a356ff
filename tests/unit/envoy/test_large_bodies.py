"""Bodies that count against the memory budget, and chunks that are too large to read at once."""

import asyncio

import pytest

from extproc.domain.values import Usage
from extproc.envoy import messages
from extproc.envoy.wire.ext_proc_pb2 import ProcessingResponse
from testkit.chat import (
    ENFORCING,
    JSON,
    KEY,
    OK,
    ONE_AT_A_TIME,
    REPORTED,
    chat,
    completion,
    ending_of,
    error_of,
    events,
    large_chat,
    length_of,
    sent,
    streamed_chat,
    token,
    tokens_of,
)
from testkit.simulated_envoy import BUFFERED, DUPLEX, HANG_UPS, PARTIAL, STREAMED
from testkit.stream import POD, running

pytestmark = pytest.mark.usefixtures("transport")

KIB = 1024
LARGE = large_chat(400 * KIB)
BUDGET = {"requests": {"maxBodyBytes": 800 * KIB, "maxBufferedBytes": 600 * KIB}}

shown_request = pytest.mark.parametrize("mode", [STREAMED, BUFFERED, PARTIAL, DUPLEX])


@shown_request
@pytest.mark.parametrize("trailers", [False, True], ids=["length", "trailers"])
async def test_a_large_body_is_passed_on_whole_and_then_leaves_the_budget(trailers, mode):
    async with running(BUDGET) as rig:
        envoy = rig.open(mode)
        await envoy.request(LARGE, pieces=4, trailers=trailers)
        assert (envoy.upstream.body == LARGE, envoy.upstream.ended) == (True, True)
        if not (mode == STREAMED and trailers):
            assert "buffered_bytes" not in rig.held
        await envoy.respond([completion()], JSON)
        assert ending_of(rig.only_outcome()) == OK


@shown_request
async def test_a_declared_length_over_the_limit_is_refused_at_the_headers(mode):
    async with running(BUDGET) as rig:
        envoy = rig.open(mode)
        await envoy.request_headers({"content-length": str(800 * KIB + 1)})
        assert error_of(envoy.client) == (413, "request_too_large")
        assert ending_of(rig.only_outcome()) == ("rejected", 413, "request_too_large")


@shown_request
async def test_an_undeclared_body_is_refused_when_it_passes_the_limit(mode):
    async with running(BUDGET) as rig:
        envoy = rig.open(mode)
        await envoy.request(large_chat(800 * KIB + 1), pieces=4, trailers=True)
        assert error_of(envoy.client) == (413, "request_too_large")
        assert ending_of(rig.only_outcome()) == ("rejected", 413, "request_too_large")


@shown_request
@pytest.mark.parametrize("how", HANG_UPS)
async def test_a_full_budget_refuses_large_bodies_and_not_small_ones(how, mode):
    async with running(BUDGET) as rig:
        uploading = rig.open(mode)
        await uploading.request_headers(length_of(LARGE))
        assert rig.held["buffered_bytes"] == len(LARGE)

        refused, small, later = rig.open(mode), rig.open(mode), rig.open(mode)
        await refused.request(LARGE)
        assert error_of(refused.client) == (503, "overloaded")
        assert refused.client.headers["retry-after"] == "1"
        await small.request(large_chat(256 * KIB))
        assert (small.destination, rig.held["buffered_bytes"]) == (POD, len(LARGE))

        await uploading.hang_up(how)
        await later.request(LARGE)
        assert later.destination == POD


async def test_a_body_alone_may_be_larger_than_the_budget():
    async with running(BUDGET) as rig:
        envoy = rig.open()
        await envoy.request(large_chat(800 * KIB))
        assert envoy.destination == POD


@pytest.mark.parametrize("mode", [BUFFERED, DUPLEX])
@pytest.mark.parametrize("leaves", [False, True], ids=["admitted", "leaves"])
async def test_a_large_body_counts_while_it_is_queued(leaves, mode):
    async with running(ONE_AT_A_TIME | BUDGET) as rig:
        first, waiting = await sent(rig), rig.open(mode)
        await waiting.request(LARGE, KEY, pieces=2)
        assert (rig.held["buffered_bytes"], rig.held["queued_bytes"]) == (len(LARGE), len(LARGE))
        await (waiting if leaves else first).hang_up()
        await waiting.catch_up()
        assert len(waiting.upstream.body) == (0 if leaves else len(LARGE))
        assert not {"buffered_bytes", "queued_bytes"} & rig.held.keys()


@shown_request
@pytest.mark.parametrize("trailers", [False, True], ids=["length", "trailers"])
async def test_meter_only_lets_a_body_over_the_limit_by_unread(trailers, mode):
    body = large_chat(1200 * KIB)
    async with running(BUDGET | {"meterOnly": True}) as rig:
        envoy = rig.open(mode)
        await envoy.request(body, pieces=4, trailers=trailers)
        assert (envoy.upstream.body == body, envoy.upstream.ended) == (True, True)
        assert rig.held == {"open": 1}
        await envoy.respond([completion()], JSON)
        outcome = rig.only_outcome()
        assert (tokens_of(outcome), outcome.request.model, outcome.model) == (REPORTED, "", "llama")


def long_stream(model):
    return token(model) * 3000 + b"".join(events(model))


@pytest.mark.parametrize("model", ["llama", "chat"])
@pytest.mark.parametrize("response", [STREAMED, BUFFERED, DUPLEX])
async def test_a_large_chunk_of_events_is_passed_on_whole_and_counted(response, model):
    async with running(ENFORCING) as rig:
        envoy = rig.open(BUFFERED, response)
        await envoy.request(streamed_chat(model), KEY)
        await envoy.respond([long_stream("llama")])
        assert (envoy.client.body == long_stream(model), envoy.client.ended) == (True, True)
        if response == DUPLEX:
            assert max(len(reply.body or b"") for reply in envoy.replies) == 64 * KIB
        assert tokens_of(rig.only_outcome()) == REPORTED


@pytest.mark.parametrize("response", [STREAMED, BUFFERED, DUPLEX])
@pytest.mark.parametrize("size", [128 * KIB, 128 * KIB + 1, 5000 * KIB])
async def test_a_large_aliased_json_response_is_passed_on_whole_and_counted(size, response):
    text = "x" * (size - len(completion(text="")))
    async with running(ENFORCING) as rig:
        envoy = rig.open(BUFFERED, response)
        await envoy.request(chat("chat"), KEY)
        await envoy.respond([completion("llama", text)], JSON | {"content-length": str(size)})
        assert (envoy.client.body == completion("chat", text), envoy.client.ended) == (True, True)
        assert tokens_of(rig.only_outcome()) == REPORTED


async def test_a_large_chunk_does_not_hold_up_another_stream():
    async with running() as rig:
        large, small = await sent(rig), await sent(rig)
        await large.response_headers()
        await small.response_headers()
        large.post(response_body={"body": token() * 10_000 + b"".join(events())})
        await small.response_body(b"".join(events()))
        order = [envoy.client.headers["x-request-id"] for envoy in (small, large)]
        assert [outcome.request.id for outcome in rig.outcomes] == order


async def test_a_stream_that_is_cancelled_inside_a_large_chunk_settles():
    async with running(ENFORCING) as rig:
        envoy = await sent(rig)
        await envoy.response_headers()
        envoy.post(response_body={"body": token() * 10_000})
        for _ in range(5):
            await asyncio.sleep(0)
        await envoy.hang_up("cancelled")
        outcome = rig.only_outcome()
        assert outcome.result == "aborted"
        assert 0 < outcome.usage.output < 10_000


@pytest.mark.parametrize("size", [0, 119, 127, 128, 65_536, 2**21 - 8, 2**21])
@pytest.mark.parametrize(("direction", "part"), [("request", "body"), ("response", "headers")])
def test_a_reply_that_is_joined_from_parts_reads_as_one_message(direction, part, size):
    metadata = messages.usage_metadata(Usage(3, 4), "m", "t")
    reply = messages.reply(direction, part, setting={"a": "b"}, body=b"x" * size, metadata=metadata)
    message = ProcessingResponse.FromString(reply)
    common = getattr(message, f"{direction}_{part}").response
    [added] = common.header_mutation.set_headers
    assert (added.header.key, added.header.raw_value) == ("a", b"b")
    assert common.body_mutation.HasField("body")
    assert common.body_mutation.body == b"x" * size
    assert message.dynamic_metadata.fields["llm"].struct_value.fields["total_tokens"].number_value == 7


async def test_the_loop_turns_between_the_passes_over_a_large_request():
    async with running(ENFORCING) as rig:
        large = rig.open()
        body = large_chat(3 * 1024 * 1024)
        await large.request_headers(KEY | length_of(body))
        large.post(request_body={"body": body, "end_of_stream": True})
        turns = 0
        while not rig.leases:
            await asyncio.sleep(0)
            turns += 1
        assert turns >= 12
        await large.catch_up()
        assert large.upstream.body == body


@pytest.mark.parametrize(
    "more",
    [b"", b',"stream":true', b',"priority":-9', b',"messages":[]', b',"temperature":NaN'],
    ids=["no more", "options", "a dropped field", "a repeated key", "not quite JSON"],
)
async def test_a_very_large_request_is_edited_as_a_small_one_is(more):
    async def forwarded(text):
        envoy = rig.open()
        await envoy.request(b'{"messages": [{"content": "%s"}], "model": "chat"%s}' % (text, more), KEY)
        await envoy.hang_up()
        return envoy.upstream.body.replace(text, b"the text")

    async with running(ENFORCING) as rig:
        small = await forwarded(b"a few words")
        assert b'"llama"' in small
        assert await forwarded(b"a few words " * 180_000) == small
