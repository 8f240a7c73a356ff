"""Requests that the gateway refuses, or answers itself."""

import json

import pytest

from testkit.chat import (
    ENFORCING,
    KEY,
    LIMITS,
    OK,
    chat,
    encode,
    ending_of,
    error_of,
    events,
    length_of,
    sent,
    streamed_chat,
)
from testkit.simulated_envoy import BUFFERED, DUPLEX
from testkit.stream import POD, running
from testkit.tenants import signed, tenant

TENANTS = ENFORCING | {
    "tenants": [
        tenant("acme", *LIMITS),
        tenant("suspended", suspended=True),
        tenant("confined", models=["chat"]),
        tenant("spent", {"requests": 0, "per": "hour"}),
        tenant("single", {"concurrent": 1}),
    ]
}

enforceable_request = pytest.mark.parametrize("mode", [BUFFERED, DUPLEX])


def check_refused(rig, envoy, status, code):
    assert (error_of(envoy.client), envoy.closed) == ((status, code), "OK")
    assert (envoy.destination, envoy.upstream.body) == ("", b"")
    outcome = rig.only_outcome()
    assert (ending_of(outcome), outcome.usage, outcome.cost) == (("rejected", status, code), None, 0)
    assert envoy.client.headers["x-request-id"] == outcome.request.id
    assert (rig.ledger, rig.charged, rig.faults) == ([], {}, 0)


@enforceable_request
@pytest.mark.parametrize(
    ("headers", "path", "status", "code"),
    [
        ({}, "/v1/chat/completions", 401, "missing_api_key"),
        (signed("nobody"), "/v1/chat/completions", 401, "invalid_api_key"),
        (signed("suspended"), "/v1/chat/completions", 403, "tenant_suspended"),
        (KEY, "/generate", 404, "unknown_path"),
    ],
)
async def test_what_the_headers_show_is_refused_before_the_body(headers, path, status, code, mode):
    async with running(TENANTS) as rig:
        envoy = rig.open(mode)
        await envoy.request_headers(headers | length_of(chat()), path=path)
        assert envoy.kinds == ["immediate_response"]
        check_refused(rig, envoy, status, code)


@enforceable_request
@pytest.mark.parametrize(
    ("caller", "body", "status", "code"),
    [
        ("acme", b'{"model":', 400, "invalid_json"),
        ("acme", chat("unheard-of"), 404, "model_not_found"),
        ("confined", chat("llama"), 404, "model_not_found"),
        ("confined", b'{"messages":[]}', 400, "model_required"),
        ("confined", b'{"model":"llama","model":"chat"}', 400, "model_repeated"),
        ("spent", chat(), 429, "request_exceeds_limit"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
async def test_what_the_body_shows_is_refused_before_it_is_sent(caller, body, status, code, mode):
    async with running(TENANTS) as rig:
        envoy = rig.open(mode)
        await envoy.request(body, signed(caller), pieces=2)
        check_refused(rig, envoy, status, code)


@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"background": True}, 400, "background_not_supported"),
        ({"request_id": "resp_1"}, 400, "request_id_not_supported"),
        ({"previous_response_id": "resp_1"}, 404, "response_not_found"),
    ],
)
async def test_a_response_that_could_escape_its_tenant_is_refused(fields, status, code):
    async with running(TENANTS) as rig:
        envoy = rig.open()
        await envoy.request(encode({"model": "llama", "input": "Hi", **fields}), KEY, path="/v1/responses")
        check_refused(rig, envoy, status, code)


@enforceable_request
async def test_a_model_with_no_ready_pod_gives_back_its_reservation(mode):
    async with running(TENANTS) as rig:
        rig.set_pods({})
        envoy = await sent(rig, mode)
        check_refused(rig, envoy, 503, "no_ready_endpoint")
        assert envoy.client.headers["retry-after"] == "5"


async def test_a_concurrent_limit_refuses_until_the_open_request_ends():
    async with running(TENANTS) as rig:
        first, second, third = rig.open(), rig.open(), rig.open()
        await first.request(streamed_chat(), signed("single"))
        await second.request(streamed_chat(), signed("single"))
        assert error_of(second.client) == (429, "rate_limit_exceeded")
        await first.respond(events())
        await third.request(streamed_chat(), signed("single"))
        assert third.destination == POD


async def test_a_refusal_has_the_shape_of_the_api_that_was_called():
    async with running(TENANTS) as rig:
        envoy = rig.open()
        await envoy.request(chat(), path="/v1/messages")
        error = json.loads(envoy.client.body)
        assert (error["type"], error["error"]["type"]) == ("error", "authentication_error")


@enforceable_request
@pytest.mark.parametrize(("caller", "models"), [("acme", ["chat", "llama"]), ("confined", ["chat"])])
async def test_the_list_of_models_is_answered_without_a_pod(caller, models, mode):
    async with running(TENANTS) as rig:
        envoy = rig.open(mode)
        await envoy.request(b"", signed(caller), method="GET", path="/v1/models")
        assert (envoy.kinds, envoy.client.status, envoy.closed) == (["immediate_response"], 200, "OK")
        assert [card["id"] for card in json.loads(envoy.client.body)["data"]] == models
        outcome = rig.only_outcome()
        assert (ending_of(outcome), outcome.usage, outcome.endpoint) == (OK, None, "")
        assert (rig.ledger, rig.charged) == ([], {})


@pytest.mark.parametrize("is_removed", [False, True], ids=["kept", "removed"])
@pytest.mark.parametrize(("caller", "status"), [("confined", 404), ("spent", 429)])
async def test_a_tenant_keeps_its_restrictions_through_a_reload_mid_upload(caller, status, is_removed):
    async with running(TENANTS) as rig:
        envoy = rig.open()
        await envoy.request_headers(signed(caller) | length_of(chat()))
        rig.reload(ENFORCING if is_removed else TENANTS)
        await envoy.request_body(chat(), end=True)
        assert (envoy.destination, envoy.client.status) == ("", status)
        assert rig.only_outcome().result == "rejected"


@pytest.mark.parametrize("caller", ["acme", "confined"])
async def test_a_body_too_irregular_to_rewrite_is_the_clients_fault(caller):
    body = b'{"model":"chat","a":0,"a":[%s0]}' % (b"0," * 500_000)
    async with running(TENANTS) as rig:
        envoy = rig.open()
        await envoy.request(body, signed(caller))
        assert (envoy.client.status, rig.faults) == (400, 0)
        assert (rig.only_outcome().result, rig.charged) == ("rejected", {})
