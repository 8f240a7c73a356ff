"""An alias's other targets and fallbacks, pools that wake, and prompts that fit only some pods."""

import json

import pytest

from testkit.chat import (
    JSON,
    KEY,
    OK,
    chat,
    completion,
    encode,
    ending_of,
    error_of,
    events,
    streamed_chat,
    token,
)
from testkit.stream import OTHER_POD, POD, running
from testkit.tenants import tenant

ALIAS = {"name": "chat", "targets": [{"model": "llama"}], "fallbacks": [{"model": "qwen"}]}
PRICES = [{"model": "llama", "input": 1, "output": 1}, {"model": "qwen", "input": 10, "output": 10}]


def config(alias=ALIAS, wake=None, limits=({"spend": 5, "per": "hour"},), **settings):
    main = {"name": "pool", "endpoints": [], "models": ["llama"]} | ({"wake": wake} if wake else {})
    pools = [main, {"name": "spare", "endpoints": [], "models": ["qwen"]}]
    return {
        "pools": pools,
        "models": [alias],
        "prices": PRICES,
        "tenants": [tenant("acme", *limits)],
        **settings,
    }


def add_spare(rig, **options):
    rig.set_pods({OTHER_POD: ["qwen"]}, "spare", **options)


async def ask(rig, body=None, **options):
    envoy = rig.open()
    await envoy.request(body or streamed_chat("chat"), KEY, **options)
    return envoy


async def fail(envoy, status=503):
    await envoy.respond([b'{"error":{"message":"no"}}'], JSON, status=status)


async def test_a_request_stays_on_its_target_while_that_can_serve():
    async with running(config()) as rig:
        add_spare(rig)
        envoy = await ask(rig)
        await envoy.respond(events())
        assert (envoy.destination, rig.only_outcome().request.fallback_reason) == (POD, "")


async def test_with_no_pod_a_request_is_served_priced_and_recorded_as_the_fallback():
    async with running(config(), {}) as rig:
        add_spare(rig)
        envoy = await ask(rig)
        await envoy.respond(events("qwen"))
        outcome = rig.only_outcome()
        assert (envoy.destination, envoy.upstream.body) == (OTHER_POD, streamed_chat("qwen"))
        assert envoy.client.body == b"".join(events("chat"))
        assert (envoy.client.headers["x-extproc-model"], envoy.client.headers["x-extproc-fallback"]) == (
            "qwen",
            "no_endpoint",
        )
        assert (outcome.model, outcome.pool, outcome.request.fallback_reason) == (
            "qwen",
            "spare",
            "no_endpoint",
        )
        assert outcome.cost == rig.charged["spend"] == 18 * 10 * 1000

        rig.set_pods({POD: ["llama"]})
        assert (await ask(rig)).destination == POD


@pytest.mark.parametrize(
    "alias",
    [ALIAS, {"name": "chat", "targets": [{"model": "llama", "weight": 90}, {"model": "qwen", "weight": 10}]}],
    ids=["fallback", "other_target"],
)
@pytest.mark.slow
async def test_traffic_leaves_failing_pods_and_comes_back(alias):
    async with running(config(alias)) as rig:
        add_spare(rig)
        failed = 0
        for _ in range(120):
            envoy = await ask(rig)
            failed += envoy.destination == POD
            await (fail(envoy) if envoy.destination == POD else envoy.respond(events()))
            await rig.advance(0.05)
        assert failed < 12

        back = []
        for _ in range(80):
            envoy = await ask(rig)
            back.append(envoy.destination == POD)
            await envoy.respond(events())
            await rig.advance(1)
        assert sum(back[60:]) >= 15


async def test_a_full_pool_is_left_only_after_the_wait_and_nothing_stays_reserved_for_it():
    settings = config(ALIAS | {"fallbackAfterSeconds": 2}, admission={"maxRequestsPerEndpoint": 1})
    async with running(settings) as rig:
        add_spare(rig)
        first, second = await ask(rig), await ask(rig)
        await rig.advance(0.5)
        third = await ask(rig)
        await rig.advance(1.4)
        assert (first.destination, second.destination) == (POD, "")
        await rig.advance(1)
        # The fallback is full now too, so the third keeps its place.
        assert (second.destination, third.destination, rig.held["queued"]) == (OTHER_POD, "", 1)
        await first.respond(events())
        await third.catch_up()
        assert third.destination == POD
        await second.respond(events())
        await third.respond(events())
        assert rig.held == {}
        assert [each.request.fallback_reason for each in rig.outcomes] == ["", "full", ""]
        assert rig.outcomes[1].queued == pytest.approx(2.1, abs=0.15)


