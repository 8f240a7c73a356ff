"""The ways that a stream ends: by its last event, a hang-up, a cut, or a reply of Envoy's own."""

import asyncio

import pytest

from testkit.chat import (
    DONE,
    ENFORCING,
    JSON,
    KEY,
    LEFT_EARLY,
    OK,
    ONE_AT_A_TIME,
    PROMPT_ESTIMATE,
    REPORTED,
    chat,
    completion,
    encode,
    ending_of,
    error_of,
    events,
    length_of,
    sent,
    stream_error_of,
    token,
    tokens_of,
)
from testkit.simulated_envoy import BUFFERED, DUPLEX, HANG_UPS, MODES, NONE, STREAMED
from testkit.stream import POD, running

pytestmark = pytest.mark.usefixtures("transport")

LEFT_MID_RESPONSE = ("aborted", 200, "connection_closed")

any_hang_up = pytest.mark.parametrize("how", HANG_UPS)
enforceable_request = pytest.mark.parametrize("request_mode", [BUFFERED, DUPLEX])
chunked_response = pytest.mark.parametrize("response", [STREAMED, DUPLEX])


@any_hang_up
@chunked_response
async def test_a_stream_is_over_at_its_last_event(response, how):
    async with running(ENFORCING) as rig:
        envoy = await sent(rig, BUFFERED, response)
        await envoy.response_headers()
        for event in events():
            assert rig.outcomes == []
            await envoy.response_body(event)
        assert ending_of(rig.only_outcome()) == OK
        await envoy.hang_up(how)
        assert tokens_of(rig.only_outcome()) == REPORTED


async def test_what_follows_the_last_event_is_echoed_in_full_duplex():
    async with running() as rig:
        envoy = await sent(rig, DUPLEX, DUPLEX)
        await envoy.respond([*events(), b": goodbye\n\n", b""])
        assert (envoy.client.body, envoy.client.ended) == (b"".join(events()) + b": goodbye\n\n", True)
        assert ending_of(rig.only_outcome()) == OK


async def test_a_response_is_over_when_its_declared_length_has_come():
    async with running(ENFORCING) as rig:
        envoy = await sent(rig)
        await envoy.response_headers(JSON | length_of(completion()))
        await envoy.response_body(completion())
        assert (envoy.closed, tokens_of(rig.only_outcome())) == ("OK", REPORTED)


async def test_envoy_has_an_estimate_from_the_start_and_the_count_with_the_chunk_that_holds_it():
    async with running() as rig:
        envoy = await sent(rig)
        await envoy.response_headers()
        assert envoy.usage["total_tokens"] == PROMPT_ESTIMATE
        [reply] = await envoy.response_body(token())
        assert (reply.body, reply.metadata) == (None, {})
        await rig.advance(1.5)
        await envoy.response_body(token())
        assert envoy.usage["total_tokens"] == PROMPT_ESTIMATE + 2
        await envoy.response_body(b"".join(events()[2:-1]))
        assert envoy.usage["total_tokens"] == 18


async def test_the_outcome_has_the_times_to_the_first_token_and_to_the_end():
    async with running() as rig:
        envoy = await sent(rig)
        await rig.advance(1)
        await envoy.response_headers()
        for event in events():
            await rig.advance(0.5)
            await envoy.response_body(event)
        outcome = rig.only_outcome()
        assert (outcome.queued, outcome.first_token, outcome.duration) == pytest.approx((0, 1.5, 3.5))


@any_hang_up
async def test_a_stream_with_no_message_is_no_request(how):
    async with running() as rig:
        envoy = rig.open()
        await envoy.catch_up()
        await envoy.hang_up(how)
        assert (rig.outcomes, rig.held) == ([], {})


@any_hang_up
@enforceable_request
async def test_a_client_that_leaves_while_uploading_is_charged_nothing(request_mode, how):
    async with running(ENFORCING) as rig:
        envoy = rig.open(request_mode)
        await envoy.request_headers(KEY | length_of(chat()))
        if request_mode == DUPLEX:
            await envoy.request_body(chat()[:50])
        await envoy.hang_up(how)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage, outcome.endpoint) == (LEFT_EARLY, None, "")
        assert rig.charged == {}


async def test_a_client_that_leaves_before_sending_its_body_is_not_in_the_ledger():
    async with running(ENFORCING) as rig:
        envoy = rig.open()
        await envoy.request_headers(KEY | length_of(chat()))
        await envoy.hang_up()
        assert rig.only_outcome().result == "aborted"
        assert rig.ledger == []


@any_hang_up
@enforceable_request
async def test_a_client_that_leaves_while_its_limits_are_checked_holds_nothing(request_mode, how):
    async with running(ENFORCING, shared_limits=True) as rig:
        envoy = await sent(rig, request_mode)
        assert rig.held == {"open": 1}
        await envoy.hang_up(how)
        await rig.answer_claims()
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage, rig.charged) == (LEFT_EARLY, None, {})


