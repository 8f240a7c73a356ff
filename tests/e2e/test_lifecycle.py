"""Requests that are cancelled, many at once, and a sidecar that is told to stop."""

import asyncio
import json
import random
import signal
import threading
from collections import Counter
from contextlib import suppress

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from extproc.domain.address import split_address
from extproc.local.simulated_replies import Generation
from testkit.ext_proc import CHAT_HEADERS, replies_to
from testkit.pods import Pod, Script, in_background
from testkit.product import Envoy, Sidecar, Up, chat, pool
from testkit.waiting import wait_for

pytestmark = pytest.mark.usefixtures("transport")

PHASES = ("mid-upload", "just sent", "awaiting headers", "after headers", "mid-stream", "at [DONE]", "never")


def raw_request(number, body):
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-number: {number}\r\ncontent-length: {len(data)}"
    )
    return head.encode() + b"\r\n\r\n" + data


def test_after_thousands_of_cancels_nothing_is_in_flight_and_each_counted_once(run):
    pods = [run(Pod(first_token_seconds=0.02, token_seconds=0.003)) for _ in range(2)]
    gateway = run(Up({"pools": [pool(*pods)]}))
    draw = random.Random(1)
    phases = [draw.choice(PHASES) for _ in range(2500)]

    async def hang_up(number, phase, room):
        async with room:
            reader, writer = await asyncio.open_connection(*split_address(gateway.address))
            # The seed comes back in the log line, which tells the requests apart.
            request = raw_request(
                number, chat(stream=phase != "awaiting headers" or number % 2 == 0, max_tokens=6, seed=number)
            )
            writer.write(request[:-5] if phase == "mid-upload" else request)
            marker = {
                "after headers": b"\r\n\r\n",
                "mid-stream": b"reply",
                "at [DONE]": b"[DONE]",
                "never": b"\r\n0\r\n\r\n",
            }
            if phase in marker:
                await reader.readuntil(marker[phase])
            else:
                await asyncio.sleep(draw.uniform(0, 0.03 if phase == "awaiting headers" else 0.003))
            writer.transport.abort()

    async def everyone():
        room = asyncio.Semaphore(24)
        await asyncio.gather(*(hang_up(number, phase, room) for number, phase in enumerate(phases)))

    asyncio.run(everyone())
    gateway.wait_until_idle()
    total = gateway.metric("extproc_requests_total")
    wait_for(lambda: len(gateway.logs("request")) == total)

    assert (
        gateway.metric("extproc_inflight_requests") == gateway.metric("extproc_buffered_request_bytes") == 0
    )
    assert gateway.metric("extproc_internal_faults_total") == 0
    lines = {line["parameters"].get("seed"): line for line in gateway.logs("request")}
    times = Counter(line["parameters"].get("seed") for line in gateway.logs("request"))
    reached_a_pod = [int(received.headers["x-number"]) for pod in pods for received in pod.received]
    assert len(reached_a_pod) > 1400
    assert {times[number] for number in reached_a_pod} == {1}
    assert {count for number, count in times.items() if number is not None} == {1}
    for number, phase in enumerate(phases):
        if phase in ("at [DONE]", "never"):
            assert (lines[number]["outcome"], lines[number]["usage"]["output"]) == ("ok", 6)
    assert {line["status"] for line in lines.values() if line["outcome"] == "aborted"} == {200, 408}
    assert not gateway.logs("internal fault")
    assert "Traceback" not in gateway.output()


def test_a_message_that_is_not_protobuf_ends_its_stream_and_leaves_nothing_open(run):
    sidecar = run(Sidecar({"pools": [pool(run(Pod()))]}))
    with pytest.raises(grpc.RpcError) as ended:
        replies_to(sidecar, CHAT_HEADERS, b"\xff")
    assert ended.value.code() == grpc.StatusCode.INTERNAL
    sidecar.wait_until_idle()
    assert sidecar.metric("extproc_internal_faults_total", stage="stream") == 1
    assert sidecar.stop() == 0


def test_more_streams_than_envoys_default_breaker_allows_are_all_counted(run):
    pod, release = run(Pod()), threading.Event()
    generation = Generation("chat", "m", 1, 0, 1, wants_usage=True)
    pod.script = Script([generation.opening(), release, generation.closing()], poll=0.5)
    gateway = run(Up({"pools": [pool(pod)]}))

    async def hold_streams():
        streams = []
        for number in range(1100):
            streams.append(await asyncio.open_connection(*split_address(gateway.address)))
            streams[-1][1].write(raw_request(number, chat(stream=True)))
        for reader, _ in streams:
            assert b"200 OK" in await reader.readuntil(b"assistant")
        assert gateway.metric("extproc_inflight_requests") == 1100
        release.set()
        for reader, writer in streams:
            await reader.readuntil(b"[DONE]")
            writer.close()

    asyncio.run(hold_streams())
    gateway.wait_until_idle()
    assert gateway.metric("extproc_requests_total", outcome="ok") == 1100