@pytest.mark.parametrize(("overflow", "destination"), [("send", POD), ("reject", OTHER_POD)])
async def test_with_no_wait_set_only_a_request_that_would_be_refused_leaves_a_full_pool(
    overflow, destination
):
    admission = {"maxRequestsPerEndpoint": 1, "maxWaitSeconds": 5, "overflow": overflow}
    async with running(config(admission=admission)) as rig:
        add_spare(rig)
        _, second = await ask(rig), await ask(rig)
        await rig.advance(4.9)
        assert second.destination == ""
        await rig.advance(0.2)
        assert second.destination == destination


async def test_a_waiting_request_moves_on_when_its_pool_loses_its_last_pod():
    async with running(config(admission={"maxRequestsPerEndpoint": 1})) as rig:
        add_spare(rig)
        _, second = await ask(rig), await ask(rig)
        rig.set_pods({})
        await rig.advance(0.3)
        assert second.destination == OTHER_POD


async def test_a_limit_on_the_fallback_refuses_what_would_go_there():
    async with running(config(limits=[{"spend": 0.005, "per": "hour"}]), {}) as rig:
        add_spare(rig)
        body = chat("chat", max_tokens=1000)
        assert error_of((await ask(rig, body)).client) == (429, "request_exceeds_limit")
        rig.set_pods({POD: ["llama"]})
        assert (await ask(rig, body)).destination == POD


async def test_with_nothing_to_serve_it_a_request_gets_503():
    async with running(config(), {}) as rig:
        assert error_of((await ask(rig)).client) == (503, "no_ready_endpoint")
        assert rig.only_outcome().request.fallback_reason == ""


async def test_a_long_prompt_goes_to_the_pods_that_fit_it_and_the_card_says_so():
    async with running(config(), {}) as rig:
        rig.set_pods({POD: ["llama"], OTHER_POD: ["llama"]}, context={POD: 4096, OTHER_POD: 131072})
        long = encode({"model": "llama", "prompt": "some words " * 9000})
        assert {(await ask(rig, long, path="/v1/completions")).destination for _ in range(8)} == {OTHER_POD}
        assert (await ask(rig)).destination.startswith(POD)
        card = await ask(rig, b" ", method="GET", path="/v1/models/llama")
        assert json.loads(card.client.body)["max_model_len"] == 131072


@pytest.mark.parametrize(("spare_context", "destination"), [(131072, OTHER_POD), (2048, POD)])
async def test_a_request_that_cannot_fit_falls_back_if_it_fits_there(spare_context, destination):
    async with running(config(), {}) as rig:
        rig.set_pods({POD: ["llama"]}, context={POD: 4096})
        add_spare(rig, context={OTHER_POD: spare_context})
        envoy = await ask(rig, chat("chat", max_tokens=8000))
        await envoy.respond([completion()], JSON)
        reason = "prompt_too_long" if destination == OTHER_POD else ""
        assert (envoy.destination, rig.only_outcome().request.fallback_reason) == (destination, reason)


async def respond_with(rig, response_id, **fields):
    envoy = await ask(rig, encode({"model": "chat", "input": "Hello", **fields}), path="/v1/responses")
    if envoy.destination:
        usage = {"input_tokens": 11, "output_tokens": 7}
        await envoy.respond([encode({"id": response_id, "status": "completed", "usage": usage})], JSON)
    return envoy


async def test_a_stored_response_never_moves():
    async with running(config()) as rig:
        add_spare(rig)
        await respond_with(rig, "resp_main")
        rig.set_pods({})
        follow_up = await respond_with(rig, "resp_1", previous_response_id="resp_main")
        assert error_of(follow_up.client) == (503, "no_ready_endpoint")

        await respond_with(rig, "resp_spare")
        rig.set_pods({POD: ["llama"]})
        follow_up = await respond_with(rig, "resp_2", previous_response_id="resp_spare")
        assert (follow_up.destination, json.loads(follow_up.upstream.body)["model"]) == (OTHER_POD, "qwen")


async def test_a_batch_line_waits_for_its_own_pool():
    async with running(config(wake={"maxWaitSeconds": 60}), {}) as rig:
        add_spare(rig)
        attempt = await rig.run_line(chat("chat"), tenant="acme")
        assert (attempt.verdict, attempt.retryable, rig.demand["pool"]) == (None, True, 0)