@any_hang_up
@pytest.mark.parametrize("turns", range(8))
async def test_a_client_that_leaves_as_its_reservation_is_granted_holds_nothing(turns, how):
    async with running(ENFORCING, shared_limits=True) as rig:
        envoy = await sent(rig)
        answering = asyncio.create_task(rig.answer_claims())
        for _ in range(turns):
            await asyncio.sleep(0)
        envoy.leave(how)
        await answering
        assert ending_of(rig.only_outcome()) == LEFT_EARLY


@any_hang_up
@enforceable_request
async def test_a_client_that_leaves_the_queue_gives_up_its_place_and_its_reservation(request_mode, how):
    async with running(ONE_AT_A_TIME) as rig:
        first = await sent(rig)
        held_by_first = rig.held
        waiting = await sent(rig, request_mode)
        assert rig.held["queued"] == 1
        await rig.advance(2)
        await waiting.hang_up(how)
        assert rig.held == held_by_first
        [outcome] = rig.outcomes
        assert (ending_of(outcome), outcome.usage, outcome.queued) == (LEFT_EARLY, None, pytest.approx(2))
        await first.respond(events())
        assert rig.held == {}


@any_hang_up
@pytest.mark.parametrize(
    "config", [ONE_AT_A_TIME, {"admission": ONE_AT_A_TIME["admission"]}], ids=["limits", "none"]
)
@pytest.mark.parametrize("turns", range(-4, 8))
async def test_a_lease_granted_as_its_client_leaves_passes_to_the_next_in_line(turns, config, how):
    async with running(config) as rig:
        first, leaving, last = [await sent(rig) for _ in range(3)]
        steps = [first.leave, lambda: leaving.leave(how)]
        earlier, later = steps if turns >= 0 else reversed(steps)
        earlier()
        for _ in range(abs(turns)):
            await asyncio.sleep(0)
        later()
        await last.catch_up()
        assert (last.destination, rig.leases) == (POD, {POD: 1})
        assert [ending_of(outcome) for outcome in rig.outcomes] == [LEFT_EARLY] * 2


@any_hang_up
@pytest.mark.parametrize("request_mode", MODES)
async def test_a_client_that_leaves_before_the_response_is_billed_its_prompt(request_mode, how):
    async with running() as rig:
        envoy = await sent(rig, request_mode)
        await envoy.hang_up(how)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.endpoint) == (LEFT_EARLY, POD)
        assert tokens_of(outcome) == (0 if request_mode == NONE else PROMPT_ESTIMATE, 0, "estimated")
        assert [counts.requests for counts in rig.ledger] == [1]


@any_hang_up
@chunked_response
@pytest.mark.parametrize("tokens", [0, 3])
async def test_a_client_that_leaves_mid_stream_is_billed_an_estimate(tokens, response, how):
    async with running(ENFORCING) as rig:
        envoy = await sent(rig, BUFFERED, response)
        await envoy.response_headers()
        for _ in range(tokens):
            await envoy.response_body(token())
        await envoy.hang_up(how)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (
            LEFT_MID_RESPONSE,
            (PROMPT_ESTIMATE, tokens, "estimated"),
        )
        assert rig.charged == {"requests": 1, "tokens": PROMPT_ESTIMATE + tokens}


@any_hang_up
async def test_a_client_that_leaves_after_the_usage_is_billed_what_was_reported(how):
    async with running(ENFORCING) as rig:
        envoy = await sent(rig)
        await envoy.response_headers()
        await envoy.response_body(b"".join(events()[:-1]))
        await envoy.hang_up(how)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (LEFT_MID_RESPONSE, REPORTED)


@pytest.mark.parametrize(
    ("response", "trailers"), [(STREAMED, False), (BUFFERED, False), (DUPLEX, False), (DUPLEX, True)]
)
async def test_a_stream_that_is_cut_short_ends_with_an_error_event(response, trailers):
    async with running(ENFORCING) as rig:
        envoy = await sent(rig, BUFFERED, response)
        await envoy.respond([token(), token()], trailers=trailers)
        assert envoy.client.body.startswith(token() * 2)
        assert (stream_error_of(envoy.client), envoy.client.ended) == ("stream_truncated", True)
        outcome = rig.only_outcome()
        assert ending_of(outcome) == ("server_error", 200, "stream_truncated")
        assert tokens_of(outcome) == (PROMPT_ESTIMATE, 2, "estimated")


async def test_a_stream_that_is_cut_short_by_trailers_is_a_server_error():
    async with running(ENFORCING) as rig:
        envoy = await sent(rig)
        await envoy.respond([token()], trailers=True)
        assert envoy.kinds[-1] == "response_trailers"
        assert ending_of(rig.only_outcome()) == ("server_error", 200, "stream_truncated")


