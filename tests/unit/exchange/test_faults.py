"""Bugs of our own, injected. One in guarding refuses the request; one in watching leaves its bytes intact."""

import pytest

from testkit.chat import ENFORCING, OK, ONE_AT_A_TIME, ending_of, error_of, events, sent, streamed_chat, token
from testkit.simulated_envoy import BUFFERED, DUPLEX
from testkit.stream import running


@pytest.mark.parametrize("mode", [BUFFERED, DUPLEX])
@pytest.mark.parametrize("step", ["identify", "parse", "reserve", "pick", "rewrite"])
async def test_a_fault_in_admitting_refuses_the_request(step, mode):
    async with running(ENFORCING) as rig:
        with rig.fault_in(step):
            envoy = await sent(rig, mode)
        assert (error_of(envoy.client), envoy.destination) == ((500, "internal_error"), "")
        outcome = rig.only_outcome()
        assert (outcome.status, outcome.error_code, outcome.usage) == (500, "internal_error", None)
        assert rig.faults == 1


async def test_a_fault_after_a_wait_in_the_queue_gives_back_the_lease():
    async with running(ONE_AT_A_TIME) as rig:
        first, waiting = await sent(rig), await sent(rig)
        with rig.fault_in("rewrite"):
            await first.hang_up()
            await waiting.catch_up()
        assert error_of(waiting.client) == (500, "internal_error")
        assert (rig.held, rig.faults) == ({}, 1)


@pytest.mark.parametrize("step", ["identify", "parse", "rewrite"])
async def test_a_fault_when_only_metering_lets_the_request_by(step):
    async with running({"meterOnly": True}) as rig:
        with rig.fault_in(step):
            envoy = await sent(rig)
        await envoy.respond(events())
        assert "immediate_response" not in envoy.kinds
        assert (envoy.upstream.body, envoy.client.body) == (streamed_chat(), b"".join(events()))
        assert (rig.only_outcome().request.path, rig.faults) == ("/v1/chat/completions", 1)


@pytest.mark.parametrize("tokens", [1, 1000], ids=["small_chunk", "large_chunk"])
async def test_a_fault_in_reading_a_response_leaves_the_clients_bytes_intact(tokens):
    chunks = [token() * tokens, *events()]
    async with running(ENFORCING) as rig:
        envoy = await sent(rig)
        with rig.fault_in("read response"):
            await envoy.respond(chunks)
        assert (envoy.client.body == b"".join(chunks), envoy.client.ended) == (True, True)
        assert (rig.only_outcome().status, rig.faults) == (200, 1)


async def test_a_fault_in_one_reader_of_outcomes_does_not_reach_the_others():
    async with running(ENFORCING) as rig:
        with rig.fault_in("ledger"):
            envoy = await sent(rig)
            await envoy.respond(events())
            assert (ending_of(rig.only_outcome()), rig.faults) == (OK, 1)


async def test_a_fault_while_settling_still_gives_back_the_lease_and_the_reservation():
    async with running(ENFORCING) as rig:
        envoy = await sent(rig)
        with rig.fault_in("price"):
            await envoy.respond(events())
        assert (envoy.client.body, envoy.closed) == (b"".join(events()), "OK")
        assert (rig.only_outcome().request.tenant, rig.faults) == ("acme", 1)
