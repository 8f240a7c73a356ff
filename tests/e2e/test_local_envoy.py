"""What `up` tells its real Envoy, seen by simulated model servers and a simulated provider."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import psutil
import pytest

from extproc.config.tuning import MIB
from extproc.domain.address import split_address
from extproc.exchange.headers import POOL
from extproc.local.bootstrap import EXT_PROC, MIN_HEAP_BYTES
from extproc.local.children import free_address
from extproc.tenants.records import key_digest
from testkit.https import HttpsFront
from testkit.kubernetes import render
from testkit.pods import Pod, json_reply
from testkit.product import EXTPROC, Envoy, Sidecar, Up, chat, pool
from testkit.programs import program
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"


def absent_sidecar(config):
    return SimpleNamespace(config=config, grpc_address=free_address(), api_address=free_address())


def let_the_client_steer(manager, _clusters):
    """So that a test can set the pool header, as the sidecar would."""
    (early,) = manager["early_header_mutation_extensions"]
    settings = early["typed_config"]
    settings["mutations"] = [each for each in settings["mutations"] if "remove_on_match" in each]
    manager["http_filters"] = [each for each in manager["http_filters"] if each["name"] != EXT_PROC]


class TestProvidersRoute:
    @pytest.fixture(scope="class")
    @staticmethod
    def site(run_for_module):
        hosted = run_for_module(Pod())
        front = run_for_module(HttpsFront(hosted.address))
        misnamed = run_for_module(HttpsFront(hosted.address, name="other.example"))
        providers = [
            front.provider(),
            misnamed.provider("misnamed"),
            front.provider("other-authority", caFile=str(misnamed.ca_file)),
            front.provider("public-authorities", caFile=None),
        ]
        sidecar = absent_sidecar({"providers": providers, "tenantHeader": "x-team"})
        envoy = run_for_module(Envoy([sidecar], {"default": []}, let_the_client_steer))
        return SimpleNamespace(hosted=hosted, front=front, http=envoy.http)

    @pytest.fixture(autouse=True)
    def fresh(self, site):
        site.hosted.received.clear()
        site.hosted.script = None

    def send(self, site, provider="hosted", **headers):
        return site.http.post(CHAT, json=chat(), headers={POOL: f"provider/{provider}", **headers})

    def test_it_gets_its_own_name_and_nothing_of_ours_or_of_the_network(self, site):
        ours = ("x-extproc-tenant", "x-team", "x-gateway-destination-endpoint", "x-request-id", "cookie")
        of_a_proxy = ("x-forwarded-for", "x-forwarded-host", "x-real-ip", "forwarded", "x-envoy-made-up")
        reply = self.send(
            site, authorization="Bearer its-key", **dict.fromkeys(ours + of_a_proxy, "10.0.0.1")
        )
        assert reply.status_code == 200
        (received,) = site.hosted.received
        assert (received.headers["host"], site.front.server_names[-1]) == ("localhost", "localhost")
        plain = {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent"}
        assert received.headers.keys() - plain == {"authorization"}

    @pytest.mark.parametrize("provider", ["misnamed", "other-authority", "public-authorities"])
    def test_a_certificate_that_does_not_check_out_gets_no_request(self, site, provider):
        reply = self.send(site, provider)
        assert (reply.status_code, site.hosted.received) == (503, [])
        assert "connection failure" in reply.text

    @pytest.mark.parametrize("status", [429, 503])
    def test_a_request_that_it_has_answered_is_not_sent_again(self, site, status):
        site.hosted.script = json_reply({}, status)
        assert (self.send(site).status_code, len(site.hosted.received)) == (status, 1)


def test_a_client_cannot_reach_a_provider_while_the_sidecar_is_down(run):
    own, hosted = run(Pod()), run(Pod())
    sidecar = absent_sidecar({"providers": [run(HttpsFront(hosted.address)).provider()]})
    envoy = run(Envoy([sidecar], {"default": [own.address]}))
    assert envoy.http.post(CHAT, json=chat(), headers={POOL: "provider/hosted"}).status_code == 200
    assert (len(own.received), hosted.received) == (1, [])


@pytest.mark.parametrize(("retry_on", "attempts"), [(None, 3), ([503], 1), ([], 1)])
def test_envoy_retries_a_429_only_if_it_is_in_retry_on(run, retry_on, attempts):
    pod = run(Pod())
    pod.script = json_reply({}, 429)
    envoy = run(Envoy([absent_sidecar({"routing": {"retryOn": retry_on}})], {"default": [pod.address]}))
    assert (envoy.http.post(CHAT, json=chat()).status_code, len(pod.received)) == (429, attempts)


def test_envoy_closes_an_idle_connection_to_a_pod_itself(run):
    envoy = run(Envoy([absent_sidecar({})], {"default": [run(Pod()).address]}))
    assert envoy.http.post(CHAT, json=chat()).status_code == 200
    counter = "/stats?filter=pool-default.upstream_cx_idle_timeout"
    wait_for(lambda: envoy.admin(counter).split()[-1] == "1", what="Envoy to close it")


def test_envoy_lets_a_reply_be_silent_for_as_long_as_the_deadline(run):
    envoy = run(Envoy([absent_sidecar({"requests": {"deadlineSeconds": 3600}})], {"default": []}))
    [table] = json.loads(envoy.admin("/config_dump?resource=dynamic_route_configs"))["configs"]
    action = table["route_config"]["virtual_hosts"][0]["routes"][-1]["route"]
    assert (action["timeout"], action["idle_timeout"]) == ("0s", "3610s")


def test_the_charts_raw_health_check_gets_its_answer_again_and_again(run):
    values = {"gateway": {"name": "eg"}, "pools": [pool(run(Pod()))], "grpc": {"transport": "nghttp2"}}
    [policy] = (each for each in render(values) if each["kind"] == "EnvoyExtensionPolicy")
    check = policy["spec"]["extProc"][0]["backendSettings"]["healthCheck"]["active"]["tcp"]
    with socket.create_connection(split_address(run(Sidecar()).api_address), timeout=30) as connection:
        for _ in range(2):
            connection.sendall(check["send"]["text"].encode())
            assert check["receive"]["text"].encode() in connection.recv(4096)


def test_an_open_connection_reaches_a_pool_that_a_reload_adds(run):
    first, added = run(Pod(["first"])), run(Pod(["added"]))
    pools = [pool(first, name="first")]
    gateway = run(Up({"pools": pools}))
    before = gateway.http.post(CHAT, json=chat(model="first"))
    gateway.reload({"pools": [*pools, pool(added, name="added")]})
    wait_for(lambda: "added" in gateway.admin.get("/metrics").text and added.probes)
    after = wait_for(
        lambda: (reply := gateway.http.post(CHAT, json=chat(model="added"))).is_success and reply
    )
    assert after.extensions["network_stream"] is before.extensions["network_stream"]
    assert (len(first.received), len(added.received)) == (1, 1)


def stalled_upload(address, framing, *headers):
    """A connection that has sent 30 MiB of a longer body, or as much of it as Envoy would take."""
    connection = socket.create_connection(split_address(address), timeout=10)
    length = {"declared": f"content-length: {31 * MIB}", "chunked": "transfer-encoding: chunked"}[framing]
    chunk_size = f"{31 * MIB:x}\r\n" if framing == "chunked" else ""
    head = "\r\n".join([f"POST {CHAT} HTTP/1.1", "host: gateway", length, *headers, "", chunk_size])
    with suppress(ConnectionError):
        connection.sendall(head.encode())
        for _ in range(30):
            connection.sendall(b" " * MIB)
    return closing(connection)


class TestUploadsThatStall:
    KEY = "authorization: Bearer key"

    @pytest.fixture(scope="class")
    @staticmethod
    def site(run_for_module):
        pod = run_for_module(Pod())
        tenants = [{"name": "acme", "keys": [f"sha256:{key_digest('key')}"]}]
        sidecar = run_for_module(Sidecar({"pools": [pool(pod)], "tenants": tenants}))
        envoy = run_for_module(Envoy([sidecar], {"default": [pod.address]}))
        envoy.http.headers["authorization"] = "Bearer key"
        return SimpleNamespace(pod=pod, envoy=envoy, memory=psutil.Process(envoy.process.pid).memory_info)

    @pytest.mark.parametrize(
        ("framing", "headers", "most_bytes"),
        [("declared", [], 64 * MIB), ("chunked", [], 64 * MIB), ("declared", [KEY], 192 * MIB)],
    )
    def test_they_take_little_memory_and_others_are_served(self, site, framing, headers, most_bytes):
        before = site.memory().rss
        with ExitStack() as stack:
            for _ in range(8 if headers else 3):
                stack.enter_context(stalled_upload(site.envoy.address, framing, *headers))
            assert site.memory().rss - before < most_bytes
            assert site.envoy.http.post(CHAT, json=chat()).status_code == 200

    @pytest.mark.parametrize("is_chunked", [False, True])
    def test_a_large_body_that_ends_arrives_whole(self, site, is_chunked):
        body = json.dumps(chat(padding="x" * 3 * MIB)).encode()
        reply = site.envoy.http.post(CHAT, content=iter([body]) if is_chunked else body)
        assert (reply.status_code, site.pod.received[-1].json["padding"]) == (200, "x" * 3 * MIB)

    def test_those_that_the_sidecar_cannot_size_stop_at_the_heap_limit(self, site):
        with ExitStack() as stack:
            for _ in range(23):
                stack.enter_context(stalled_upload(site.envoy.address, "chunked", self.KEY))
                time.sleep(0.1)  # Envoy measures its heap this often
            assert site.memory().rss < MIN_HEAP_BYTES + 150 * MIB
        wait_for(lambda: int(site.envoy.admin("/stats?filter=fixed_heap.pressure").split()[-1]) < 50)
        assert site.envoy.http.post(CHAT, json=chat()).status_code == 200


def test_a_frozen_replica_stops_getting_requests(run):
    pod = run(Pod())
    alive, frozen = (run(Sidecar({"pools": [pool(pod)], "tenantHeader": "x-team"})) for _ in range(2))
    envoy = run(Envoy([alive, frozen], {"default": [pod.address]}))

    def healthy():
        lines = envoy.admin("/stats?filter=^cluster.extproc.*membership_healthy").splitlines()
        return [line.split()[-1] for line in lines]

    wait_for(lambda: healthy() == ["2", "2"], what=healthy)
    frozen.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: healthy() == ["1", "1"], what=healthy)
    envoy.http.headers["x-team"] = "a"
    assert [envoy.http.post(CHAT, json=chat(), timeout=10).status_code for _ in range(8)] == [200] * 8
    assert [envoy.http.get("/v1/me", timeout=10).status_code for _ in range(8)] == [200] * 8
    frozen.process.kill()


def test_up_exits_if_its_port_is_taken_after_it_was_found_free(run):
    skip_the_check = "from extproc.local import up; up._claim = str; from extproc.cli import main; main()"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = (sys.executable, "-c", skip_the_check)
        gateway = run(Up({"pools": [pool(run(Pod()))]}, "--listen", address, command=command, wait=False))
        assert gateway.process.wait(60) == 1
    assert f"Envoy cannot listen on {address}" in gateway.output()


def test_under_a_path_prefix_pods_providers_and_the_api_get_their_own_paths(run):
    own, hosted = run(Pod()), run(Pod(["far"]))
    config = {
        "pathPrefix": "/team.a/llm",
        "pools": [pool(own)],
        "providers": [run(HttpsFront(hosted.address)).provider()],
        "models": [{"name": "remote", "targets": [{"provider": "hosted", "model": "far"}]}],
        "tenantHeader": "x-team",
        "tenantDefaults": {"providers": ["hosted"]},
    }
    gateway = run(Up(config))
    gateway.http.headers["x-team"] = "a"
    for path, model in ((CHAT, "m"), ("/chat/completions", "m"), (CHAT, "remote")):
        reply = gateway.http.post(f"/team.a/llm{path}", json=chat(model=model))
        assert (reply.status_code, gateway.settled(reply)["operation"]) == (200, "chat")
    assert [each.path for each in own.received + hosted.received] == [CHAT] * 3
    assert gateway.http.get("/team.a/llm/v1/me").json()["tenant"]
    assert gateway.http.post(CHAT, json=chat()).status_code == 404


def test_as_a_containers_first_process_it_obeys_a_sigterm_during_start_up(tmp_path):
    as_first_process = (program("unshare"), "--map-root-user", "--pid", "--fork", "--kill-child")
    if subprocess.run([*as_first_process, "true"]).returncode:
        pytest.skip("this machine allows no PID namespace")
    os.mkfifo(config := tmp_path / "config.yaml")
    # The open returns once the sidecar reads its config, and keeps it waiting there.
    with (
        subprocess.Popen([*as_first_process, *EXTPROC, "serve", "--config", config]) as outer,
        config.open("w"),
    ):
        try:
            psutil.Process(outer.pid).children()[0].terminate()
            assert outer.wait(10) == 128 + signal.SIGTERM
        finally:
            outer.kill()
