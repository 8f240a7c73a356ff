"""The endpoint picker protocol, with a real Envoy set up as an InferencePool's gateway sets it up."""

import socket
import ssl

import pytest

from extproc.domain.address import split_address
from extproc.envoy.tls import self_signed
from testkit.pods import Pod, json_reply
from testkit.product import Envoy, Sidecar, chat, in_full_duplex, pool
from testkit.waiting import wait_for

pytestmark = [
    pytest.mark.usefixtures("transport"),
    pytest.mark.parametrize("transport", ["grpcio", "nghttp2"], indirect=True),
]

CHAT = "/v1/chat/completions"
DESTINATION = "x-gateway-destination-endpoint"
TYPE = "type.googleapis.com/envoy.extensions"

# Stands in for the gateway that sends hints: it copies a test's header into the metadata.
HINT = """
function envoy_on_request(request)
  local hint = request:headers():get("x-test-subset")
  if hint == nil then return end
  local subset = {}
  for address in string.gmatch(hint, "[^,]+") do table.insert(subset, address) end
  local metadata = request:streamInfo():dynamicMetadata()
  metadata:set("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", subset)
end
"""


def by_metadata(manager, clusters):
    """Steers by `envoy.lb` alone, and reports the served endpoint there."""
    processor = in_full_duplex(manager)
    processor["metadata_options"]["forwarding_namespaces"] = {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]}
    lua = {"@type": f"{TYPE}.filters.http.lua.v3.Lua", "default_source_code": {"inline_string": HINT}}
    manager["http_filters"].insert(0, {"name": "hint", "typed_config": lua})
    balancer = clusters[-1]["load_balancing_policy"]["policies"][0]["typed_extension_config"]["typed_config"]
    balancer["override_host_sources"] = [{"metadata": {"key": "envoy.lb", "path": [{"key": DESTINATION}]}}]
    balancer["selected_host_key"] = {"key": "envoy.lb", "path": [{"key": f"{DESTINATION}-served"}]}


@pytest.fixture(scope="module")
def shared(run_for_module, transport):
    pods = [run_for_module(Pod(host=host)) for host in ("127.0.0.2", "127.0.0.3", "127.0.0.4")]
    sidecar = run_for_module(Sidecar({"pools": [pool(*pods)], "tls": {"selfSigned": True}}))
    return (
        sidecar,
        run_for_module(Envoy([sidecar], {"default": [pod.address for pod in pods]}, by_metadata)),
        pods,
    )


@pytest.fixture
def fleet(shared):
    for pod in shared[2]:
        pod.script, pod.received = None, []
    return shared


def test_the_pick_and_its_fallbacks_stay_inside_the_subset(fleet):
    _, envoy, pods = fleet
    for hint in [pods[1].address, "127.0.0.3", f"127.0.0.9:1,{pods[1].address}"] * 3:
        assert envoy.http.post(CHAT, json=chat(), headers={"x-test-subset": hint}).is_success
    assert [received.headers[DESTINATION] for received in pods[1].received] == [pods[1].address] * 9


@pytest.mark.parametrize("hint", ["127.0.0.9:1", ","])
def test_a_subset_with_nothing_eligible_is_a_503(fleet, hint):
    _, envoy, pods = fleet
    reply = envoy.http.post(CHAT, json=chat(), headers={"x-test-subset": hint})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_ready_endpoint")
    assert not any(pod.received for pod in pods)


def test_the_served_endpoint_is_read_from_metadata(fleet):
    sidecar, envoy, pods = fleet
    for pod in pods:
        pod.script = lambda got, pod=pod: (
            json_reply({}, 503) if got.headers[DESTINATION].startswith(pod.address) else None
        )
    reply = envoy.http.post(CHAT, json=chat())
    listed = next(pod.received[0] for pod in pods if pod.received).headers[DESTINATION].split(",")
    assert (reply.status_code, sidecar.settled(reply)["endpoint"]) == (200, listed[1])


def test_original_destination_routing_works_with_no_fallbacks(run):
    pods = [run(Pod()) for _ in range(2)]
    sidecar = run(Sidecar({"pools": [pool(*pods)], "routing": {"fallbacks": 0}, "tls": {"selfSigned": True}}))

    def as_ai_gateway(manager, clusters):
        del in_full_duplex(manager)["metadata_options"]
        cluster = clusters[-1]
        del cluster["load_assignment"], cluster["load_balancing_policy"]
        cluster |= {"type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED"}
        cluster["original_dst_lb_config"] = {"use_http_header": True, "http_header_name": DESTINATION}

    reply = run(Envoy([sidecar], {"default": []}, as_ai_gateway)).http.post(
        CHAT, json=chat(stream=True, max_tokens=4)
    )
    line = sidecar.settled(reply)
    assert (line["usage"]["output"], line["usage"]["source"]) == (4, "reported")
    assert [pod.address for pod in pods if pod.received] == [line["endpoint"]]


def test_a_mounted_certificate_reloads_and_a_half_rotated_one_is_ignored(run, tmp_path):
    key_file, cert_file = tmp_path / "tls.key", tmp_path / "tls.crt"
    (old_key, old), (new_key, new) = self_signed(), self_signed()
    key_file.write_bytes(old_key)
    cert_file.write_bytes(old)
    sidecar = run(Sidecar({"tls": {"certFile": str(cert_file), "keyFile": str(key_file)}}))

    def presented():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        with context.wrap_socket(socket.create_connection(split_address(sidecar.grpc_address))) as connection:
            return ssl.DER_cert_to_PEM_cert(connection.getpeercert(True)).encode()

    assert presented() == old
    cert_file.write_bytes(new)
    assert presented() == old
    key_file.write_bytes(new_key)
    wait_for(lambda: presented() == new)