WAKING = config({"name": "chat", "targets": [{"model": "llama"}]}, {"maxWaitSeconds": 40})


async def test_requests_wait_for_a_pool_at_zero_and_then_flow_a_few_at_a_time():
    async with running(WAKING, {}) as rig:
        assert rig.demand == {"pool": 0, "spare": 0}
        waiting = [await ask(rig) for _ in range(40)]
        await rig.advance(31)
        assert (rig.held["queued"], rig.demand["pool"]) == (40, 40)

        rig.set_pods({POD: ["llama"]})
        await rig.advance(1.9)
        late = await ask(rig)
        assert rig.leases == {}  # Envoy may not know the pod yet
        await rig.advance(0.3)
        assert [each.destination for each in waiting] == [POD] * 8 + [""] * 32
        await rig.advance(2)
        assert (rig.leases, rig.demand["pool"]) == ({POD: 41}, 41)
        for envoy in (*waiting, late):
            await envoy.respond(events())
        assert ({ending_of(each) for each in rig.outcomes}, rig.demand["pool"]) == ({OK}, 0)


async def test_a_pool_that_has_pods_from_the_start_is_not_held_back():
    async with running(WAKING) as rig:
        assert {(await ask(rig)).destination for _ in range(20)} == {POD}


async def test_a_pool_that_does_not_wake_in_time_gives_503_and_costs_nothing():
    async with running(WAKING, {}) as rig:
        envoy = await ask(rig)
        await rig.advance(39)
        assert not envoy.client.ended
        await rig.advance(1.1)
        assert (error_of(envoy.client), rig.charged, rig.demand["pool"]) == (
            (503, "no_ready_endpoint"),
            {},
            0,
        )


async def test_requests_for_a_pool_at_zero_keep_to_the_queues_bounds():
    async with running(WAKING | {"admission": {"maxQueued": 2}}, {}) as rig:
        first, second, third = await ask(rig), await ask(rig), await ask(rig)
        assert error_of(third.client) == (503, "no_ready_endpoint")
        await second.hang_up()
        assert (first.client.ended, rig.demand["pool"]) == (False, 1)


async def test_a_queued_request_waits_on_when_its_pool_goes_to_zero():
    async with running(WAKING | {"admission": {"maxRequestsPerEndpoint": 1, "maxWaitSeconds": 5}}) as rig:
        first, second = await ask(rig), await ask(rig)
        rig.set_pods({})
        await first.hang_up()
        await rig.advance(10)
        rig.set_pods({OTHER_POD: ["llama"]})
        await rig.advance(2.1)
        assert second.destination == OTHER_POD


async def test_a_request_that_falls_back_still_wakes_the_pool():
    async with running(config(wake={"maxWaitSeconds": 20}), {}) as rig:
        add_spare(rig)
        first, second = await ask(rig), await ask(rig)
        assert (first.destination, rig.demand) == (OTHER_POD, {"pool": 2, "spare": 2})
        await first.respond(events())
        await second.respond(events())
        await rig.advance(19)
        assert rig.demand == {"pool": 1, "spare": 0}
        assert rig.outcomes[0].request.fallback_reason == "waking"
        await rig.advance(2)
        assert rig.demand == {"pool": 0, "spare": 0}


FIRST_TOKEN = config(requests={"firstTokenSeconds": 10})


async def test_silence_before_the_headers_gets_504():
    async with running(FIRST_TOKEN) as rig:
        envoy = await ask(rig)
        await rig.advance(9.9)
        assert not envoy.client.ended
        await rig.advance(0.2)
        assert error_of(envoy.client) == (504, "first_token_timeout")
        assert ending_of(rig.only_outcome()) == ("server_error", 504, "first_token_timeout")


async def test_silence_after_the_headers_resets_the_stream():
    async with running(FIRST_TOKEN) as rig:
        envoy = await ask(rig)
        await envoy.response_headers()
        await rig.advance(10.1)
        assert (envoy.was_reset, rig.only_outcome().error_code) == (True, "first_token_timeout")


async def test_the_bound_on_silence_caps_neither_a_long_stream_nor_an_unstreamed_reply():
    async with running(FIRST_TOKEN) as rig:
        stream, whole = await ask(rig), await ask(rig, chat("chat"))
        await stream.response_headers()
        await stream.response_body(token())
        await rig.advance(20)
        for chunk in events():
            await stream.response_body(chunk)
        await whole.respond([completion()], JSON)
        assert [ending_of(each) for each in rig.outcomes] == [OK, OK]
