"""Who may ask what, through a real Envoy, to simulated servers."""

import json

import anthropic
import pytest

from testkit.pods import Pod, json_reply
from testkit.product import Envoy, Up, chat, pool, processor_of
from testkit.tenants import key_of, signed, tenant

CHAT = "/v1/chat/completions"
POSTS = (CHAT, "/v1/messages", "/v1/responses", "/embeddings", "/tokenize", "/nowhere", "/v1/files")
GETS = ("/v1/models", "/v1/responses/r", "/v1/batches", "/v1/files/f/content", "/metrics", "/")
ROUTES = [("POST", path) for path in POSTS] + [("GET", path) for path in GETS] + [("OPTIONS", CHAT)]


@pytest.fixture(scope="module")
def shared(run_for_module):
    pod, private = run_for_module(Pod()), run_for_module(Pod(["private"]))
    config = {
        "pools": [pool(pod), pool(private, name="private")],
        "models": [{"name": "alias", "targets": [{"model": "m"}]}],
        "tenants": [tenant("acme"), tenant("other"), tenant("confined", models=["alias"])],
        "passthroughPaths": ["/tokenize"],
        "dataDir": "data",
    }
    return run_for_module(Up(config)), pod, private, config


@pytest.fixture
def pod(shared):
    for each in shared[1:3]:
        each.script, each.received = None, []
    return shared[1]


@pytest.fixture
def gateway(shared, pod):
    gateway, *_, config = shared
    if gateway.config != config:
        gateway.reload(config)
    return gateway


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_missing_or_wrong_key_is_401_on_every_route(gateway, pod, method, path):
    the_hash = gateway.config["tenants"][0]["keys"][0]["hash"]
    for headers in ({}, signed("nobody"), {"x-api-key": the_hash}, {"x-extproc-tenant": "acme"}):
        assert gateway.http.request(method, path, json=chat(), headers=headers).status_code == 401
    assert pod.received == []


@pytest.mark.parametrize("header", [signed("acme"), {"x-api-key": key_of("acme")}])
@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_the_key_names_the_tenant_and_never_reaches_a_pod(gateway, pod, header, path):
    reply = gateway.http.post(path, json=chat(), headers=header | {"x-extproc-tenant": "other"})
    assert gateway.settled(reply)["tenant"] == pod.received[0].headers["x-extproc-tenant"] == "acme"
    assert key_of("acme") not in repr(pod.received)


def test_the_anthropic_sdk_signs_in_and_understands_a_refusal(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key=key_of("acme")) as client:
        assert client.messages.create(**chat(), max_tokens=2).usage.output_tokens == 2
        with pytest.raises(anthropic.AuthenticationError, match="key is not valid"):
            client.with_options(api_key="wrong").messages.create(**chat(), max_tokens=2)


def test_a_reload_suspends_one_tenant(gateway, pod):
    gateway.reload(gateway.config | {"tenants": [tenant("acme", suspended=True), tenant("other")]})
    for method, path in ROUTES:
        assert code_of(gateway.http.request(method, path, headers=signed("acme"))) == (
            403,
            "tenant_suspended",
        )
    assert gateway.http.post(CHAT, json=chat(), headers=signed("other")).status_code == 200
    assert gateway.http.post(CHAT, json=chat(), headers=signed("confined")).status_code == 401


def test_a_confined_tenant_sees_only_its_models(gateway):
    def get(path):
        return gateway.http.get(path, headers=signed("confined"))

    assert [card["id"] for card in get("/v1/models").json()["data"]] == ["alias"]
    assert code_of(get("/v1/models/private")) == code_of(get("/v1/models/none")) == (404, "model_not_found")
    assert gateway.http.post(CHAT, json=chat(model="alias"), headers=signed("confined")).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/messages/count_tokens", "/tokenize"])
@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        ('{"model":"private"}', (404, "model_not_found")),
        ('{"model":"m"}', (404, "model_not_found")),
        ("{}", (400, "model_required")),
        ("", (400, "model_required")),
        ('{"model":["alias"]}', (400, "model_required")),
        ('{"model":"private","model":"alias"}', (400, "model_repeated")),
        ('{"mod\\u0065l":"private","model":"alias"}', (400, "model_repeated")),
    ],
)
def test_a_confined_tenant_must_name_one_of_its_models_once(shared, gateway, pod, path, body, refusal):
    assert code_of(gateway.http.post(path, content=body, headers=signed("confined"))) == refusal
    assert pod.received == shared[2].received == []


def test_a_confined_tenant_gets_no_reply_from_another_models_pod(shared, gateway, run):
    private = shared[2]
    private.script = json_reply({"secret": "from the private pool"})
    misrouted = run(Envoy([gateway], {"default": [private.address]}))
    reply = misrouted.http.post(CHAT, json=chat(model="alias"), headers=signed("confined"))
    assert (len(private.received), code_of(reply)) == (1, (502, "wrong_endpoint"))


@pytest.mark.parametrize("path", ["/generate", "/v1/audio/speech", "/tokenize/x", "/tokenize/../invocations"])
def test_enforcing_closes_paths_that_are_not_counted(gateway, pod, path):
    assert code_of(gateway.http.post(path, json=chat(), headers=signed("acme"))) == (404, "unknown_path")
    assert pod.received == []


