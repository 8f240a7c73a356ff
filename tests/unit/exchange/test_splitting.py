"""Prefill and decode on different pods. The prefiller is a scripted server on loopback."""

import json

import pytest

from testkit.chat import ENFORCING, JSON, KEY, LEFT_EARLY, OK, chat, ending_of, error_of, events
from testkit.prefiller import DECODED, HANDLE, PREFILLED, begin, forwarded, pair, until
from testkit.stream import POD


async def test_the_decoder_gets_the_handle_and_the_bill_has_the_prefillers_cached_count():
    async with pair() as (rig, prefiller):
        envoy = await begin(rig, prefiller, chat("chat", max_completion_tokens=50, min_tokens=9))
        assert rig.leases == {POD: 1, prefiller.address: 1}
        asked = prefiller.body
        assert asked["kv_transfer_params"]["do_remote_decode"] is True
        assert (asked["model"], asked["stream"]) == ("llama", False)
        assert [asked[key] for key in ("max_tokens", "max_completion_tokens", "min_tokens")] == [1, 1, 1]
        assert "authorization" not in prefiller.requests[0][1]

        prefiller.answer()
        sent = json.loads(chat(max_completion_tokens=50, min_tokens=9))
        assert await forwarded(envoy) == {**sent, "kv_transfer_params": HANDLE}
        assert (envoy.destination, rig.leases) == (POD, {POD: 1})
        await envoy.respond([DECODED], JSON)

        outcome = rig.only_outcome()
        assert (outcome.usage.input, outcome.usage.cached_input, outcome.usage.output) == (90, 32, 7)
        assert rig.charged == {"requests": 1, "tokens": 97}
        split = outcome.pick.split
        assert (split.reason, split.prefiller, split.result) == ("always", prefiller.address, "ok")


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        ("/v1/chat/completions", {"stream": True}, {"max_tokens": 1}),
        ("/v1/completions", {"prompt": "x"}, {"max_tokens": 1}),
        ("/v1/messages", {"max_tokens": 99}, {"max_tokens": 1}),
        ("/v1/responses", {"store": True}, {"max_output_tokens": 1, "store": False}),
    ],
)
async def test_each_api_asks_for_one_unstreamed_token(path, fields, expected):
    async with pair() as (rig, prefiller):
        await begin(rig, prefiller, chat(**fields), path=path)
        assert prefiller.requests[0][0] == path
        assert prefiller.body.items() >= {**expected, "stream": False}.items()
        assert "stream_options" not in prefiller.body


async def test_a_key_that_is_meant_for_the_servers_reaches_the_prefiller():
    async with pair({}) as (rig, prefiller):
        await begin(rig, prefiller, headers={"authorization": "Bearer theirs"})
        assert prefiller.requests[0][1]["authorization"] == "Bearer theirs"


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        (({}, 500), "failed"),
        (({}, 400), "refused"),
        (({**PREFILLED, "kv_transfer_params": None}, 200), "no_handle"),
        (([], 200), "no_handle"),
        (None, "timed_out"),
    ],
)
async def test_a_failed_prefill_costs_only_time(reply, result):
    async with pair() as (rig, prefiller):
        envoy = await begin(rig, prefiller)
        if reply:
            prefiller.answer(*reply)
        else:
            await rig.advance(25)
        assert await forwarded(envoy) == json.loads(chat())
        await envoy.respond([DECODED], JSON)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.pick.split.result, outcome.usage.cached_input) == (OK, result, 90)


async def test_a_prefiller_that_is_down_is_soon_left_alone():
    async with pair() as (rig, prefiller):
        await prefiller.stop()
        for _ in range(8):
            envoy = rig.open()
            await envoy.request(chat(), KEY)
            assert await forwarded(envoy) == json.loads(chat())
            await envoy.respond([DECODED], JSON)
        assert [each.pick.split.reason for each in rig.outcomes] == 4 * ["always"] + 4 * ["no_prefiller"]


async def test_a_hung_prefiller_leaves_the_decoder_time_before_the_deadline():
    async with pair({**ENFORCING, "requests": {"deadlineSeconds": 8}}) as (rig, prefiller):
        envoy = await begin(rig, prefiller)
        await rig.advance(4)
        assert await forwarded(envoy) == json.loads(chat())


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_client_that_leaves_frees_both_pods(engine):
    async with pair(engine=engine) as (rig, prefiller):
        envoy = await begin(rig, prefiller)
        await envoy.hang_up()
        await until(lambda: prefiller.hang_ups)
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.pick.split.result) == (LEFT_EARLY, "abandoned")


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"prompt_logprobs": 0}, {"kv_transfer_params": {"do_remote_decode": True}}]
)
async def test_what_one_handle_cannot_serve_goes_whole_to_the_decoder(fields):
    async with pair({}) as (rig, _):
        envoy = rig.open()
        await envoy.request(chat(**fields))
        assert (envoy.destination, envoy.upstream.body) == (POD, chat(**fields))
        await envoy.respond([DECODED], JSON)
        assert rig.only_outcome().pick.split.reason == "unsupported"


