"""`requests.deadlineSeconds`, at each stage of a request."""

import pytest

from testkit.chat import (
    DONE,
    ENFORCING,
    KEY,
    OK,
    ONE_AT_A_TIME,
    PROMPT_ESTIMATE,
    REPORTED,
    ending_of,
    error_of,
    events,
    sent,
    stream_error_of,
    streamed_chat,
    token,
    tokens_of,
)
from testkit.simulated_envoy import BUFFERED, DUPLEX, MODES, STREAMED
from testkit.stream import POD, running

pytestmark = pytest.mark.usefixtures("transport")

DEADLINE = {"requests": {"deadlineSeconds": 2}}
TIMED = ENFORCING | DEADLINE
GRACE_SECONDS = 5
TIMED_OUT = (504, "deadline_exceeded")
CUT_OFF = ("server_error", 200, "deadline_exceeded")

enforceable_request = pytest.mark.parametrize("request_mode", [BUFFERED, DUPLEX])


@enforceable_request
async def test_an_upload_that_outlasts_the_deadline_is_refused(request_mode):
    async with running(TIMED) as rig:
        envoy = rig.open(request_mode)
        await envoy.request_headers(KEY | {"content-length": str(2**20)})
        await rig.advance(1.9)
        assert envoy.closed is None
        await rig.advance(0.2)
        assert (error_of(envoy.client), envoy.closed) == (TIMED_OUT, "OK")
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage) == (("rejected", *TIMED_OUT), None)
        assert outcome.duration == pytest.approx(2)


@enforceable_request
async def test_the_deadline_ends_a_wait_for_limits(request_mode):
    async with running(TIMED, shared_limits=True) as rig:
        envoy = await sent(rig, request_mode)
        await rig.advance(2.1)
        assert error_of(envoy.client) == TIMED_OUT
        await rig.answer_claims()
        assert (ending_of(rig.only_outcome()), rig.charged) == (("rejected", *TIMED_OUT), {})


@enforceable_request
async def test_the_deadline_ends_a_wait_in_the_queue(request_mode):
    async with running(ONE_AT_A_TIME) as rig:
        await sent(rig)
        held_by_first = rig.held
        rig.reload(ONE_AT_A_TIME | DEADLINE)
        waiting = await sent(rig, request_mode)
        await rig.advance(2.1)
        assert error_of(waiting.client) == TIMED_OUT
        [outcome] = rig.outcomes
        assert (ending_of(outcome), outcome.usage) == (("rejected", *TIMED_OUT), None)
        assert outcome.queued == pytest.approx(2)
        assert (rig.held, rig.charged) == (held_by_first, {})


@pytest.mark.parametrize("response", [STREAMED, DUPLEX])
@pytest.mark.parametrize("request_mode", MODES)
async def test_a_server_that_never_answers_gives_a_timeout(request_mode, response):
    async with running(DEADLINE) as rig:
        envoy = await sent(rig, request_mode, response)
        await rig.advance(2.1)
        assert (error_of(envoy.client), envoy.closed) == (TIMED_OUT, "OK")
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.endpoint) == (("server_error", *TIMED_OUT), POD)


async def test_a_request_that_is_cut_off_before_any_response_is_billed_its_prompt():
    async with running(TIMED) as rig:
        await sent(rig)
        await rig.advance(2.1)
        assert tokens_of(rig.only_outcome()) == (PROMPT_ESTIMATE, 0, "estimated")
        assert rig.charged == {"requests": 1, "tokens": PROMPT_ESTIMATE}


async def test_a_response_that_envoy_is_still_buffering_is_replaced():
    async with running(TIMED) as rig:
        envoy = await sent(rig, BUFFERED, BUFFERED)
        await envoy.response_headers()
        await rig.advance(2.1)
        assert error_of(envoy.client) == TIMED_OUT
        assert ending_of(rig.only_outcome()) == ("server_error", *TIMED_OUT)


async def streaming(rig, response):
    envoy = await sent(rig, BUFFERED, response)
    await envoy.response_headers()
    await envoy.response_body(token())
    return envoy


