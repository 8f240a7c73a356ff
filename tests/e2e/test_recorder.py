"""The recorder, through a real Envoy, to simulated servers."""

import json
import subprocess
import threading

import httpx2 as httpx
import pytest
from openai.types.chat import ChatCompletion

from testkit.pods import Pod, Script, json_reply
from testkit.product import EXTPROC, Up, chat, pool
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
BUDGET = 400_000


@pytest.fixture(scope="module")
def shared(run_for_module):
    pod, other = run_for_module(Pod()), run_for_module(Pod(["n"]))
    config = {
        "pools": [pool(pod), pool(other, name="other")],
        "models": [{"name": "alias", "targets": [{"model": "m"}]}],
        "recorder": {"maxBytes": BUDGET, "maxBodyBytes": 50_000},
        "recordBodies": True,
    }
    return run_for_module(Up(config)), pod, config


@pytest.fixture
def pod(shared):
    shared[1].script = None
    return shared[1]


@pytest.fixture
def gateway(shared, pod):
    gateway, _, config = shared
    if gateway.config != config:
        gateway.reload(config)
    gateway.wait_until_idle()
    for model in ("m", "n"):
        gateway.admin.delete("/requests", params={"model": model})
    return gateway


def records(gateway, **query):
    return gateway.admin.get("/requests", params=query).json().get("records", [])


def record_of(gateway, reply):
    return wait_for(lambda: records(gateway, id=reply.headers["x-request-id"], state="finished"))[0]


def test_a_model_keeps_its_last_ten_under_either_name(gateway, pod):
    gateway.http.post(CHAT, json=chat(model="n"))
    replies = [gateway.http.post(CHAT, json=chat(model=name)) for name in ("m", "alias") * 6]
    gateway.wait_until_idle()
    for name in ("m", "alias"):
        page = gateway.admin.get("/requests", params={"model": name}).json()
        assert (page["model"], page["count"]) == (name, 10)
        assert [each["id"] for each in page["records"]] == [
            each.headers["x-request-id"] for each in replies[2:]
        ]
        assert (page["config"]["pool"], page["config"]["targets"]) == (
            "default",
            [{"model": "m", "weight": 1}],
        )
        assert page["config"]["servers"][0]["model"]["owned_by"] == "simulated"
    assert len(records(gateway, model="n")) == 1


def test_a_record_tells_the_whole_exchange(gateway, pod):
    body = chat("Why?", "alias", stream=True, max_tokens=3)
    reply = gateway.http.post(CHAT + "?x=1", json=body, headers={"user-agent": "test/1"})
    record = record_of(gateway, reply)
    expected = {"model": "m", "method": "POST", "url": CHAT, "user_agent": "test/1", "status_code": 200}
    assert (expected | {"tenant": "default", "endpoint": pod.address}).items() <= record.items()
    assert record["pick"]["reason"]
    assert 0 < record["timings"]["first_token_seconds"] <= record["timings"]["duration_seconds"]
    assert json.loads(record["request"]) == body
    whole = ChatCompletion.model_validate_json(record["response"], strict=True)
    unstreamed = gateway.http.post(CHAT, json=body | {"stream": False}).json()
    assert whole.choices[0].message.content == unstreamed["choices"][0]["message"]["content"]
    assert (whole.model, whole.usage.completion_tokens, record["usage"]["output"]) == ("alias", 3, 3)


def test_a_record_appears_at_the_start_and_a_client_that_leaves_is_408(gateway, pod):
    pod.script = Script([b": hello\n\n", threading.Event()])
    with gateway.http.stream("POST", CHAT, json=chat(stream=True)):
        assert [(each["outcome"], each["status_code"]) for each in records(gateway, model="m")] == [
            ("open", None)
        ]
    pod.script = Script([b"{}"], hold_headers=30)
    with pytest.raises(httpx.ReadTimeout):
        gateway.http.post(CHAT, json=chat(), timeout=httpx.Timeout(60, read=0.7))
    gateway.wait_until_idle()
    assert [each["status_code"] for each in records(gateway, model="m", state="failed")] == [200, 408]