async def test_a_body_that_we_cannot_read_goes_whole_to_the_decoder():
    async with pair({}) as (rig, _):
        envoy = rig.open()
        await envoy.request(b"\x1f\x8b", {"content-encoding": "gzip"})
        assert (envoy.destination, envoy.upstream.body) == (POD, b"\x1f\x8b")


async def test_cheaper_splits_only_a_long_prompt_that_would_stall_others_and_not_swamp_the_prefiller():
    async with pair({}, helper=True, when="cheaper") as (rig, _):

        async def is_split(text):
            envoy = rig.open()
            await envoy.request(chat(stream=True, messages=[{"role": "user", "content": text}]))
            if "x-prefiller-host-port" in envoy.upstream.headers:
                return True
            await envoy.response_headers()
            await envoy.response_body(events()[0])
            return False

        assert not await is_split("idle " * 8000)
        assert not any([await is_split(f"short {number}") for number in range(6)])
        assert not await is_split("idle " * 8000)  # the decoder has it cached
        burst = [await is_split(f"new{number} " * 8000) for number in range(12)]
        assert burst[0]
        assert not all(burst)


async def test_a_helper_is_told_the_prefiller_and_the_first_token_frees_that():
    async with pair({}, helper=True) as (rig, prefiller):
        envoy = rig.open()
        await envoy.request(chat(stream=True), {"x-prefiller-host-port": "192.0.2.9:1"})
        assert envoy.upstream.headers["x-prefiller-host-port"] == prefiller.address
        assert b"kv_transfer_params" not in envoy.upstream.body
        assert rig.leases == {POD: 1, prefiller.address: 1}
        await envoy.response_headers()
        await envoy.response_body(events()[0])
        assert (rig.leases, prefiller.requests) == ({POD: 1}, [])

        whole = rig.open()
        await whole.request(chat(n=2), {"x-prefiller-host-port": "192.0.2.9:1"})
        assert "x-prefiller-host-port" not in whole.upstream.headers


async def test_sglang_gets_the_same_body_at_both_pods_at_once_however_short():
    async with pair(engine="sglang", when="cheaper") as (rig, prefiller):
        envoy = await begin(rig, prefiller)
        body = await forwarded(envoy)
        assert body == prefiller.body
        assert (body["bootstrap_host"], body["bootstrap_port"]) == ("127.0.0.1", 8998)
        assert 0 <= body["bootstrap_room"] < 2**63
        prefiller.answer()
        await until(lambda: rig.leases == {POD: 1})
        await envoy.respond([DECODED], JSON)
        split = rig.only_outcome().pick.split
        assert (split.reason, split.result) == ("required", "ok")


async def test_sglang_gets_the_room_of_a_messages_request_in_headers_whatever_the_client_sent():
    async with pair(engine="sglang") as (rig, prefiller):
        forged = KEY | {"x-override-bootstrap-host": "192.0.2.9"}
        envoy = await begin(rig, prefiller, chat(max_tokens=9), forged, path="/v1/messages")
        assert await forwarded(envoy) == prefiller.body == json.loads(chat(max_tokens=9))
        rooms = [
            [headers[f"x-override-bootstrap-{name}"] for name in ("host", "port", "room")]
            for headers in (envoy.upstream.headers, prefiller.requests[0][1])
        ]
        assert rooms[0] == rooms[1]
        assert rooms[0][:2] == ["127.0.0.1", "8998"]


async def test_sglangs_room_leads_to_the_prefillers_rank_that_was_picked():
    async with pair(engine="sglang") as (rig, prefiller):
        rig.set_ranks(prefiller.address, 8)
        for _ in range(4):
            await begin(rig, prefiller, chat(stream=True))
        picked = [int(headers["x-data-parallel-rank"]) for _, headers, _ in prefiller.requests]
        assert len(set(picked)) == 4
        for rank, (_, _, body) in zip(picked, prefiller.requests, strict=True):
            assert body["bootstrap_room"] % 8 == body["disagg_prefill_dp_rank"] == rank


@pytest.mark.parametrize("is_listed", [True, False])
async def test_sglang_with_no_prefiller_is_refused_at_once_and_for_free(is_listed):
    async with pair(engine="sglang") as (rig, prefiller):
        await prefiller.stop()
        if not is_listed:
            rig.set_pods({POD: ["llama"]})
        envoy = rig.open()
        await envoy.request(chat(), KEY)
        assert await forwarded(envoy) is None
        assert error_of(envoy.client) == (503, "no_ready_prefiller")
        assert (rig.only_outcome().usage, rig.charged) == (None, {})


async def test_a_prefill_pod_never_gets_a_whole_request():
    async with pair({}, pool={"prefill": None}) as (rig, prefiller):
        rig.set_pods({prefiller.address: ["llama"]}, roles={prefiller.address: "prefill"})
        for body, path in ((chat(), "/v1/chat/completions"), (b"{}", "/unknown")):
            envoy = rig.open()
            await envoy.request(body, path=path)
            assert error_of(envoy.client) == (503, "no_ready_endpoint")
