"""Replicas that route as one, with a real Valkey and real Envoys, to simulated servers."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import valkey

from extproc.cluster.connection import Cluster
from extproc.envoy.tls import self_signed
from extproc.fleet.probes import IDLE_INTERVAL_SECONDS
from extproc.local.children import free_address
from testkit.pods import Pod, Script
from testkit.product import Up, chat, pool
from testkit.routing import text
from testkit.services import Valkey
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"


class Replicas:
    """Each replica has an Envoy of its own, so that a test chooses which one a request reaches."""

    def __init__(self, run):
        self.valkey = run(Valkey())
        self.pods = [run(Pod()) for _ in range(4)]
        self.one, self.other = run(self.start()), run(self.start())

    def start(self):
        replica = Up({"pools": [pool(*self.pods)], "tenantHeader": "x-team"}, "--valkey", self.valkey.url)
        replica.http.headers["x-team"] = "acme"
        return replica

    def wait_until_in_step(self):
        for replica in (self.one, self.other):
            wait_for(lambda replica=replica: replica.metric("extproc_peers_in_step") == 1)

    def open_stream(self, stack, replica):
        """It stays open until the stack closes."""
        for pod in self.pods:
            pod.script = Script([b": open\n\n", threading.Event()])
        stack.enter_context(replica.http.stream("POST", CHAT, json=chat(stream=True)))
        for pod in self.pods:
            pod.script = None


@pytest.fixture(scope="module")
def shared(run_for_module):
    return Replicas(run_for_module)


@pytest.fixture
def replicas(shared):
    shared.wait_until_in_step()
    yield shared
    wait_for_requests(0, shared.one, shared.other)


def wait_for_requests(count, *replicas):
    wait_for(lambda: all(replica.metric("extproc_endpoint_requests") == count for replica in replicas))


def respond(replica, prompt="Hello", **fields):
    """Gives the response's id and its pod."""
    reply = replica.http.post("/v1/responses", json={"model": "m", "input": prompt, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["id"], reply.headers["x-extproc-endpoint"]


def prompts(name):
    return [text(f"{name}{number}", 8000).decode() for number in range(6)]


def test_a_conversation_keeps_its_pod_whichever_replica_takes_each_turn(replicas):
    for prompt in prompts("turns"):
        response_id, pod = respond(replicas.one, prompt)
        with ExitStack() as stack:  # news arrives in order, so once this is seen the response is too
            replicas.open_stream(stack, replicas.one)
            wait_for_requests(1, replicas.other)
        assert respond(replicas.other, prompt + " and then?")[1] == pod
        assert respond(replicas.other, previous_response_id=response_id)[1] == pod
        wait_for_requests(0, replicas.other)


def test_a_response_can_be_named_to_another_replica_before_the_news_arrives(replicas):
    for replica in (replicas.one, replicas.other):
        respond(replica)  # a first request is slow enough for the news to win
    with valkey.Valkey.from_url(replicas.valkey.url) as client:
        client.client_pause(300)
    response_id, pod = respond(replicas.one)
    assert respond(replicas.other, previous_response_id=response_id)[1] == pod


def test_a_new_replica_is_ready_with_everything_and_a_killed_ones_requests_expire(replicas):
    earlier = {prompt: respond(replicas.one, prompt) for prompt in prompts("earlier")}
    with ExitStack() as stack:
        replicas.open_stream(stack, replicas.other)
        new = stack.enter_context(closing(replicas.start()))
        assert new.metric("extproc_endpoint_requests") == 1
        for prompt, (response_id, pod) in earlier.items():
            assert respond(new, prompt)[1] == respond(new, previous_response_id=response_id)[1] == pod
        new.wait_until_idle()
        replicas.open_stream(stack, new)
        wait_for_requests(2, replicas.one, replicas.other)
        new.stop(signal.SIGKILL)
        wait_for_requests(1, replicas.one, replicas.other)


def test_two_replicas_scrape_a_pod_no_more_often_than_one_would(replicas):
    def time_after_scrapes(count):
        def scrapes():
            return sum(probe.path == "/metrics" for probe in replicas.pods[0].probes)

        target = scrapes() + count
        wait_for(lambda: scrapes() >= target)
        return time.monotonic()

    time.sleep(1.5)  # a pod is read often for a second after a request
    began = time_after_scrapes(1)
    assert time_after_scrapes(2) - began > 1.3 * IDLE_INTERVAL_SECONDS  # 2 intervals if shared, 1 if not
    assert [each.metric("extproc_endpoint_load_known") for each in (replicas.one, replicas.other)] == [4, 4]


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_routing_goes_on_without_valkey_and_recovers_unaided(replicas, outage):
    one, other, server = replicas.one, replicas.other, replicas.valkey
    with ExitStack() as lasting:
        with ExitStack() as ending:
            replicas.open_stream(ending, one)
            replicas.open_stream(lasting, one)
            wait_for_requests(2, other)
            server.kill() if outage == "killed" else server.process.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: other.metric("extproc_valkey_up") == 0)
            with ThreadPoolExecutor(4) as threads:
                made = list(threads.map(respond, [one, other] * 10))
            wait_for_requests(0, other)
        finally:
            server.start() if outage == "killed" else server.process.send_signal(signal.SIGCONT)
        replicas.wait_until_in_step()
        wait_for_requests(1, one, other)
    for (response_id, pod), replica in zip(made, [other, one] * 10, strict=True):
        assert respond(replica, previous_response_id=response_id)[1] == pod


def test_a_dropped_subscription_leaves_no_stuck_count(replicas):
    with ExitStack() as stack:
        replicas.open_stream(stack, replicas.one)
        wait_for_requests(1, replicas.other)
        with valkey.Valkey.from_url(replicas.valkey.url) as client:
            assert client.client_kill_filter(_type="pubsub") >= 2
    wait_for(lambda: replicas.other.metric("extproc_sharing_losses_total", reason="gap"))
    wait_for_requests(0, replicas.other)


async def is_up(url):
    cluster = Cluster(url)
    await cluster.beat()
    await cluster.close()
    return cluster.is_up


async def test_tls_checks_the_certificate_and_its_name_and_the_password_counts(run, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "cert", free_address().split(":")[1]
    for path, content in zip((key, certificate), self_signed("localhost"), strict=True):
        path.write_bytes(content)
    files = ("--tls-key-file", str(key), "--tls-cert-file", str(certificate))
    run(Valkey("--tls-port", port, "--tls-auth-clients", "no", *files, password="p@ss/word"))
    trusting = f"?ssl_ca_certs={certificate}"
    for scheme in ("valkeys", "rediss"):
        assert await is_up(f"{scheme}://:p%40ss%2Fword@localhost:{port}{trusting}")
    assert not await is_up(f"valkeys://:wrong@localhost:{port}{trusting}")
    assert not await is_up(f"valkeys://:p%40ss%2Fword@localhost:{port}")
    assert not await is_up(f"valkeys://:p%40ss%2Fword@127.0.0.1:{port}{trusting}")
    assert await is_up(f"valkeys://:p%40ss%2Fword@127.0.0.1:{port}{trusting}&ssl_check_hostname=false")