@chunked_response
async def test_a_stream_that_finishes_without_its_last_event_is_whole(response):
    async with running(ENFORCING) as rig:
        envoy = await sent(rig, BUFFERED, response)
        await envoy.respond(events()[:-1])
        assert envoy.client.body == b"".join(events()[:-1])
        assert ending_of(rig.only_outcome()) == OK


async def test_a_servers_error_event_is_passed_on_and_is_the_outcome():
    chunks = [token(), b'data: {"error":{"type":"server_error","code":"engine_dead"}}\n\n', DONE]
    async with running(ENFORCING) as rig:
        envoy = await sent(rig)
        await envoy.respond(chunks)
        assert envoy.client.body == b"".join(chunks)
        assert ending_of(rig.only_outcome()) == ("server_error", 200, "engine_dead")


@pytest.mark.parametrize("response", [STREAMED, BUFFERED, DUPLEX])
@pytest.mark.parametrize(("status", "result"), [(400, "client_error"), (503, "server_error")])
async def test_a_servers_error_response_is_passed_on_and_bills_no_tokens(status, result, response):
    body = encode({"error": {"message": "No.", "type": "some_error", "code": "its_code"}})
    async with running(ENFORCING) as rig:
        envoy = await sent(rig, BUFFERED, response)
        await envoy.respond([body], JSON, status=status)
        assert (envoy.client.status, envoy.client.body, envoy.usage) == (status, body, None)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage) == ((result, status, "its_code"), None)
        assert rig.charged == {"requests": 1}


@pytest.mark.parametrize("text", [b"Envoy's own words", b""], ids=["text", "empty"])
@pytest.mark.parametrize("response", MODES)
@pytest.mark.parametrize(
    ("status", "code", "result"),
    [
        (429, "rate_limit_exceeded", "rejected"),
        (502, "upstream_error", "server_error"),
        (503, "upstream_unavailable", "server_error"),
        (504, "upstream_timeout", "server_error"),
    ],
)
async def test_envoys_error_for_a_placed_request_gets_the_apis_shape(status, code, result, response, text):
    async with running() as rig:
        envoy = await sent(rig, BUFFERED, response)
        await envoy.local_reply(status, text)
        assert error_of(envoy.client) == (status, code)
        outcome = rig.only_outcome()
        usage = (PROMPT_ESTIMATE, 0, "estimated") if status == 504 else None  # a server had it
        assert (ending_of(outcome), tokens_of(outcome)) == ((result, status, code), usage)
        assert envoy.client.headers["x-request-id"] == outcome.request.id


@chunked_response
@enforceable_request
@pytest.mark.parametrize("has_headers", [False, True], ids=["first", "after_headers"])
@pytest.mark.parametrize(("status", "code"), [(408, "request_timeout"), (413, "request_too_large")])
async def test_envoys_error_before_the_body_is_a_rejection(status, code, has_headers, request_mode, response):
    async with running(ENFORCING) as rig:
        envoy = rig.open(request_mode, response)
        if has_headers:
            await envoy.request_headers(KEY | {"content-length": str(2**20)})
        await envoy.local_reply(status)
        assert error_of(envoy.client) == (status, code)
        outcome = rig.only_outcome()
        assert ending_of(outcome) == ("rejected", status, code)
        assert (outcome.request.tenant, rig.ledger) == ("acme" if has_headers else "unknown", [])


@enforceable_request
async def test_envoys_error_takes_a_request_out_of_the_queue(request_mode):
    async with running(ONE_AT_A_TIME) as rig:
        await sent(rig)
        held_by_first = rig.held
        waiting = await sent(rig, request_mode)
        await waiting.local_reply(504)
        assert error_of(waiting.client) == (504, "upstream_timeout")
        assert [ending_of(outcome) for outcome in rig.outcomes] == [("rejected", 504, "upstream_timeout")]
        assert (rig.held, rig.charged) == (held_by_first, {})


async def test_envoys_error_while_limits_are_checked_leaves_nothing_reserved():
    async with running(ENFORCING, shared_limits=True) as rig:
        envoy = await sent(rig)
        await envoy.local_reply(504)
        await rig.answer_claims()
        assert error_of(envoy.client) == (504, "upstream_timeout")
        assert rig.only_outcome().result == "rejected"


@chunked_response
async def test_an_operators_own_refusal_keeps_its_words(response):
    async with running(ENFORCING) as rig:
        envoy = await sent(rig, BUFFERED, response)
        await envoy.local_reply(403, b"RBAC: access denied")
        assert (envoy.client.status, envoy.client.body, envoy.client.ended) == (
            403,
            b"RBAC: access denied",
            True,
        )
        assert ending_of(rig.only_outcome()) == ("rejected", 403, "refused_by_envoy")
        assert rig.charged == {}
