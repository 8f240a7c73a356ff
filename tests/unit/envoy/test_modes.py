"""Each pair of body modes, on requests that go well."""

import json

import pytest

from testkit.chat import (
    ALIASED,
    ENFORCING,
    JSON,
    KEY,
    OK,
    PROMPT_ESTIMATE,
    REPORTED,
    chat,
    completion,
    ending_of,
    error_of,
    events,
    length_of,
    streamed_chat,
    token,
    tokens_of,
)
from testkit.simulated_envoy import BUFFERED, DESTINATION, DUPLEX, MODES, NONE, PARTIAL, STREAMED
from testkit.stream import OTHER_POD, POD, running

pytestmark = pytest.mark.usefixtures("transport")

ASKING_FOR_USAGE = chat(stream=True, stream_options={"include_usage": True})
PICKS_BY_BODY = (BUFFERED, PARTIAL, DUPLEX)
SHOWS_WHOLE_RESPONSE = (STREAMED, BUFFERED, DUPLEX)
TWO_MODELS = {POD: ["llama"], OTHER_POD: ["qwen"]}

either_ending = pytest.mark.parametrize("trailers", [False, True], ids=["end_of_stream", "trailers"])


@either_ending
@pytest.mark.parametrize("response", MODES)
@pytest.mark.parametrize("request_mode", MODES)
async def test_a_stream_passes_unchanged_and_settles_once(request_mode, response, trailers):
    async with running() as rig:
        envoy = rig.open(request_mode, response)
        await envoy.request(streamed_chat(), pieces=3, trailers=trailers)
        assert (envoy.upstream.body, envoy.upstream.ended) == (streamed_chat(), True)
        assert envoy.destination == POD
        assert rig.leases == {POD: 1}

        await envoy.respond(events(), trailers=trailers)
        assert (envoy.client.body, envoy.client.ended) == (b"".join(events()), True)
        outcome = rig.only_outcome()
        assert ending_of(outcome) == OK
        assert outcome.endpoint == POD
        assert envoy.client.headers["x-request-id"] == outcome.request.id
        if response == NONE:
            assert outcome.usage.source == "estimated"
        else:
            assert tokens_of(outcome) == REPORTED
            assert envoy.usage["total_tokens"] == 18
        # Closing a full-duplex stream would lose what Envoy has sent and not had back.
        assert envoy.closed == (None if DUPLEX in (request_mode, response) else "OK")


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("response", [STREAMED, BUFFERED, PARTIAL, DUPLEX])
@pytest.mark.parametrize("request_mode", MODES)
async def test_a_json_response_passes_unchanged_and_is_counted(request_mode, response, has_length):
    body = completion()
    async with running() as rig:
        envoy = rig.open(request_mode, response)
        await envoy.request(chat(), pieces=2)
        await envoy.respond([body[:40], body[40:], b""], JSON | (length_of(body) if has_length else {}))
        assert envoy.upstream.body == chat()
        assert (envoy.client.body, envoy.client.ended) == (body, True)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (OK, REPORTED)


@either_ending
@pytest.mark.parametrize("response", SHOWS_WHOLE_RESPONSE)
@pytest.mark.parametrize("request_mode", [BUFFERED, DUPLEX])
async def test_an_aliased_stream_is_rewritten_both_ways_and_billed(request_mode, response, trailers):
    async with running(ENFORCING) as rig:
        envoy = rig.open(request_mode, response)
        await envoy.request(chat("chat", stream=True), KEY, pieces=3, trailers=trailers)
        assert json.loads(envoy.upstream.body) == json.loads(streamed_chat("llama"))
        assert rig.held["reserved"] > 0

        await envoy.respond(events(), trailers=trailers)
        assert (envoy.client.body, envoy.client.ended) == (b"".join(events("chat", usage=False)), True)
        assert envoy.client.headers["x-extproc-model"] == "llama"
        assert envoy.client.headers["x-ratelimit-remaining-requests"] == "99"
        counts = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}
        assert envoy.usage == {**counts, "model": "llama", "tenant": "acme"}
        outcome = rig.only_outcome()
        assert (outcome.request.tenant, outcome.request.model, outcome.model) == ("acme", "chat", "llama")
        assert (ending_of(outcome), tokens_of(outcome), outcome.cost) == (OK, REPORTED, 25_000)
        assert rig.charged == {"requests": 1, "tokens": 18}


@pytest.mark.parametrize(
    ("response", "ending"),
    [
        *((mode, ending) for mode in SHOWS_WHOLE_RESPONSE for ending in ("length", "end_of_stream")),
        (BUFFERED, "trailers"),
        (DUPLEX, "trailers"),
        (STREAMED, "trailers"),
    ],
)
@pytest.mark.parametrize("request_mode", PICKS_BY_BODY)
async def test_the_client_gets_the_whole_of_an_aliased_json_response(request_mode, response, ending):
    body = completion()
    async with running(ALIASED) as rig:
        envoy = rig.open(request_mode, response)
        await envoy.request(chat("chat"))
        assert envoy.upstream.body == chat("llama")
        headers = JSON | (length_of(body) if ending == "length" else {})
        await envoy.respond([body[:40], body[40:]], headers, trailers=ending == "trailers")
        assert (envoy.client.body, envoy.client.ended) == (completion("chat"), True)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (OK, REPORTED)


