"""A replica that is short of CPU, on a clock that the test sets."""

import json

import pytest

from testkit.chat import ENFORCING, KEY, OK, REPORTED, chat, ending_of, error_of, events, sent, tokens_of
from testkit.stream import running
from testkit.tenants import signed, tenant

SHED = (503, "gateway_overloaded")
RANKED = {"tenants": [tenant("low", priority=-5), tenant("middle"), tenant("high", priority=100)]}


async def admitted(rig):
    """Those of the RANKED tenants whose next request goes on."""
    names = []
    for name in ("low", "middle", "high"):
        envoy = rig.open()
        await envoy.request(chat(), signed(name))
        names += [name] if envoy.destination else []
        await envoy.hang_up()
    return names


async def interval_sent(rig, path="/v1/chat/completions", stream=True, **fields):
    envoy = rig.open()
    await envoy.request(chat(stream=stream, **fields), KEY, path=path)
    await envoy.hang_up()
    return json.loads(envoy.upstream.body).get("stream_interval")


async def test_a_lasting_lag_refuses_new_requests_unread_while_open_streams_go_on():
    async with running(ENFORCING) as rig:
        streaming = await sent(rig)
        rig.run_late(6, lag=0.3)
        late = rig.open()
        await late.request_headers(KEY, path="/v1/messages")
        await streaming.respond(events())

        assert (late.client.status, late.client.headers["retry-after"]) == (503, "1")
        assert json.loads(late.client.body)["type"] == "error"
        assert streaming.client.body == b"".join(events())
        assert [ending_of(outcome) for outcome in rig.outcomes] == [("rejected", *SHED), OK]
        assert tokens_of(rig.outcomes[1]) == REPORTED


@pytest.mark.parametrize(
    ("lag", "expected"), [(0.2, ["low", "middle", "high"]), (0.3, ["middle", "high"]), (1, ["high"]), (2, [])]
)
async def test_the_lowest_priority_is_refused_first(lag, expected):
    async with running(RANKED) as rig:
        await admitted(rig)
        rig.run_late(10, lag=lag)
        assert await admitted(rig) == expected


async def test_a_priority_that_no_longer_sends_shields_nobody():
    async with running(RANKED) as rig:
        await admitted(rig)
        await rig.advance(61)
        rig.run_late(6, lag=0.3)
        envoy = rig.open()
        await envoy.request(chat(), signed("middle"))
        assert error_of(envoy.client) == SHED


async def test_a_batch_line_is_put_off_and_not_failed():
    async with running() as rig:
        rig.run_late(6, lag=0.3)
        line = rig.run_line(chat())
        await rig.advance(0.1)
        assert (line.result().verdict, line.result().retryable) == (None, True)


@pytest.mark.parametrize(("seconds", "lag"), [(60, 60), (4, 0.3)], ids=["one long job", "a burst"])
async def test_being_late_now_and_then_refuses_nothing(seconds, lag):
    async with running(RANKED) as rig:
        for _ in range(3):
            rig.run_late(seconds, lag=lag, cores=1)
            assert len(await admitted(rig)) == 3
            rig.run_late(5, lag=0.001)


async def test_requests_are_taken_as_soon_as_the_lag_is_gone_and_refused_as_soon_as_it_is_back():
    async with running(RANKED) as rig:
        rig.run_late(12, lag=2)
        rig.run_late(0.1, lag=0.01)
        assert len(await admitted(rig)) == 3
        rig.run_late(1, lag=2)
        assert await admitted(rig) == []


@pytest.mark.parametrize("config", [{"admission": {"maxLagSeconds": 0}}, {"meterOnly": True}])
async def test_refusals_can_be_turned_off(config):
    async with running(config) as rig:
        rig.run_late(20, lag=3)
        assert (await sent(rig)).upstream.ended


@pytest.mark.parametrize(
    ("lag", "cores", "expected"), [(0.001, 0.9, 8), (0.06, 0.1, 8), (0.001, 0.5, None), (0.06, 0.01, None)]
)
async def test_larger_chunks_are_asked_for_only_while_cpu_is_short(lag, cores, expected):
    async with running(ENFORCING) as rig:
        rig.run_late(2, lag=lag, cores=cores)
        assert await interval_sent(rig) is None
        rig.run_late(2, lag=lag, cores=cores)
        assert await interval_sent(rig) == expected
        rig.run_late(4, lag=0.001)
        assert await interval_sent(rig) is None


async def test_larger_chunks_come_before_any_refusal():
    async with running(ENFORCING) as rig:
        rig.run_late(4, lag=0.5, cores=0.01)
        assert await interval_sent(rig) == 8


async def test_larger_chunks_outlast_a_lull_after_which_refusals_would_begin_at_once():
    async with running(ENFORCING) as rig:
        rig.run_late(10, lag=0.5)
        rig.run_late(4, lag=0.001)
        assert await interval_sent(rig) == 8


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 4),
        ({"path": "/v1/completions"}, 4),
        ({"stream_interval": 1}, 1),
        ({"stream_interval": 32}, 32),
        ({"stream_interval": 33}, None),
        ({"stream_interval": "1000"}, None),
        ({"stream": False}, None),
        ({"tools": [{"type": "function"}]}, None),
        ({"path": "/v1/responses"}, None),
        ({"path": "/v1/messages"}, None),
    ],
    ids=str,
)
async def test_a_set_chunk_size_yields_to_the_clients_own(fields, expected):
    async with running(ENFORCING | {"requests": {"tokensPerChunk": 4}}) as rig:
        assert await interval_sent(rig, **fields) == expected


@pytest.mark.parametrize(
    ("config", "engine"),
    [({"requests": {"tokensPerChunk": 1}}, "vllm"), ({"meterOnly": True}, "vllm"), ({}, "sglang"), ({}, "")],
)
async def test_chunks_are_left_alone_where_we_may_not_or_cannot_ask(config, engine):
    async with running(config, engine=engine) as rig:
        rig.run_late(4, lag=0.1, cores=1)
        assert await interval_sent(rig) is None
