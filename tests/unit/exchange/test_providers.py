"""What goes to a provider, what comes back, and who may go there."""

import json

import pytest

from testkit.chat import JSON, REPORTED, chat, encode, error_of, events, streamed_chat, tokens_of
from testkit.stream import POD, running
from testkit.tenants import key_of, signed, tenant

SECRET = "sk-of-the-provider"
POOL_HEADER = "x-extproc-pool"


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    monkeypatch.setenv("HOSTED_KEY", SECRET)


def provider(name, *apis):
    return {"name": name, "url": f"https://{name}.example/api/v2", "apiKeyEnv": "HOSTED_KEY", "apis": apis}


FALLBACKS = [{"provider": "first", "model": "big"}, {"provider": "second", "model": "small"}]
CONFIG = {
    "pools": [{"name": "pool", "endpoints": [], "models": ["llama"]}],
    "providers": [provider("first", "chat", "responses", "messages"), provider("second", "chat")],
    "models": [
        {"name": "chat", "targets": [{"model": "llama"}], "fallbacks": FALLBACKS},
        {"name": "hosted", "targets": FALLBACKS[:1]},
    ],
    "prices": [{"model": "first/big", "input": 100, "output": 100}],
    "tenants": [
        tenant("acme", providers=["first", "second"]),
        tenant("beta", providers=["first", "second"]),
        tenant("gamma", providers=["first", "second"]),
        tenant("private"),
    ],
}


async def ask(rig, body=None, caller="acme", headers=None, **options):
    envoy = rig.open()
    await envoy.request(
        streamed_chat("chat") if body is None else body, signed(caller) | (headers or {}), **options
    )
    return envoy


def route_of(envoy):
    return envoy.upstream.headers.get(POOL_HEADER)


async def test_a_provider_gets_its_own_path_and_key_and_nothing_else_of_the_client():
    async with running(CONFIG, {}) as rig:
        key = key_of("acme")
        sent = {"cookie": key, "api-key": key, "x-trace": "1", "x-extproc-tenant": "beta", "accept": "*/*"}
        body = chat("chat", stream=True)
        envoy = await ask(rig, body, headers=sent, path=f"/v1/chat/completions?key={key}")
        upstream = {name: value for name, value in envoy.upstream.headers.items() if "content-" not in name}
        assert upstream == {
            ":method": "POST",
            ":path": "/api/v2/chat/completions",
            "accept": "*/*",
            "authorization": f"Bearer {SECRET}",
            POOL_HEADER: "provider/first",
        }
        assert envoy.upstream.body == chat("big", stream=True, stream_options={"include_usage": True})

        await envoy.respond(events("big-2026"), {"set-cookie": "a", "x-ratelimit-limit-tokens": "9"})
        outcome = rig.only_outcome()
        assert envoy.client.body == b"".join(events("chat", usage=False))
        assert not {"set-cookie", "x-ratelimit-limit-tokens"} & envoy.client.headers.keys()
        assert (outcome.model, outcome.pool, tokens_of(outcome)) == ("first/big", "provider/first", REPORTED)
        assert outcome.cost == 18 * 100 * 1000


async def test_an_anthropic_service_gets_its_key_as_x_api_key():
    async with running(CONFIG, {}) as rig:
        headers = {"anthropic-version": "2023-06-01"}
        upstream = (await ask(rig, chat("hosted"), headers=headers, path="/v1/messages")).upstream.headers
        assert (upstream["x-api-key"], upstream["anthropic-version"]) == (SECRET, "2023-06-01")
        assert "authorization" not in upstream


@pytest.mark.parametrize(
    ("caller", "model", "path", "error"),
    [
        ("private", "chat", "/v1/chat/completions", (503, "no_ready_endpoint")),
        ("private", "hosted", "/v1/chat/completions", (403, "provider_not_allowed")),
        ("acme", "chat", "/v1/embeddings", (503, "no_ready_endpoint")),
        ("acme", "hosted", "/v1/embeddings", (400, "api_not_supported")),
        ("acme", "first/big", "/v1/chat/completions", (404, "model_not_found")),
    ],
)
async def test_only_tenants_that_opted_in_reach_a_provider_and_only_by_its_apis(caller, model, path, error):
    async with running(CONFIG, {}) as rig:
        envoy = await ask(rig, chat(model), caller, {POOL_HEADER: "provider/first"}, path=path)
        assert error_of(envoy.client) == error


@pytest.mark.parametrize(("providers", "route"), [(["second"], "provider/second"), ([], None)])
async def test_with_no_tenants_the_defaults_decide(providers, route):
    async with running(CONFIG | {"tenants": [], "tenantDefaults": {"providers": providers}}, {}) as rig:
        envoy = await ask(rig)
        assert route_of(envoy) == route
        assert route is None or envoy.upstream.headers["authorization"] == f"Bearer {SECRET}"