def health(sidecar, service):
    with grpc.insecure_channel(sidecar.grpc_address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def held_stream(pod):
    release, generation = threading.Event(), Generation("chat", "m", 7, 0, 3, wants_usage=True)
    script = Script([generation.opening(), release, *generation.tokens(), generation.closing()])
    pod.script = lambda received: script if received.json.get("stream") else None
    return release


def test_sigterm_turns_unready_and_serves_until_the_last_stream_ends(run):
    pod = run(Pod())
    release = held_stream(pod)
    sidecar = run(Sidecar({"pools": [pool(pod)]}))
    envoy = run(Envoy([sidecar], {"default": [pod.address]}))
    services = ("", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor")
    assert {health(sidecar, service) for service in (*services, "liveness")} == {"SERVING"}

    with envoy.http.stream("POST", "/v1/chat/completions", json=chat(stream=True)) as reply:
        sidecar.process.terminate()
        wait_for(lambda: sidecar.logs("draining"))
        assert (sidecar.admin.get("/readyz").status_code, sidecar.admin.get("/healthz").status_code) == (
            503,
            200,
        )
        assert {health(sidecar, service) for service in services} == {"NOT_SERVING"}
        assert health(sidecar, "liveness") == "SERVING"
        assert sidecar.settled(envoy.http.post("/v1/chat/completions", json=chat()))["outcome"] == "ok"
        release.set()
        assert reply.read().endswith(b"[DONE]\n\n")
    assert sidecar.process.wait(30) == 0
    assert sidecar.settled(reply)["usage"]["source"] == "reported"


class ClusterIp:
    """Like a Service's address, it binds a connection to a replica when the connection opens."""

    def __init__(self, sidecar):
        self.sidecar = sidecar
        self.config = sidecar.config
        self.api_address = sidecar.api_address
        self._server = in_background(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.grpc_address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self):
        self._server.get_loop().call_soon_threadsafe(self._server.close)

    async def _relay(self, from_envoy, to_envoy):
        async def copy(reader, writer):
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    writer.write(data)
            writer.close()

        from_sidecar, to_sidecar = await asyncio.open_connection(*split_address(self.sidecar.grpc_address))
        await asyncio.gather(copy(from_envoy, to_sidecar), copy(from_sidecar, to_envoy))


def test_a_draining_replica_behind_one_address_hands_over_and_cuts_no_stream(run):
    pod = run(Pod())
    release = held_stream(pod)
    config = {"pools": [pool(pod)], "tls": {"selfSigned": True}, "drain": {"delaySeconds": 1}}
    old, new = run(Sidecar(config)), run(Sidecar(config))
    service = run(ClusterIp(old))
    envoy = run(Envoy([service], {"default": [pod.address]}))

    def new_replica_has_served():
        for _ in range(5):
            assert (
                "x-request-id"
                in envoy.http.post("/v1/chat/completions", json=chat()).raise_for_status().headers
            )
        return new.logs("request")

    with envoy.http.stream("POST", "/v1/chat/completions", json=chat(stream=True)) as reply:
        old.process.terminate()
        wait_for(lambda: old.logs("draining"))
        assert old.settled(envoy.http.post("/v1/chat/completions", json=chat()))["outcome"] == "ok"
        service.sidecar = new  # kube-proxy learns of the drain a little late
        wait_for(new_replica_has_served)
        release.set()
        assert reply.read().endswith(b"[DONE]\n\n")
    assert old.process.wait(30) == 0
    assert old.settled(reply)["usage"]["source"] == "reported"


def test_a_stream_that_outlasts_the_drain_is_still_settled(run):
    pod = run(Pod())
    held_stream(pod)
    sidecar = run(Sidecar({"pools": [pool(pod)], "drain": {"timeoutSeconds": 0.3}}))
    envoy = run(Envoy([sidecar], {"default": [pod.address]}))
    with envoy.http.stream("POST", "/v1/chat/completions", json=chat(stream=True)) as reply:
        assert sidecar.stop() == 0
    assert sidecar.settled(reply)["outcome"] == "aborted"


def test_up_finishes_its_streams_and_takes_envoy_with_it(run):
    pod = run(Pod())
    release = held_stream(pod)
    gateway, killed = run(Up({"pools": [pool(pod)]})), run(Up({"pools": [pool(pod)]}))
    [envoy], [orphan] = (psutil.Process(each.process.pid).children() for each in (gateway, killed))
    listening = {each.laddr.port for each in envoy.net_connections("tcp") if each.status == "LISTEN"}
    assert listening == {split_address(gateway.address)[1]}

    with gateway.http.stream("POST", "/v1/chat/completions", json=chat(stream=True)) as reply:
        gateway.process.send_signal(signal.SIGINT)
        wait_for(lambda: gateway.logs("draining"))
        release.set()
        assert reply.read().endswith(b"[DONE]\n\n")
    assert gateway.process.wait(30) == 0
    assert not envoy.is_running()

    killed.stop(signal.SIGKILL)
    wait_for(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)
