"""`extproc doctor --url` through a real Envoy, with simulated model servers."""

from types import SimpleNamespace

import pytest
import valkey
from typer.testing import CliRunner

from extproc.cli import app
from extproc.local.children import free_address
from extproc.tenants.records import key_digest
from testkit.pods import Pod, Script, json_reply
from testkit.product import Envoy, Sidecar, pool, processor_of
from testkit.services import Valkey
from testkit.waiting import wait_for

KEY, TOKEN = "test-key", "test-token"


@pytest.fixture(scope="module")
def servers(run_for_module):
    return [run_for_module(Pod()) for _ in range(3)]


@pytest.fixture
def pods(servers):
    yield servers
    for pod in servers:
        pod.script, pod.received = None, []


@pytest.fixture(scope="module")
def sidecar(run_for_module, servers):
    tenants = [{"name": "acme", "keys": [f"sha256:{key_digest(KEY)}"]}]
    return run_for_module(Sidecar({"pools": [pool(*servers)], "tenants": tenants}, "--admin-token", TOKEN))


@pytest.fixture(scope="module")
def envoy(run_for_module, sidecar, servers):
    return run_for_module(Envoy([sidecar], {"default": [pod.address for pod in servers]}))


def doctor(url, *flags, sidecar=None, key=KEY, token=TOKEN):
    admin = ["--admin-url", sidecar.admin_address, "--admin-token", token] if sidecar else []
    arguments = ["doctor", "--url", url, "--api-key", key, *admin, *flags]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert KEY not in result.output and TOKEN not in result.output
    return result.exit_code, result.output


def test_one_small_request_is_found_steered_and_counted(envoy, sidecar, pods):
    status, output = doctor(f"{envoy.url}/v1/", "--host", "llm.example.com", sidecar=sidecar)
    [(pod, request)] = [(pod, request) for pod in pods for request in pod.received]
    assert (request.json["max_tokens"], request.headers["host"]) == (1, "llm.example.com")
    assert status == 0
    assert f"It was steered to {pod.address}, picked from 3." in output
    assert "1 output tokens for the tenant acme" in output
    assert output.endswith("Problems: none. Not checked: none.\n")


def test_an_envoy_without_the_endpoint_override_is_caught(run, sidecar, pods):
    def adjust(_manager, clusters):
        del clusters[-1]["load_balancing_policy"]

    envoy = run(Envoy([sidecar], {"default": [pod.address for pod in pods]}, adjust))
    status, output = doctor(envoy.url, "--requests", "100", sidecar=sidecar)
    assert status == 1
    assert "answered.\n    fix: Give the route an endpoint override" in output


@pytest.mark.parametrize(("fail_open", "phrase"), [(True, "so it went unbilled"), (False, "got 500")])
def test_a_sidecar_that_is_down_is_caught(run, pods, fail_open, phrase):
    nowhere = free_address()
    gone = SimpleNamespace(config={}, grpc_address=nowhere, api_address=nowhere, admin_address=nowhere)

    def adjust(manager, _clusters):
        processor_of(manager)["failure_mode_allow"] = fail_open

    envoy = run(Envoy([gone], {"default": [pods[0].address]}, adjust))
    status, output = doctor(envoy.url, sidecar=gone)
    assert status == 1
    assert phrase in output and "Check that the sidecar is running" in output


def test_in_shadow_mode_the_record_shows_that_it_was_counted(run, sidecar, pods):
    def adjust(manager, _clusters):
        processor = processor_of(manager)
        processor["observability_mode"] = True
        processor["processing_mode"]["request_body_mode"] = "STREAMED"

    envoy = run(Envoy([sidecar], {"default": [pod.address for pod in pods]}, adjust))
    status, output = doctor(envoy.url, sidecar=sidecar)
    assert status == 0
    assert "It was counted" in output and "the sidecar only meters" in output
    status, output = doctor(envoy.url)
    assert (status, "unbilled" in output) == (0, False)
    assert "not checked: trial request: Whether it was billed" in output and "give --admin-url" in output


def test_without_the_admin_listener_it_says_what_it_could_not_check(envoy, sidecar, pods):
    for options, why in (({}, "give --admin-url"), ({"sidecar": sidecar, "token": "wrong"}, "answered 401")):
        status, output = doctor(envoy.url, **options)
        assert status == 0
        assert "It went through the sidecar" in output and why in output
        assert output.endswith(f"Not checked: {2 if options else 1}.\n")  # prices need the token too


def test_a_server_that_reports_no_usage_is_caught(envoy, sidecar, pods):
    for pod in pods:
        pod.script = json_reply({"choices": [{"message": {"content": "Hello"}}]})
    status, output = doctor(envoy.url, sidecar=sidecar)
    assert (status, "only estimated" in output) == (1, True)


def test_a_request_that_fails_is_explained(envoy, pods):
    pods[0].script = Script([b"<html>\x1b[2J"], 302, {"location": envoy.url})
    for (status, output), phrase in (
        (doctor(envoy.url, key="wrong"), "got 401: The API key is not valid.\n    fix: Give a key"),
        (doctor(envoy.url, "--model", "typo"), "A chat request for typo got 404"),
        (doctor(free_address()), "Check --url"),
        (doctor("http://"), "Check --url"),
        (doctor(envoy.url, key=f"{KEY}\nx"), "no usable answer"),
        (doctor(pods[0].address, "--model", "m"), "got 302: <html> [2J"),
    ):
        assert (status, phrase in output) == (1, True), output


def test_replicas_whose_valkey_user_has_no_channels_say_so_until_it_is_mended(run, pods):
    server = run(Valkey("--user", "default", "on", ">test-password", "~*", "resetchannels", "+@all"))
    replicas = [run(Sidecar({"pools": [pool(*pods)]}, "--valkey", server.url, wait=False)) for _ in range(2)]
    for replica in replicas:
        replica.wait_until_ready()
    first = replicas[0]

    def ask():
        return CliRunner().invoke(app, ["doctor", "--admin-url", first.admin_address], catch_exceptions=False)

    wait_for(lambda: first.metric("extproc_replicas") == 2)
    alone = ask()
    assert (alone.exit_code, "It hears 0 of the 1 other replicas" in alone.output) == (1, True)
    [line] = first.logs("Valkey refuses our channel; hearing no peers")
    assert "permissions" in line["error"]

    with valkey.Valkey.from_url(server.url) as admin:
        admin.execute_command("ACL", "SETUSER", "default", "&extproc:*")
    wait_for(lambda: first.metric("extproc_peers_in_step") == 1)
    assert ask().exit_code == 0


def test_requests_that_reach_a_pod_past_the_sidecar_are_noticed(envoy, sidecar, pods):
    busy = b'vllm:num_requests_running{model_name="m"} 3\nvllm:num_requests_waiting{model_name="m"} 0\n'
    pods[0].pages["/metrics"] = Script([busy], headers={"content-type": "text/plain"})
    try:
        wait_for(lambda: sidecar.metric("extproc_endpoint_busy_unseen") == 1)
        assert "running requests that it has not seen" in doctor(envoy.url, sidecar=sidecar)[1]
    finally:
        pods[0].pages.clear()
