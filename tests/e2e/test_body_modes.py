"""Every body mode that Envoy has, through a real Envoy."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import httpx2 as httpx
import pytest

from extproc.envoy.channel import SLICE_BYTES
from testkit.ext_proc import CHAT_HEADERS, headers, message, replies_to
from testkit.pods import Pod, Script
from testkit.product import Envoy, Sidecar, chat, pool, processor_of
from testkit.waiting import wait_for

pytestmark = pytest.mark.usefixtures("transport")

DUPLEX = "FULL_DUPLEX_STREAMED"
MODES = ["NONE", "BUFFERED", "BUFFERED_PARTIAL", "STREAMED", DUPLEX]
PAIRS = sorted(
    {*product(MODES, ["STREAMED"]), *product(["BUFFERED"], MODES), *zip(MODES, MODES, strict=True)}
)
TOKEN = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
SERVED = "modèle-long"
ALIAS = {"name": "a", "targets": [{"model": SERVED}]}


def in_modes(request, response, **settings):
    def adjust(manager, _clusters):
        processor = processor_of(manager)
        mode = processor["processing_mode"]
        mode |= {"request_body_mode": request, "response_body_mode": response}
        mode |= {"request_trailer_mode": "SEND", "response_trailer_mode": "SEND"}
        processor |= {"failure_mode_allow": False, **settings}
        # Without these, only the sidecar stands between a client's own headers and the pod.
        del manager["early_header_mutation_extensions"], manager["http_filters"][1]
        del manager["route_config"]["virtual_hosts"][0]["request_body_buffer_limit"]

    return adjust


@pytest.fixture(scope="module")
def pods(run_for_module):
    return [run_for_module(Pod([SERVED])) for _ in range(2)]


@pytest.fixture(scope="module")
def sidecar(run_for_module, pods, transport):
    """It knows only the first pod, and Envoy both, so only a steered request is sure to reach the first."""
    return run_for_module(Sidecar({"pools": [pool(pods[0])], "models": [ALIAS]}, "--debug-headers"))


@pytest.fixture
def start_envoy(run, sidecar, pods):
    def start(adjust, to=sidecar):
        for pod in pods:
            pod.script, pod.received = None, []
        return run(Envoy([to], {"default": [pod.address for pod in pods]}, adjust))

    yield start
    assert sidecar.metric("extproc_internal_faults_total") == 0


@pytest.mark.parametrize(("request_mode", "response_mode"), PAIRS)
def test_a_mode_steers_edits_and_counts_as_far_as_it_can(
    start_envoy, sidecar, pods, request_mode, response_mode
):
    envoy = start_envoy(in_modes(request_mode, response_mode))
    sees_request, sees_response = request_mode != "NONE", response_mode != "NONE"
    model = "a" if sees_request else SERVED
    forged = {"x-gateway-destination-endpoint": pods[1].address, "x-extproc-tenant": "forged"}
    streams = (False, True, False, True)
    bodies = [chat(model=model, stream=stream, max_tokens=7) for stream in streams]
    replies = [envoy.http.post("/v1/chat/completions", json=body, headers=forged) for body in bodies]
    for stream, reply in zip(streams, replies, strict=True):
        line, received = sidecar.settled(reply), pods[0].received.pop(0)
        assert (reply.status_code, line["outcome"], pods[1].received) == (200, "ok", [])
        assert (received.json["model"], received.headers["x-extproc-tenant"]) == (SERVED, "default")

        injected = sees_request and response_mode in ("BUFFERED", "STREAMED", DUPLEX)
        if sees_response and (injected or not stream):
            assert (line["usage"]["output"], line["usage"]["source"]) == (7, "reported")
        else:
            assert line["usage"]["source"] == "estimated"
        documents = (
            [json.loads(event[6:]) for event in reply.text.split("\n\n")[:-2]] if stream else [reply.json()]
        )
        assert len(documents) == (9 if stream else 1)
        assert {document["model"] for document in documents} == {model if sees_response else SERVED}

    assert envoy.http.get("/v1/models/a").json()["served_model"] == SERVED
    assert envoy.http.get("/version").status_code == 404
    assert pods[0].received.pop().path == "/version"

    sidecar.wait_until_idle()
    assert sidecar.metric("extproc_buffered_request_bytes") == 0


@pytest.mark.parametrize("mode", MODES)
def test_envoys_own_503_is_json_in_every_mode(run, sidecar, mode):
    envoy = run(Envoy([sidecar], {"default": []}, in_modes(mode, mode)))
    reply = envoy.http.post("/v1/chat/completions", json=chat(model="a"))
    assert (reply.status_code, reply.headers["content-type"]) == (503, "application/json")
    assert reply.json()["error"]["code"] == "upstream_unavailable"
    assert sidecar.settled(reply)["outcome"] == "server_error"


@pytest.mark.parametrize("mode", ["BUFFERED_PARTIAL", "STREAMED", DUPLEX])
@pytest.mark.parametrize("chunked", [False, True])
def test_large_bodies_arrive_whole_in_both_directions(start_envoy, sidecar, pods, mode, chunked):
    envoy = start_envoy(in_modes(mode, mode))
    body = json.dumps(chat("word " * 300_000, model=SERVED, max_tokens=100_000)).encode()
    pieces = (body[at : at + 50_000] for at in range(0, len(body), 50_000))
    reply = envoy.http.post("/v1/chat/completions", content=pieces if chunked else body)
    assert pods[0].received[0].body == body
    assert len(reply.json()["choices"][0]["message"]["content"].split()) == 100_000
    assert sidecar.settled(reply)["usage"]["source"] == (
        "estimated" if mode == "BUFFERED_PARTIAL" else "reported"
    )


@pytest.mark.parametrize("size", [SLICE_BYTES, SLICE_BYTES + 1, 3 * SLICE_BYTES, 3 * SLICE_BYTES + 40])
def test_a_chunk_that_is_read_in_slices_is_edited_and_counted_whole(sidecar, size):
    """The test speaks gRPC itself, since a real Envoy cannot be told where to cut a stream."""
    token = b'data: {"model":"%s","choices":[{"delta":{"content":"a"}}]}\n\n' % SERVED.encode()
    usage = b'data: {"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":%d}}\n\n' % size
    ending = usage + b"data: [DONE]\n\n"
    chunk = (token * (size // len(token) - 3) + ending).rjust(size, b"\n")
    *_, reply = replies_to(
        sidecar,
        CHAT_HEADERS,
        message(
            request_body={"body": json.dumps(chat(model="a", stream=True)).encode(), "end_of_stream": True}
        ),
        message(response_headers=headers({"content-type": b"text/event-stream"})),
        message(response_body={"body": chunk}),
    )
    expected = chunk.replace(usage, b"").replace(SERVED.encode(), b"a")
    assert reply.response_body.response.body_mutation.body == expected
    wait_for(lambda: any((line.get("usage") or {}).get("output") == size for line in sidecar.logs("request")))


def test_observability_mode_counts_and_changes_nothing(start_envoy, sidecar, pods):
    envoy = start_envoy(in_modes("STREAMED", "STREAMED", observability_mode=True))
    before = len(sidecar.logs("request"))
    bodies = [
        json.dumps(chat(model=SERVED, max_tokens=6, stream=stream)).encode() for stream in (False, True)
    ]
    for body in bodies:
        assert "x-extproc-model" not in envoy.http.post("/v1/chat/completions", content=body).headers
    wait_for(lambda: len(sidecar.logs("request")) == before + 2)
    lines = sorted(sidecar.logs("request")[before:], key=lambda line: line["stream"])
    assert [(line["model"], line["outcome"], line["usage"]["source"]) for line in lines] == [
        (SERVED, "ok", "reported"),
        (SERVED, "ok", "estimated"),
    ]
    assert sorted(each.body for pod in pods for each in pod.received) == sorted(bodies)


def test_skipped_headers_do_not_stop_the_count(start_envoy, sidecar):
    def adjust(manager, _clusters):
        processor_of(manager)["processing_mode"] |= {
            "request_header_mode": "SKIP",
            "response_header_mode": "SKIP",
        }

    before = len(sidecar.logs("request"))
    assert (
        start_envoy(adjust)
        .http.post("/v1/chat/completions", json=chat(model=SERVED, max_tokens=3))
        .is_success
    )
    [line] = wait_for(lambda: sidecar.logs("request")[before:])
    assert line["usage"]["output"] == 3


def test_enforcing_refuses_a_mode_that_hides_a_body(run, start_envoy, pods):
    strict = run(Sidecar({"pools": [pool(pods[0])], "prices": [{"model": SERVED, "input": 1}]}))
    for modes in [
        ("NONE", "STREAMED"),
        ("STREAMED", "STREAMED"),
        ("BUFFERED_PARTIAL", "STREAMED"),
        ("BUFFERED", "NONE"),
    ]:
        envoy = start_envoy(in_modes(*modes), strict)
        reply = envoy.http.post("/v1/chat/completions", json=chat("word " * 20_000, model=SERVED))
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "unusable_body_mode")
        assert not pods[0].received


def test_a_stalled_stream_gets_its_deadline_error_in_full_duplex(run, start_envoy, pods):
    timed = run(Sidecar({"pools": [pool(pods[0])], "requests": {"deadlineSeconds": 1}}))
    envoy = start_envoy(in_modes(DUPLEX, DUPLEX), timed)
    pods[0].script = Script([TOKEN, 600])
    reply = envoy.http.post("/v1/chat/completions", json=chat(model=SERVED, stream=True))
    assert "deadline_exceeded" in reply.text
    assert reply.text.endswith("data: [DONE]\n\n")
    assert timed.settled(reply)["error_code"] == "deadline_exceeded"


def test_a_deadline_that_falls_during_a_write_still_ends_the_stream_in_full_duplex(run, start_envoy, pods):
    timed = run(Sidecar({"pools": [pool(pods[0])], "requests": {"deadlineSeconds": 0.2}}))
    envoy = start_envoy(in_modes(DUPLEX, DUPLEX), timed)
    pods[0].script = Script([TOKEN] * 2000)

    def ask(_number):
        with suppress(httpx.RemoteProtocolError):  # on a slow machine, the deadline may beat the first chunk
            return envoy.http.post("/v1/chat/completions", json=chat(model=SERVED, stream=True)).text

    with ThreadPoolExecutor(10) as clients:
        texts = list(filter(None, clients.map(ask, range(200))))
    assert len(texts) > 150
    assert all("deadline_exceeded" in text for text in texts)