def test_enforcing_refuses_background_responses(gateway):
    reply = gateway.http.post(
        "/v1/responses", json={"model": "m", "background": True}, headers=signed("acme")
    )
    assert code_of(reply) == (400, "background_not_supported")


def test_a_tenant_cannot_choose_a_responses_id(gateway):
    reply = gateway.http.post("/v1/responses", json={"model": "m", "request_id": "r"}, headers=signed("acme"))
    assert code_of(reply) == (400, "request_id_not_supported")


def test_enforcing_refuses_a_mode_that_hides_the_request(gateway, pod, run):
    def hide_body(manager, _clusters):
        processor_of(manager)["processing_mode"]["request_body_mode"] = "NONE"

    blind = run(Envoy([gateway], {"default": [pod.address]}, hide_body))
    assert code_of(blind.http.post(CHAT, json=chat(), headers=signed("acme"))) == (500, "unusable_body_mode")
    assert pod.received == []


def test_enforcing_fails_closed_without_the_sidecar(gateway, pod, run):
    def lose_sidecar(manager, clusters):
        name = processor_of(manager)["grpc_service"]["envoy_grpc"]["cluster_name"]
        next(each for each in clusters if each["name"] == name)["load_assignment"]["endpoints"] = []

    alone = run(Envoy([gateway], {"default": [pod.address]}, lose_sidecar))
    assert alone.http.post(CHAT, json=chat(), headers=signed("acme")).status_code >= 500
    assert pod.received == []


def test_a_stored_response_is_its_tenants_and_is_billed_once(gateway, pod):
    usage = {"input_tokens": 7, "output_tokens": 3}
    pod.script = json_reply({"id": "resp_1", "object": "response", "status": "completed", "usage": usage})
    made = gateway.http.post("/v1/responses", json={"model": "m", "input": "hi"}, headers=signed("acme"))
    assert gateway.settled(made)["usage"]["input"] == 7
    uses = [
        ("GET", "/v1/responses/resp_1", None),
        ("GET", "/v1/responses/resp_1/input_items", None),
        ("POST", "/v1/responses/resp_1/cancel", None),
        ("POST", "/v1/responses", {"model": "m", "previous_response_id": "resp_1"}),
        ("DELETE", "/v1/responses/resp_1", None),
    ]
    for method, path, body in uses:
        stolen = gateway.http.request(method, path, json=body, headers=signed("other"))
        assert code_of(stolen) == (404, "response_not_found")
    for method, path, body in uses:
        own = gateway.http.request(method, path, json=body, headers=signed("acme"))
        assert (own.status_code, bool(gateway.settled(own)["usage"])) == (200, bool(body))


def test_the_gateways_header_names_the_tenant_and_labels_stay_capped(gateway, pod):
    settings = {"tenantHeader": "X-Team", "tenants": [{"name": "named"}], "metrics": {"maxLabelValues": 3}}
    gateway.reload(gateway.config | settings | {"tenantDefaults": {"limits": [{"concurrent": 0}]}})
    for headers in ([], [("x-team", "")], [("x-team", "a"), ("x-team", "named")]):
        assert code_of(gateway.http.post(CHAT, json=chat(), headers=headers)) == (401, "missing_tenant")
    for number in range(20):
        assert gateway.http.post(CHAT, json=chat(), headers={"x-team": f"t{number}"}).status_code == 429
    reply = gateway.http.post(CHAT, json=chat(), headers={"x-team": "named", "authorization": "Bearer jwt"})
    assert (gateway.settled(reply)["tenant"], "authorization" in pod.received[0].headers) == ("named", False)
    breaches = {each.labels["tenant"]: each.value for each in gateway.samples("extproc_limit_breaches_total")}
    assert breaches == {"t0": 1, "t1": 1, "t2": 1, "other": 17}


def test_by_default_no_prompt_or_key_is_in_any_log_metric_record_or_file(run, pod):
    prompt, limit = "my-private-words", {"requests": 6, "per": "month"}
    config = {"pools": [pool(pod)], "tenants": [tenant("acme", limit)], "log": {"level": "debug"}}
    gateway = run(Up(config, "--data-dir", "data"))
    quoting = {"error": {"message": f"bad input: {prompt}", "type": "BadRequestError", "code": 400}}
    for pod.script in (None, json_reply(quoting, 400), json_reply({"choices": [{"text": prompt}]})):
        for body in (json.dumps(chat(prompt)), json.dumps(chat(prompt, stream=True, user=prompt)), prompt):
            for name in ("acme", "wrong"):
                gateway.http.post(f"{CHAT}?key={key_of(name)}", content=body, headers=signed(name))
    gateway.wait_until_idle()
    pages = [gateway.admin.get(path) for path in ("/metrics", "/requests?state=all")]
    assert pages[1].json()["count"] == 18
    assert gateway.stop() == 0
    files = [path.read_bytes() for path in gateway.directory.rglob("*") if path.is_file()]
    for content in (*files, *(page.content for page in pages)):
        assert prompt.encode() not in content and key_of("").encode() not in content