@pytest.mark.parametrize(
    ("mode", "at_headers", "at_body", "steering_reply"),
    [
        (STREAMED, ["request_headers"], ["request_body"], 0),
        (BUFFERED, ["request_headers"], ["request_body"], 1),
        (PARTIAL, ["request_headers"], ["request_body"], 1),
        (DUPLEX, [], ["request_headers", "request_body"], 0),
    ],
)
async def test_the_pick_is_in_the_reply_that_can_steer(mode, at_headers, at_body, steering_reply):
    async with running() as rig:
        envoy = rig.open(mode)
        await envoy.request_headers(length_of(chat()))
        assert envoy.kinds == at_headers
        await envoy.request_body(chat(), end=True)
        assert envoy.kinds == at_headers + at_body
        [steering] = [reply for reply in envoy.replies if DESTINATION in reply.headers]
        assert steering is envoy.replies[steering_reply]
        assert steering.headers == {DESTINATION: POD, "x-extproc-pool": "pool", "x-extproc-tenant": "default"}
        assert steering.metadata == {"envoy.lb": {DESTINATION: POD}}
        assert steering.clears_route


@pytest.mark.parametrize("mode", PICKS_BY_BODY)
async def test_the_pick_follows_the_model_in_the_body(mode):
    async with running(pods=TWO_MODELS) as rig:
        for pod, [model] in TWO_MODELS.items():
            envoy = rig.open(mode)
            await envoy.request(chat(model), pieces=2)
            assert envoy.upstream.headers[DESTINATION] == pod


@pytest.mark.parametrize("mode", MODES)
async def test_a_client_cannot_set_our_headers_or_ask_for_compression(mode):
    forged = {
        DESTINATION: OTHER_POD,
        "x-extproc-pool": "x",
        "x-extproc-tenant": "x",
        "accept-encoding": "gzip",
    }
    async with running() as rig:
        envoy = rig.open(mode)
        await envoy.request(chat(), forged)
        sent = [envoy.upstream.headers.get(name) for name in forged]
        assert sent == [POD, "pool", "default", None]


@pytest.mark.parametrize("mode", MODES)
async def test_a_request_and_a_response_without_bodies_settle_at_their_headers(mode):
    async with running() as rig:
        envoy = rig.open(mode, mode)
        await envoy.request(b"", method="GET", path="/version")
        assert (envoy.destination, envoy.upstream.ended) == (POD, True)
        await envoy.respond([], status=204)
        assert envoy.kinds == ["request_headers", "response_headers"]
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage) == (("ok", 204, ""), None)


@pytest.mark.parametrize("has_length", [True, False])
async def test_a_streamed_request_is_held_to_ask_for_usage_only_if_it_has_a_length(has_length):
    body = chat(stream=True)
    async with running() as rig:
        envoy = rig.open(STREAMED)
        await envoy.request_headers(length_of(body) if has_length else {})
        await envoy.request_body(body[:50])
        assert envoy.upstream.body == (b"" if has_length else body[:50])
        await envoy.request_body(body[50:], end=True)
        assert json.loads(envoy.upstream.body) == json.loads(ASKING_FOR_USAGE if has_length else body)
        await envoy.respond(events(usage=has_length))
        assert envoy.client.body == b"".join(events(usage=False))
        assert tokens_of(rig.only_outcome()) == (
            REPORTED if has_length else (PROMPT_ESTIMATE, 2, "estimated")
        )


@pytest.mark.parametrize("response", [NONE, PARTIAL])
async def test_usage_is_not_asked_for_where_it_could_not_be_hidden(response):
    async with running() as rig:
        envoy = rig.open(BUFFERED, response)
        await envoy.request(chat(stream=True))
        assert envoy.upstream.body == chat(stream=True)


async def test_bodies_past_envoys_partial_buffer_go_by_unread():
    async with running() as rig:
        envoy = rig.open(PARTIAL, PARTIAL)
        await envoy.request_headers(length_of(chat()))
        await envoy.request_body(chat()[:50])
        assert (envoy.destination, envoy.upstream.body) == (POD, chat()[:50])
        await envoy.response_headers()
        await envoy.response_body(token())
        assert (envoy.client.body, envoy.closed) == (token(), "OK")
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome), outcome.request.model) == (
            OK,
            (0, 1, "estimated"),
            "",
        )


@pytest.mark.parametrize("mode", [STREAMED, BUFFERED, DUPLEX])
async def test_a_last_chunk_that_comes_twice_is_placed_once(mode):
    async with running() as rig:
        envoy = rig.open(mode)
        await envoy.request(chat())
        replies = await envoy.request_body(chat(), end=True)
        assert [(reply.body, reply.headers) for reply in replies] == ([] if mode == DUPLEX else [(None, {})])
        assert rig.leases == {POD: 1}


