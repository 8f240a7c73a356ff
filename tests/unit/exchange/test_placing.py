"""Where a request goes, and when: the queue, Envoy's hints and retries, and stored responses."""

import json

import pytest

from testkit.chat import (
    ENFORCING,
    JSON,
    KEY,
    LIMITS,
    OK,
    ONE_AT_A_TIME,
    chat,
    encode,
    ending_of,
    error_of,
    events,
    sent,
    streamed_chat,
)
from testkit.simulated_envoy import BUFFERED, DESTINATION, DUPLEX, STREAMED
from testkit.stream import OTHER_POD, POD, running
from testkit.tenants import signed, tenant

TWO_PODS = {POD: ["llama"], OTHER_POD: ["llama"]}
TWO_MODELS = {POD: ["llama"], OTHER_POD: ["qwen"]}


def queueing(**admission):
    return ENFORCING | {"admission": {"maxRequestsPerEndpoint": 1, **admission}}


@pytest.mark.parametrize("trailers", [False, True], ids=["end_of_stream", "trailers"])
@pytest.mark.parametrize("mode", [BUFFERED, DUPLEX])
async def test_a_queued_aliased_stream_is_sent_when_there_is_room(mode, trailers):
    async with running(ONE_AT_A_TIME) as rig:
        first, second = await sent(rig), rig.open(mode)
        await second.request(streamed_chat("chat"), KEY, pieces=2, trailers=trailers)
        await rig.advance(3)
        assert (second.destination, second.upstream.body, rig.held["queued"]) == ("", b"", 1)

        await first.respond(events())
        await second.catch_up()
        assert (second.destination, second.upstream.body, second.upstream.ended) == (
            POD,
            streamed_chat(),
            True,
        )
        await second.respond(events())
        assert second.client.body == b"".join(events("chat"))
        assert [outcome.queued for outcome in rig.outcomes] == pytest.approx([0, 3])
        assert [outcome.wait_reason for outcome in rig.outcomes] == ["", "full"]
        assert (rig.held, rig.charged) == ({}, {"requests": 2, "tokens": 36})


async def test_a_streamed_request_waits_at_its_headers_and_loses_none_of_its_body():
    async with running({"admission": {"maxRequestsPerEndpoint": 1}}) as rig:
        first, second = await sent(rig, STREAMED), rig.open(STREAMED)
        await second.request(streamed_chat(), pieces=3)
        assert second.replies == []
        await first.respond(events())
        await second.catch_up()
        assert (second.destination, second.upstream.body) == (POD, streamed_chat())


async def test_a_request_waits_for_its_shared_limits_and_is_then_sent():
    async with running(ENFORCING, shared_limits=True) as rig:
        envoy = await sent(rig)
        assert envoy.destination == ""
        await rig.answer_claims()
        await envoy.respond(events())
        assert (envoy.destination, ending_of(rig.only_outcome())) == (POD, OK)


async def test_the_higher_priority_leaves_the_queue_first():
    async with running(ONE_AT_A_TIME | {"tenants": [tenant("acme"), tenant("urgent", priority=1)]}) as rig:
        first, usual, urgent = await sent(rig), await sent(rig), rig.open()
        await urgent.request(chat(), signed("urgent"))
        await first.respond(events())
        await rig.advance(0)
        assert (usual.destination, urgent.destination) == ("", POD)


async def test_a_request_that_has_waited_its_longest_is_sent_anyway():
    async with running(queueing(maxWaitSeconds=2)) as rig:
        await sent(rig)
        waiting = await sent(rig)
        await rig.advance(1.9)
        assert waiting.destination == ""
        await rig.advance(0.2)
        assert (waiting.destination, rig.leases) == (POD, {POD: 2})


@pytest.mark.parametrize("mode", [BUFFERED, DUPLEX])
@pytest.mark.parametrize("bound", [{"maxWaitSeconds": 2}, {"maxQueued": 0}, {"maxQueuedBytes": 10}], ids=min)
async def test_a_request_past_a_bound_of_the_queue_is_refused_and_holds_nothing(bound, mode):
    async with running(queueing(overflow="reject", **bound)) as rig:
        await sent(rig)
        held_by_first = rig.held
        refused = await sent(rig, mode)
        await rig.advance(2.1 if "maxWaitSeconds" in bound else 0)
        assert error_of(refused.client) == (429, "overloaded")
        assert [ending_of(outcome) for outcome in rig.outcomes] == [("rejected", 429, "overloaded")]
        assert (rig.held, rig.charged) == (held_by_first, {})


