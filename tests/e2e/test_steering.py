"""Steering, through a real Envoy, to simulated servers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.pods import Pod, Script, json_reply
from testkit.product import Up, chat, pool
from testkit.waiting import wait_for

OWNED = {"x-gateway-destination-endpoint": "127.0.0.1:1", "x-extproc-pool": "x", "x-extproc-tenant": "x"}


@pytest.fixture(scope="module")
def shared(run_for_module):
    pods = [run_for_module(Pod()) for _ in range(3)]
    config = {"pools": [pool(*pods)], "routing": {"policy": "least-requests"}}
    return run_for_module(Up(config)), pods


@pytest.fixture
def fleet(shared):
    gateway, pods = shared
    for pod in pods:
        pod.script, pod.received = None, []
    yield shared
    gateway.wait_until_idle()
    assert gateway.metric("extproc_inflight_requests") == 0


def test_open_requests_spread_evenly_and_show_in_flight(fleet):
    gateway, pods = fleet
    release = threading.Event()
    for pod in pods:
        pod.script = Script([release, b"data: [DONE]\n\n"])
    with ThreadPoolExecutor(9) as threads:
        for _ in range(9):
            threads.submit(gateway.http.post, "/v1/chat/completions", json=chat(stream=True))
        wait_for(lambda: sum(len(pod.received) for pod in pods) == 9)
        inflight = {
            pod.address: gateway.metric("extproc_inflight_requests", endpoint=pod.address) for pod in pods
        }
        release.set()
    assert [len(pod.received) for pod in pods] == [3, 3, 3]
    assert list(inflight.values()) == [3, 3, 3]


def test_contract_headers_reach_the_pod_and_the_client(fleet):
    gateway, pods = fleet
    reply = gateway.http.post("/v1/chat/completions", json=chat(), headers=OWNED)
    [pod] = [pod for pod in pods if pod.received]
    sent = pod.received[0].headers
    assert sent["x-gateway-destination-endpoint"].split(",")[0] == pod.address
    assert set(sent["x-gateway-destination-endpoint"].split(",")) == {pod.address for pod in pods}
    assert (sent["x-extproc-pool"], sent["x-extproc-tenant"]) == ("default", "default")
    assert "accept-encoding" not in sent
    assert reply.headers["x-extproc-endpoint"] == pod.address
    assert reply.headers["x-extproc-model"] == "m"
    assert reply.headers["x-went-into-resp-headers"] == "true"


def test_requests_with_one_client_id_get_ids_of_their_own(fleet):
    gateway, _ = fleet
    replies = [
        gateway.http.post("/v1/chat/completions", json=chat(), headers={"x-request-id": "same"}) for _ in "ab"
    ]
    assert len({gateway.settled(reply)["request_id"] for reply in replies}) == 2


@pytest.mark.parametrize(
    ("method", "path", "body", "content_type"),
    [
        ("GET", "/version", b"", None),
        ("POST", "/tokenize", b'{"model": "m", "prompt": "a", "stream": true}', "application/json"),
        ("POST", "/other", b"{not json", "application/json"),
        (
            "POST",
            "/v1/audio/transcriptions",
            b"--b\r\n\r\n\xff\xfe\r\n--b--",
            "multipart/form-data; boundary=b",
        ),
        ("POST", "/v1/chat/completions", b"--b\r\n\r\n\xff\r\n--b--", "multipart/form-data; boundary=b"),
        ("POST", "/v1/chat/completions", b"", None),
    ],
)
def test_what_is_not_understood_is_routed_and_passes_untouched(fleet, method, path, body, content_type):
    gateway, pods = fleet
    for pod in pods:
        pod.script = Script([b"plain ", b"text"], headers={"content-type": "text/plain"})
    headers = OWNED | ({"content-type": content_type} if content_type else {})
    reply = gateway.http.request(method, path, content=body, headers=headers)
    [pod] = [pod for pod in pods if pod.received]
    assert (reply.status_code, reply.content, pod.received[0].body) == (200, b"plain text", body)
    assert pod.received[0].headers["x-gateway-destination-endpoint"].startswith(pod.address)


def test_a_retried_request_counts_against_the_pod_that_answered(run):
    pods = [run(Pod()) for _ in range(2)]
    gateway = run(Up({"pools": [pool(*pods)]}))
    release, attempts = threading.Event(), []

    def refuse_first(_received):
        attempts.append(1)
        return (
            json_reply({}, 503) if len(attempts) == 1 else Script([b": hi\n\n", release, b"data: [DONE]\n\n"])
        )

    for pod in pods:
        pod.script = refuse_first
    with gateway.http.stream("POST", "/v1/chat/completions", json=chat(stream=True)) as reply:
        picked, fallback = pods[0].received[0].headers["x-gateway-destination-endpoint"].split(",")
        assert reply.headers["x-extproc-endpoint"] == fallback
        assert gateway.metric("extproc_inflight_requests", endpoint=picked) == 0
        assert gateway.metric("extproc_inflight_requests", endpoint=fallback) == 1
        release.set()
        reply.read()
    assert gateway.settled(reply)["endpoint"] == fallback


def test_meter_only_counts_without_steering_or_refusing(run):
    pod = run(Pod())
    tenants = [{"name": "acme", "keys": ["sha256:" + "0" * 64], "limits": [{"requests": 0, "per": "day"}]}]
    gateway = run(Up({"pools": [pool(pod)], "tenants": tenants}, "--meter-only"))
    reply = gateway.http.post("/v1/chat/completions", json=chat(stream=True, max_tokens=5), headers=OWNED)
    line = gateway.settled(reply)
    assert (line["usage"]["output"], line["usage"]["source"], line["endpoint"]) == (
        5,
        "reported",
        pod.address,
    )
    assert "x-gateway-destination-endpoint" not in pod.received[0].headers

    for body in (b"{not json", b'{"model": "unknown"}'):
        assert gateway.http.post("/v1/chat/completions", content=body).json()["error"]["type"] == "simulated"
