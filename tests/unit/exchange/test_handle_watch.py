"""No client gets a reply that a vLLM decoder may have written from a stale handle. The lease is 30 s."""

import json
from contextlib import asynccontextmanager

import pytest

from testkit.chat import JSON, KEY, OK, chat, ending_of, events
from testkit.prefiller import DECODED, begin, forwarded, pair
from testkit.stream import OTHER_POD, POD

EXPIRED = ("server_error", 503, "prefill_expired")
both_ways = pytest.mark.parametrize("stream", [False, True])


class Split:
    """A request whose decoder has just been sent the handle."""

    def __init__(self, rig, prefiller, envoy, stream):
        self.rig = rig
        self.envoy = envoy
        self._prefiller = prefiller
        self._stream = stream

    async def probe(self, seconds, *, expired=7, waiting=1):
        """Lets time pass, with a reading of both pods each second."""
        for _ in range(seconds):
            await self.rig.advance(1)
            self.rig.read_load(self._prefiller.address, expired_handles=expired)
            self.rig.read_load(POD, waiting=waiting, running=1)
        await self.rig.advance(0.2)

    async def write(self):
        """The decoder's first output. A stream's headers came when it was sent the request."""
        if self._stream:
            await self.envoy.response_body(events()[0])
        else:
            await self.envoy.response_headers(JSON)

    async def finish(self):
        await self.envoy.response_body(b"".join(events()[1:]) if self._stream else DECODED, end=True)

    @property
    def is_passed_on(self):
        return b"word" in self.envoy.client.body if self._stream else self.envoy.client.status == 200

    def check_refused_for_free(self):
        outcome = self.rig.only_outcome()
        assert (ending_of(outcome), outcome.usage, self.rig.charged) == (EXPIRED, None, {})
        assert not self.is_passed_on


@asynccontextmanager
async def split(stream):
    async with pair() as (rig, prefiller):
        envoy = await begin(rig, prefiller, chat(stream=stream))
        prefiller.answer()
        await forwarded(envoy)
        if stream:
            await envoy.response_headers()
        yield Split(rig, prefiller, envoy, stream)


@both_ways
async def test_a_reply_that_begins_within_the_lease_needs_no_reading_however_long_it_takes(stream):
    async with split(stream) as request:
        await request.rig.advance(28)
        await request.write()
        assert request.is_passed_on
        await request.probe(40, expired=99)
        await request.finish()
        assert ending_of(request.rig.only_outcome()) == OK


@both_ways
async def test_a_decoder_that_has_not_begun_is_hung_up_on_once_a_lease_runs_out(stream):
    async with split(stream) as request:
        await request.probe(45)
        assert not request.envoy.closed
        await request.probe(1, expired=8)
        request.check_refused_for_free()


@both_ways
@pytest.mark.parametrize("has_expired", [False, True])
async def test_a_late_reply_is_held_until_the_prefillers_next_reading(stream, has_expired):
    async with split(stream) as request:
        await request.probe(45)
        await request.write()
        await request.rig.advance(0.5)
        assert not request.is_passed_on
        await request.probe(1, expired=7 + has_expired)
        if has_expired:
            request.check_refused_for_free()
        else:
            assert request.is_passed_on
            await request.finish()
            assert ending_of(request.rig.only_outcome()) == OK


async def test_other_requests_leases_matter_only_while_ours_is_in_doubt():
    async with split(stream=False) as request:
        await request.probe(10, waiting=0)
        await request.probe(23, waiting=0, expired=8)
        await request.probe(60, waiting=0, expired=9)
        await request.write()
        assert request.is_passed_on


@both_ways
@pytest.mark.parametrize("waiting", [0, 1])
async def test_with_no_count_of_leases_a_decoder_with_a_queue_is_hung_up_on_before_the_lease_ends(
    stream, waiting
):
    async with split(stream) as request:
        await request.probe(29, expired=None, waiting=waiting)
        if waiting:
            request.check_refused_for_free()
        else:
            await request.rig.advance(60)
            await request.write()
            assert request.is_passed_on


@pytest.mark.parametrize("waiting", [0, 1])
async def test_a_prefiller_that_stops_answering_vouches_for_nothing(waiting):
    async with split(stream=False) as request:
        await request.probe(29, waiting=waiting)
        await request.rig.advance(10)
        assert bool(request.envoy.closed) == bool(waiting)


@both_ways
async def test_a_decoder_whose_metrics_are_off_gets_unstreamed_requests_whole(stream):
    async with pair() as (rig, prefiller):
        rig.read_load(POD)
        prefiller.answer()
        envoy = rig.open()
        await envoy.request(chat(stream=stream), KEY)
        assert ("kv_transfer_params" in await forwarded(envoy)) == stream


@pytest.mark.parametrize(
    ("first_decoder", "status"), [("is down", 200), ("is up", 503), ("is not heard of", 503)]
)
async def test_a_retry_is_trusted_only_if_the_first_decoder_cannot_have_spent_the_handle(
    first_decoder, status
):
    async with split(stream=False) as request:
        await request.envoy.response_headers(JSON, served_by=OTHER_POD)
        await request.rig.advance(1)
        assert not request.envoy.client.status
        if first_decoder == "is down":
            request.rig.find_unreachable(POD)
        elif first_decoder == "is up":
            request.rig.read_load(POD, running=0)
        await request.rig.advance(5 if first_decoder == "is not heard of" else 0.2)
        assert request.envoy.client.status == status


async def test_a_retry_needs_no_proof_where_envoy_retries_no_status():
    async with pair({"routing": {"retryOn": []}}) as (rig, prefiller):
        envoy = await begin(rig, prefiller)
        prefiller.answer()
        await forwarded(envoy)
        await envoy.respond([DECODED], JSON, served_by=OTHER_POD)
        assert ending_of(rig.only_outcome()) == OK


@pytest.mark.parametrize(
    ("routing", "is_split"), [({}, False), ({"retryOn": []}, True), ({"retryOn": [503]}, True)]
)
async def test_labels_alone_split_nothing_that_envoy_would_retry_unasked(routing, is_split):
    async with pair({"routing": routing}, pool={"prefill": None}) as (rig, prefiller):
        prefiller.answer()
        for _ in range(20):  # for a prompt to be worth splitting, it must stall others
            busy = rig.open()
            await busy.request(chat(stream=True))
        envoy = rig.open()
        await envoy.request(chat(messages=[{"role": "user", "content": "many words " * 5000}]))
        assert ("kv_transfer_params" in await forwarded(envoy)) == is_split


async def test_a_decoder_that_is_turning_requests_away_gets_them_whole_so_that_envoy_may_retry():
    async with split(stream=False) as request:
        await request.envoy.respond([b"{}"], JSON, status=503)
        await request.rig.advance(2)
        envoy = request.rig.open()
        await envoy.request(chat(), KEY)
        assert await forwarded(envoy) == json.loads(chat())
        await envoy.respond([DECODED], JSON, served_by=OTHER_POD)
        outcome = request.rig.outcomes[-1]
        assert (ending_of(outcome), outcome.pick.split.reason) == (OK, "may_retry")