async def test_the_list_of_models_leaves_out_an_alias_that_the_tenant_can_never_use():
    async with running(CONFIG) as rig:
        for caller, names in (("acme", ["chat", "hosted", "llama"]), ("private", ["chat", "llama"])):
            listed = await ask(rig, b"", caller, method="GET", path="/v1/models")
            assert [card["id"] for card in json.loads(listed.client.body)["data"]] == names


@pytest.mark.parametrize(("status", "seen"), [(401, 502), (403, 502), (400, 400), (500, 500)])
async def test_an_error_that_quotes_the_key_does_not_show_it(status, seen):
    async with running(CONFIG | {"recordBodies": True}, {}) as rig:
        envoy = await ask(rig)
        await envoy.response_headers(JSON | {"www-authenticate": SECRET}, status=status)
        if not envoy.client.ended:
            await envoy.response_body(encode({"error": {"message": f"Bad key {SECRET}"}}), end=True)
        assert envoy.client.status == seen
        assert SECRET not in repr((envoy.client, rig.only_outcome()))


async def answered(rig, caller, failing):
    envoy = await ask(rig, caller=caller)
    if route_of(envoy) in failing:
        await envoy.respond([b'{"error":{}}'], JSON, status=failing[route_of(envoy)])
    else:
        await envoy.respond(events())
    return route_of(envoy).removeprefix("provider/")


@pytest.mark.parametrize("status", [429, 500])
async def test_a_failing_provider_is_skipped_for_the_next_and_tried_again(status):
    async with running(CONFIG, {}) as rig:
        failing = {"provider/first": status}
        assert [await answered(rig, "acme", failing) for _ in range(5)] == ["first"] * 3 + ["second"] * 2
        # One tenant may be the cause of its own failures. Two speak for all.
        assert [await answered(rig, name, failing) for name in ("beta", "gamma")] == ["first", "second"]
        await rig.advance(5)
        assert [await answered(rig, "acme", failing) for _ in range(2)] == ["first", "second"]
        await rig.advance(10)
        assert [await answered(rig, "acme", {}) for _ in range(2)] == ["first", "first"]


async def test_a_clients_own_errors_do_not_count_against_a_provider():
    async with running(CONFIG, {}) as rig:
        assert {await answered(rig, "acme", {"provider/first": 400}) for _ in range(10)} == {"first"}


async def test_a_response_stored_at_a_provider_stays_there_and_stays_its_tenants():
    async with running(CONFIG, {}) as rig:
        created = await ask(rig, encode({"model": "chat", "input": "Hello"}), path="/v1/responses")
        await created.respond([encode({"id": "resp_1", "status": "completed"})], JSON)
        rig.set_pods({POD: ["llama"]})

        body = encode({"model": "chat", "input": "More", "previous_response_id": "resp_1"})
        follow_up = await ask(rig, body, path="/v1/responses")
        assert (route_of(follow_up), json.loads(follow_up.upstream.body)["model"]) == (
            "provider/first",
            "big",
        )
        path = "/v1/responses/resp_1/input_items?limit=5&key=1"
        items = await ask(rig, b"", method="GET", path=path)
        assert items.upstream.headers[":path"] == "/api/v2/responses/resp_1/input_items?limit=5"
        stranger = await ask(rig, b"", "beta", method="GET", path=path)
        assert error_of(stranger.client) == (404, "response_not_found")


async def test_a_batch_line_never_goes_to_a_provider():
    async with running(CONFIG) as rig:
        attempt = await rig.run_line(chat("hosted"), tenant="acme")
        assert attempt.output["response"]["body"]["error"]["code"] == "api_not_supported"


async def test_each_pool_gets_its_own_key():
    pools = [{"name": "pool", "endpoints": [], "apiKeyEnv": "HOSTED_KEY"}]
    async with running({"pools": pools, "upstreamApiKey": "shared", "tenants": [tenant("acme")]}) as rig:
        assert (await ask(rig, chat())).upstream.headers["authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize(("seconds", "output"), [(0.5, 1), (10, 301)])
async def test_leaving_a_providers_stream_pays_for_the_reasoning_before_its_text(seconds, output):
    async with running(CONFIG, {}) as rig:
        envoy = await ask(rig)
        await rig.advance(seconds)
        await envoy.response_headers()
        await envoy.response_body(events()[0])
        await envoy.hang_up()
        assert tokens_of(rig.only_outcome())[1:] == (output, "estimated")
