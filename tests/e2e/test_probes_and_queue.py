"""Probes, the queue and health in the running product, through a real Envoy, to simulated servers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from testkit.llama import MODEL, LlamaServer
from testkit.pods import Pod, Script, json_reply
from testkit.product import Envoy, Sidecar, Up, chat, pool
from testkit.routing import text
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
QUEUEING = Script([b"vllm:num_requests_waiting 3\n"], headers={})
TENANTS = [{"name": "high", "priority": 1}, {"name": "low", "priority": -1}]


@pytest.fixture(scope="module")
def shared(run_for_module):
    """Three pods serve `m`, one `alone`, and four `flaky`."""
    models = ["m"] * 3 + ["alone"] + ["flaky"] * 4
    pods = [run_for_module(Pod([model])) for model in models]
    config = {
        "pools": [pool(*pods)],
        "tenantHeader": "x-team",
        "tenants": TENANTS,
        "admission": {"maxQueued": 3, "maxWaitSeconds": 60},
    }
    gateway = run_for_module(Up(config))
    gateway.http.headers["x-team"] = "usual"
    return gateway, pods


@pytest.fixture
def fleet(shared):
    gateway, pods = shared
    yield shared
    for pod in pods:
        pod.script, pod.pages, pod.received = None, {}, []
    gateway.wait_until_idle()
    assert gateway.metric("extproc_endpoint_requests") == gateway.metric("extproc_queued_requests") == 0


def fill(gateway, pod):
    pod.pages["/metrics"] = QUEUEING
    wait_for(lambda: gateway.metric("extproc_endpoint_full", endpoint=pod.address))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, lambda shared, own: chat(shared + own, stream=True)),
        ("/v1/completions", lambda shared, own: {"model": "m", "prompt": shared + own}),
        ("/v1/messages", lambda shared, own: {**chat(own, max_tokens=2), "system": shared}),
        ("/v1/responses", lambda shared, own: {"model": "m", "input": own, "instructions": shared}),
    ],
)
def test_every_apis_prompts_find_their_cache_and_hits_are_predicted(fleet, path, body):
    gateway, _ = fleet

    def hits():
        return [
            gateway.metric("extproc_cache_hit_tokens_total", source=each)
            for each in ("predicted", "reported")
        ]

    before, shared = hits(), text(path, 20_000).decode()
    replies = [gateway.http.post(path, json=body(shared, f"question {number}")) for number in range(6)]
    gateway.wait_until_idle()
    assert len({reply.headers["x-extproc-endpoint"] for reply in replies}) == 1
    predicted, reported = (now - then for now, then in zip(hits(), before, strict=True))
    assert 0.9 * reported < predicted <= reported
    assert reported > 5 * 4900


def test_a_full_engine_makes_requests_wait_and_a_bound_refuses_the_lowest(fleet):
    gateway, pods = fleet
    fill(gateway, pods[3])

    def ask(team):
        return gateway.http.post(CHAT, json=chat(team, "alone"), headers={"x-team": team})

    with ThreadPoolExecutor(4) as threads:
        replies = []
        for depth, team in enumerate(["low", "usual", "usual"], 1):
            replies.append(threads.submit(ask, team))
            wait_for(lambda depth=depth: gateway.metric("extproc_queued_requests") == depth)
        assert gateway.http.post(CHAT, json=chat()).status_code == 200
        replies.append(threads.submit(ask, "high"))
        refused = replies[0].result()
        assert not pods[3].received
        pods[3].pages = {}
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "overloaded")
    assert refused.headers["retry-after"] == "5"
    assert [reply.result().status_code for reply in replies[1:]] == [200] * 3
    gateway.wait_until_idle()
    assert gateway.metric("extproc_queue_overflows_total", bound="count", action="rejected") == 1
    assert gateway.metric("extproc_queue_wait_seconds_count") >= 4


def test_a_client_that_leaves_the_queue_is_never_sent(fleet):
    gateway, pods = fleet
    fill(gateway, pods[3])
    with closing(HTTPConnection(gateway.address)) as client:
        client.request("POST", CHAT, json.dumps(chat(model="alone")), {"x-team": "usual"})
        wait_for(lambda: gateway.metric("extproc_queued_requests") == 1)
    gateway.wait_until_idle()
    assert (gateway.metric("extproc_queued_requests"), pods[3].received) == (0, [])


def test_metrics_that_hang_mean_unknown_and_block_nothing(fleet):
    gateway, pods = fleet
    fill(gateway, pods[3])
    pods[3].pages["/metrics"] = Script([threading.Event()])
    assert gateway.http.post(CHAT, json=chat(model="alone"), timeout=30).status_code == 200
    assert gateway.metric("extproc_endpoint_load_known", endpoint=pods[3].address) == 0
    assert gateway.metric("extproc_endpoint_load_known") == 7


def test_one_of_four_pods_answering_500_gets_under_2_percent_of_2000_requests(fleet):
    gateway, pods = fleet
    pods[4].script = json_reply({"error": {"message": "broken"}}, 500)
    with ThreadPoolExecutor(8) as threads:
        list(
            threads.map(
                lambda n: gateway.http.post(CHAT, json=chat(str(n), "flaky", max_tokens=1)), range(2000)
            )
        )
    assert sum(len(pod.received) for pod in pods) == 2000
    assert 0 < len(pods[4].received) < 40
    ejected = [each for each in gateway.samples("extproc_endpoint_ejections_total") if each.value]
    assert [each.labels["endpoint"] for each in ejected] in ([pods[4].address], [])
    assert gateway.metric("extproc_picks_ignored_total") == 0


def test_pods_are_probed_over_ipv6_and_where_tensorrt_llm_keeps_its_metrics(run):
    try:
        pods = [run(Pod(host="::1")) for _ in range(2)]
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    pods[0].pages["/metrics"] = json_reply([{"iter": 1}])
    page = Script([b"trtllm_num_requests_waiting 0\n"], headers={})
    pods[0].script = lambda received: page if received.path == "/prometheus/metrics" else None
    gateway = run(Up({"pools": [pool(*pods)]}))
    assert gateway.http.post(CHAT, json=chat()).status_code == 200
    [received] = [each for pod in pods for each in pod.received if each.path == CHAT]
    assert set(received.headers["x-gateway-destination-endpoint"].split(",")) == {pod.address for pod in pods}
    wait_for(lambda: gateway.metric("extproc_endpoint_load_known") == 2)


def test_a_real_llama_cpp_that_is_queueing_is_full(run):
    server = run(LlamaServer("--parallel", "1"))
    gateway = run(Up({"pools": [pool(server)]}))
    with ThreadPoolExecutor(3) as threads:
        endless = chat(model=MODEL, stream=True, max_tokens=2000, ignore_eos=True)
        with gateway.http.stream("POST", CHAT, json=endless):
            short = chat(model=MODEL, max_tokens=1)
            replies = [threads.submit(gateway.http.post, CHAT, json=short)]
            wait_for(lambda: gateway.metric("extproc_endpoint_full"))
            replies.append(threads.submit(gateway.http.post, CHAT, json=short))
            wait_for(lambda: gateway.metric("extproc_queued_requests") == 1)
        assert [reply.result().status_code for reply in replies] == [200, 200]
    assert gateway.metric("extproc_queue_overflows_total") == 0


def test_an_envoy_with_no_endpoint_override_is_noticed(run):
    def drop_override(_manager, clusters):
        for cluster in clusters:
            cluster.pop("load_balancing_policy", None)

    pods = [run(Pod()) for _ in range(3)]
    sidecar = run(Sidecar({"pools": [pool(*pods)]}))
    envoy = run(Envoy([sidecar], {"default": [pod.address for pod in pods]}, drop_override))
    for _ in range(80):
        envoy.http.post(CHAT, json=chat())
    wait_for(lambda: sidecar.logs("Envoy is ignoring our picks"))
    assert sidecar.metric("extproc_picks_ignored_total") >= 12
    assert sidecar.metric("extproc_endpoint_ejections_total") == 0