async def test_the_first_chunk_past_the_deadline_carries_the_error_and_the_rest_is_dropped():
    async with running(TIMED) as rig:
        envoy = await streaming(rig, STREAMED)
        await rig.advance(2.1)
        assert (envoy.client.body, rig.outcomes) == (token(), [])
        await envoy.response_body(token())
        assert envoy.client.body.startswith(token() * 2)
        assert stream_error_of(envoy.client) == "deadline_exceeded"
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (CUT_OFF, (PROMPT_ESTIMATE, 2, "estimated"))

        ending = envoy.client.body
        await envoy.response_body(token())
        await envoy.response_body(DONE, end=True)
        assert (envoy.client.body, envoy.client.ended, envoy.was_reset) == (ending, True, False)


async def test_a_server_that_streams_on_past_the_grace_is_reset():
    async with running(TIMED) as rig:
        envoy = await streaming(rig, STREAMED)
        await rig.advance(2.1)
        await envoy.response_body(token())
        await rig.advance(GRACE_SECONDS - 0.2)
        assert not envoy.was_reset
        await rig.advance(0.2)
        assert (envoy.was_reset, envoy.closed) == (True, "OK")
        assert ending_of(rig.only_outcome()) == CUT_OFF


async def test_a_stalled_stream_is_reset_after_the_grace_and_billed_an_estimate():
    async with running(TIMED) as rig:
        envoy = await streaming(rig, STREAMED)
        await rig.advance(2 + GRACE_SECONDS - 0.1)
        assert (envoy.was_reset, rig.leases) == (False, {POD: 1})
        await rig.advance(0.2)
        assert (envoy.was_reset, envoy.closed) == (True, "OK")
        outcome = rig.only_outcome()
        assert ending_of(outcome) == ("server_error", *TIMED_OUT)
        assert (outcome.usage.input, outcome.usage.source) == (PROMPT_ESTIMATE, "estimated")


async def test_a_stalled_full_duplex_stream_ends_at_the_deadline_with_an_error_event():
    async with running(TIMED) as rig:
        envoy = await streaming(rig, DUPLEX)
        await rig.advance(2.1)
        assert stream_error_of(envoy.client) == "deadline_exceeded"
        assert (envoy.client.ended, envoy.was_reset) == (True, False)
        outcome = rig.only_outcome()
        assert ending_of(outcome) == CUT_OFF
        assert (outcome.usage.input, outcome.usage.source) == (PROMPT_ESTIMATE, "estimated")


async def test_a_stream_whose_model_has_finished_may_end_within_the_grace():
    async with running(TIMED) as rig:
        envoy = await sent(rig)
        await envoy.response_headers()
        await envoy.response_body(b"".join(events()[:3]))
        await rig.advance(3)
        for event in events()[3:]:
            await envoy.response_body(event)
        assert envoy.client.body == b"".join(events())
        outcome = rig.only_outcome()
        assert (ending_of(outcome), tokens_of(outcome)) == (OK, REPORTED)


@pytest.mark.parametrize("mode", [STREAMED, DUPLEX])
async def test_the_deadline_does_nothing_to_a_request_that_is_over(mode):
    async with running(TIMED) as rig:
        envoy = await sent(rig, DUPLEX, mode)
        await envoy.response_headers()
        await envoy.response_body(b"".join(events()))
        replies = list(envoy.replies)
        await rig.advance(3 + GRACE_SECONDS)
        assert envoy.replies == replies
        await envoy.response_body(b"", end=True)
        assert envoy.client.ended
        assert ending_of(rig.only_outcome()) == OK


@pytest.mark.parametrize("observing", [False, True], ids=["meter_only", "observability"])
async def test_there_is_no_deadline_when_only_watching(observing):
    async with running(DEADLINE | {"meterOnly": not observing}) as rig:
        envoy = rig.open(STREAMED, STREAMED, observing=observing)
        await envoy.request(streamed_chat())
        await rig.advance(3 + GRACE_SECONDS)
        await envoy.respond(events())
        assert envoy.client.body == b"".join(events())
        assert ending_of(rig.only_outcome()) == OK