def test_failures_outlast_the_models_ring(gateway, pod):
    pod.script = json_reply({"error": {"message": "too long", "type": "BadRequestError", "code": 400}}, 400)
    failure = gateway.http.post(CHAT, json=chat())
    pod.script = None
    for _ in range(11):
        gateway.http.post(CHAT, json=chat())
    assert {each["status_code"] for each in records(gateway, model="m")} <= {200, None}
    record = record_of(gateway, failure)
    assert (record["error"], record["error_type"], "response" in record) == (
        failure.text,
        "BadRequestError",
        False,
    )
    assert record in records(gateway, tenant="default")
    assert records(gateway, tenant="someone-else") == []


@pytest.mark.parametrize(
    ("method", "query", "status"),
    [
        ("GET", "", 400),
        ("GET", "model=m", 404),
        ("GET", "model=m&state=odd", 400),
        ("GET", "model=m&limit=0", 400),
        ("DELETE", "", 400),
        ("DELETE", "model=m&tenant=a", 400),
    ],
)
def test_bad_questions_get_clear_errors(gateway, method, query, status):
    reply = gateway.admin.request(method, f"/requests?{query}")
    assert (reply.status_code, bool(reply.json()["error"]["code"])) == (status, True)


def test_delete_clears_one_model(gateway):
    for model in ("m", "m", "n"):
        record_of(gateway, gateway.http.post(CHAT, json=chat(model=model)))
    assert gateway.admin.delete("/requests?model=alias").json()["deleted"] == 2
    assert (len(records(gateway, model="m")), len(records(gateway, model="n"))) == (0, 1)


def test_records_outlive_pods_but_not_their_place_in_the_config(gateway):
    for model in ("m", "alias", "n"):
        record_of(gateway, gateway.http.post(CHAT, json=chat(model=model)))
    gateway.reload(gateway.config | {"pools": [pool()], "models": []})
    assert [each["requested_model"] for each in records(gateway, model="m")] == ["m"]
    assert records(gateway, model="n") == []


def test_big_bodies_are_cut_and_the_budget_holds(gateway):
    wait_for(lambda: gateway.http.post(CHAT, json=chat()).status_code == 200)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 2_000_000}}
    reply = gateway.http.post(CHAT, json=chat([image, {"type": "text", "text": "What is it?"}]))
    record = record_of(gateway, reply)
    assert (record["request_bytes"], record["request_truncated"]) == (len(reply.request.content), True)
    assert "[8000000 bytes cut]" in record["request"] and "What is it?" in record["request"]

    for _ in range(10):
        record = record_of(gateway, gateway.http.post(CHAT, json=chat("long " * 20_000)))
    assert (len(record["request"]), record["request_truncated"]) == (50_000, True)
    assert BUDGET / 2 < gateway.metric("extproc_recorder_bytes") <= BUDGET


def test_credentials_and_broken_text_are_safe_with_bodies_on(gateway):
    headers = dict.fromkeys(("authorization", "x-api-key", "cookie"), "hunter2")
    body = chat("half \ud83e", tools=[{"type": "mcp", "authorization": "hunter2"}])
    record = record_of(
        gateway, gateway.http.post(CHAT + "?key=hunter2", content=json.dumps(body), headers=headers)
    )
    assert "hunter2" not in json.dumps(record)
    assert json.loads(record["request"])["messages"] == body["messages"]


def test_the_command_lists_and_follows(gateway, tmp_path):
    command = [*EXTPROC, "requests", "--admin-url", f"http://{gateway.admin_address}"]
    first = record_of(gateway, gateway.http.post(CHAT, json=chat(model="\x1b[2Jnone")))
    listed = subprocess.run([*command, "--failed"], capture_output=True, text=True, check=True).stdout
    assert first["id"] in listed and r"\x1b[2Jnone" in listed and "model_not_found" in listed

    with subprocess.Popen([*command, "-f", "--json", "--model", "m"], stdout=subprocess.PIPE) as follower:
        try:
            for prompt in ("one", "two"):
                gateway.http.post(CHAT, json=chat(prompt))
                assert prompt in json.loads(follower.stdout.readline())["request"]
        finally:
            follower.kill()