async def test_a_queued_request_goes_to_a_pod_that_appears():
    async with running(ONE_AT_A_TIME) as rig:
        await sent(rig)
        waiting = await sent(rig)
        rig.set_pods(TWO_PODS)
        await rig.advance(0.1)
        assert waiting.destination == OTHER_POD


async def test_a_queued_request_is_refused_when_the_last_pod_goes():
    async with running(ONE_AT_A_TIME) as rig:
        first, waiting = await sent(rig), await sent(rig)
        rig.set_pods({})
        await rig.advance(0.1)
        assert error_of(waiting.client) == (503, "no_ready_endpoint")
        await first.respond(events())
        assert (ending_of(rig.outcomes[-1]), rig.held) == (OK, {})


@pytest.mark.parametrize("subset", [[OTHER_POD], OTHER_POD, [OTHER_POD.partition(":")[0]]])
async def test_the_pick_stays_inside_envoys_subset(subset):
    async with running(pods=TWO_PODS) as rig:
        for _ in range(2):
            envoy = rig.open()
            await envoy.request(chat(), subset=subset)
            assert envoy.upstream.headers[DESTINATION] == OTHER_POD


async def test_an_empty_subset_is_refused():
    async with running() as rig:
        envoy = rig.open()
        await envoy.request(chat(), subset=[])
        assert error_of(envoy.client) == (503, "no_ready_endpoint")


async def test_the_lease_moves_to_the_pod_that_answered_after_a_retry():
    async with running(pods=TWO_PODS) as rig:
        envoy = await sent(rig)
        pick, fallback = envoy.upstream.headers[DESTINATION].split(",")
        await envoy.response_headers(served_by=fallback)
        assert rig.leases == {fallback: 1}
        await envoy.response_body(b"".join(events()))
        outcome = rig.only_outcome()
        assert (outcome.pick.endpoint, outcome.endpoint) == (pick, fallback)


async def test_a_confined_tenant_never_gets_the_answer_of_another_models_pod():
    async with running({"tenants": [tenant("acme", *LIMITS, models=["llama"])]}, TWO_MODELS) as rig:
        envoy = await sent(rig)
        await envoy.respond(events("qwen"), served_by=OTHER_POD)
        assert error_of(envoy.client) == (502, "wrong_endpoint")
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage) == (("server_error", 502, "wrong_endpoint"), None)


@pytest.mark.parametrize(("upstream_key", "authorization"), [(None, None), ("pods-key", "Bearer pods-key")])
async def test_a_tenants_key_never_reaches_a_pod(upstream_key, authorization):
    async with running(ENFORCING | {"upstreamApiKey": upstream_key}) as rig:
        envoy = rig.open()
        await envoy.request(chat(), KEY | {"x-api-key": "another"})
        headers = envoy.upstream.headers
        assert (headers.get("authorization"), headers.get("x-api-key")) == (authorization, None)
        assert headers["x-extproc-tenant"] == "acme"


async def create_response(rig, response_id, model, caller="acme", **fields):
    envoy = rig.open()
    await envoy.request(
        encode({"model": model, "input": response_id, **fields}), signed(caller), path="/v1/responses"
    )
    usage = {"input_tokens": 11, "output_tokens": 7}
    await envoy.respond([encode({"id": response_id, "status": "completed", "usage": usage})], JSON)
    return envoy


@pytest.mark.parametrize(
    ("pods", "model"),
    [(TWO_PODS, "llama"), (TWO_MODELS, "split")],
    ids=["model", "weighted_alias"],
)
async def test_follow_ups_go_to_the_pod_that_holds_the_response(pods, model):
    split = {"name": "split", "targets": [{"model": "llama", "weight": 1}, {"model": "qwen", "weight": 1}]}
    async with running({"models": [split], "tenants": [tenant("acme")]}, pods) as rig:
        home = (await create_response(rig, "resp_0", model)).destination
        for number in range(1, 25):
            follow_up = await create_response(rig, f"resp_{number}", model, previous_response_id="resp_0")
            assert follow_up.upstream.headers[DESTINATION] == home
            assert [json.loads(follow_up.upstream.body)["model"]] == pods[home]


async def test_a_stored_response_is_fetched_from_its_pod_and_only_by_its_tenant():
    async with running({"tenants": [tenant("acme"), tenant("other")]}, TWO_PODS) as rig:
        home = (await create_response(rig, "resp_0", "llama")).destination
        owner, stranger = rig.open(), rig.open()
        await owner.request(b"", KEY, method="GET", path="/v1/responses/resp_0")
        await stranger.request(b"", signed("other"), method="GET", path="/v1/responses/resp_0")
        assert owner.upstream.headers[DESTINATION] == home
        assert error_of(stranger.client) == (404, "response_not_found")