@pytest.mark.parametrize(
    ("request_mode", "response"),
    [(NONE, STREAMED), (STREAMED, STREAMED), (BUFFERED, NONE), (BUFFERED, PARTIAL)],
)
async def test_a_mode_that_hides_a_body_is_refused_when_enforcing(request_mode, response):
    async with running(ENFORCING) as rig:
        envoy = rig.open(request_mode, response)
        await envoy.request(chat(), KEY)
        assert envoy.kinds == ["immediate_response"]
        assert error_of(envoy.client) == (500, "unusable_body_mode")
        assert ending_of(rig.only_outcome()) == ("rejected", 500, "unusable_body_mode")


async def test_a_body_past_envoys_partial_buffer_is_refused_when_enforcing():
    async with running(ENFORCING) as rig:
        envoy = rig.open(PARTIAL)
        await envoy.request_headers(KEY | length_of(chat()))
        await envoy.request_body(chat()[:50])
        assert error_of(envoy.client) == (500, "unusable_body_mode")
        assert rig.only_outcome().result == "rejected"


@pytest.mark.parametrize(("is_picker", "modes"), [(False, (BUFFERED, STREAMED)), (True, (DUPLEX, DUPLEX))])
async def test_a_proxy_that_names_no_modes_is_taken_to_use_those_of_its_installation(is_picker, modes):
    async with running(ENFORCING | {"requests": {"assumeFullDuplex": is_picker}}) as rig:
        envoy = rig.open(*modes, says_modes=False)
        await envoy.request(streamed_chat("chat"), KEY)
        await envoy.respond(events())
        assert (envoy.destination, envoy.upstream.body) == (POD, streamed_chat())
        assert envoy.client.body == b"".join(events("chat"))
        assert tokens_of(rig.only_outcome()) == REPORTED


@pytest.mark.parametrize("mode", [STREAMED, BUFFERED, DUPLEX])
async def test_a_response_whose_headers_are_skipped_is_counted(mode):
    async with running() as rig:
        envoy = rig.open(BUFFERED, mode)
        await envoy.request(streamed_chat())
        await envoy.response_body(b"".join(events()), end=True)
        assert envoy.client.body == b"".join(events())
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (OK, REPORTED)


async def test_a_request_whose_headers_are_skipped_is_placed_by_its_body():
    async with running(pods=TWO_MODELS) as rig:
        envoy = rig.open()
        await envoy.request_body(chat("qwen"), end=True)
        assert envoy.destination == OTHER_POD
        await envoy.respond([completion("qwen")], JSON)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome), outcome.request.tenant) == (OK, REPORTED, "default")


async def test_skipping_the_headers_does_not_skip_the_key():
    async with running(ENFORCING) as rig:
        envoy = rig.open()
        await envoy.request_body(chat(), end=True)
        assert error_of(envoy.client) == (401, "missing_api_key")
        assert rig.only_outcome().result == "rejected"


@either_ending
@pytest.mark.parametrize(("headers", "tenant"), [(KEY, "acme"), ({}, "unknown")])
async def test_observability_mode_counts_and_never_replies(headers, tenant, trailers):
    async with running(ENFORCING) as rig:
        envoy = rig.open(STREAMED, STREAMED, observing=True)
        await envoy.request(chat(stream=True), headers, pieces=3)
        assert rig.held == {"open": 1}
        await envoy.respond(events(), trailers=trailers, served_by=POD)
        assert envoy.replies == []
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (OK, REPORTED)
        assert (outcome.request.tenant, outcome.model, outcome.endpoint) == (tenant, "llama", POD)


@pytest.mark.parametrize("response", MODES)
@pytest.mark.parametrize("request_mode", MODES)
async def test_meter_only_counts_and_neither_picks_nor_refuses(request_mode, response):
    async with running({**ENFORCING, "meterOnly": True}) as rig:
        envoy = rig.open(request_mode, response)
        await envoy.request(streamed_chat("chat"), {DESTINATION: OTHER_POD}, pieces=2)
        assert (envoy.upstream.body, envoy.destination) == (streamed_chat("chat"), "")
        assert rig.held == {"open": 1}
        await envoy.respond(events(), served_by=POD)
        assert envoy.client.body == b"".join(events())
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.request.tenant, outcome.endpoint) == (OK, "unknown", POD)
        assert (tokens_of(outcome) == REPORTED) == (response != NONE)


async def test_meter_only_counts_an_open_response_against_the_pod_that_envoy_chose():
    async with running({"meterOnly": True}) as rig:
        envoy = rig.open()
        await envoy.request(chat(stream=True))
        assert json.loads(envoy.upstream.body) == json.loads(ASKING_FOR_USAGE)
        await envoy.response_headers(served_by=POD)
        assert rig.leases == {POD: 1}
