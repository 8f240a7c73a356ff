"""Bad requests and broken replies, through a real Envoy, from a simulated server."""

import gzip
import json
import threading
import zlib

import anthropic
import httpx2 as httpx
import openai
import pytest

from extproc.local.simulated_replies import Generation
from testkit.pods import JSON, SSE, Pod, Script, json_reply
from testkit.product import Envoy, Sidecar, Up, chat, pool
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
PATHS = {
    "chat": CHAT,
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}
ALIAS = {"name": "alias", "targets": [{"model": "m"}]}
MIB = 1024 * 1024


@pytest.fixture(scope="module")
def shared_pod(run_for_module):
    return run_for_module(Pod())


@pytest.fixture(scope="module")
def gateway(run_for_module, shared_pod):
    return run_for_module(Up({"pools": [pool(shared_pod)], "models": [ALIAS]}))


@pytest.fixture
def pod(shared_pod):
    shared_pod.script, shared_pod.received = None, []
    return shared_pod


def start_of(dialect, tokens=3):
    generation = Generation(dialect, "m", 10, 0, tokens)
    return [generation.opening(), *generation.tokens()]


def stream_with_sdk(gateway, dialect):
    gpt = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
    if dialect == "messages":
        claude = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)
        return list(claude.messages.create(**chat(), max_tokens=5000, stream=True))
    if dialect == "responses":
        return list(gpt.responses.create(model="m", input="Hello", stream=True))
    return list(gpt.chat.completions.create(**chat(), stream=True))


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_a_stream_ended_before_any_finish_makes_the_sdk_raise(gateway, pod, dialect):
    pod.script = Script(start_of(dialect))
    before = len(gateway.logs("request"))
    with pytest.raises((openai.APIError, anthropic.APIError), match="before it had finished"):
        stream_with_sdk(gateway, dialect)
    [line] = wait_for(lambda: gateway.logs("request")[before:])
    assert (line["outcome"], line["error_code"]) == ("server_error", "stream_truncated")
    assert (line["usage"]["output"], line["usage"]["source"]) == (3, "estimated")


def test_the_error_after_half_an_event_stands_as_its_own_event(gateway, pod):
    pod.script = Script([*start_of("chat"), b'data: {"choices":[{"del'])
    events = gateway.http.post(CHAT, json=chat(stream=True)).text.split("\n\n")
    assert events[-4] == 'data: {"choices":[{"del'
    assert json.loads(events[-3][6:])["error"]["code"] == "stream_truncated"


@pytest.mark.parametrize(
    ("dialect", "ending"),
    [
        ("chat", b'data: {"error":{"message":"x","code":500}}\n\ndata: [DONE]\n\n'),
        ("chat", b'data: {"object":"error","message":"x","code":500}\n\n'),
        ("chat", b"event: error\ndata: out of memory\n\n"),
        ("messages", b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'),
        ("responses", b'data: {"type":"response.failed","response":{"usage":null}}\n\n'),
    ],
)
def test_an_error_inside_a_200_stream_is_a_failure(gateway, pod, dialect, ending):
    pod.script = Script([*start_of(dialect), ending])
    reply = gateway.http.post(PATHS[dialect], json=chat(stream=True))
    line = gateway.settled(reply)
    assert reply.content == b"".join(pod.script.chunks)
    assert (line["status"], line["outcome"], line["usage"]["output"]) == (200, "server_error", 3)
    assert gateway.metric("gen_ai_server_request_duration_seconds_count", error_type=line["error_code"]) > 0


def test_a_pod_that_dies_mid_stream_is_counted_by_estimate(gateway, pod):
    received = threading.Event()
    pod.script = Script([*start_of("chat", 5), received], reset=True)
    with (
        pytest.raises(httpx.TransportError),
        gateway.http.stream("POST", CHAT, json=chat(stream=True)) as reply,
    ):
        for event in reply.iter_lines():
            if " a" in event:
                received.set()
    line = gateway.settled(reply)
    assert (line["outcome"], line["usage"]["output"], line["usage"]["source"]) == ("aborted", 5, "estimated")


def test_running_usage_makes_a_hang_up_exact_and_stays_hidden(run, pod):
    gateway = run(Up({"pools": [pool(pod)], "requests": {"continuousUsage": True}}))
    whole = gateway.http.post(CHAT, json=chat(stream=True, stream_options={"x": 1}))
    assert pod.received[0].json["stream_options"] == {
        "x": 1,
        "include_usage": True,
        "continuous_usage_stats": True,
    }
    assert "usage" not in whole.text
    asked = gateway.http.post(CHAT, json=chat(stream=True, stream_options={"include_usage": True}))
    assert asked.text.count('"usage"') == 1

    generation = Generation("chat", "m", 77, 0, 4, wants_usage=True, wants_running_usage=True)
    pod.script = Script([b"".join(generation.tokens()), 600])
    with gateway.http.stream("POST", CHAT, json=chat(stream=True)) as reply:
        next(line for line in reply.iter_lines() if "from" in line)
    line = gateway.settled(reply)
    assert line["outcome"] == "aborted"
    assert (line["usage"]["input"], line["usage"]["output"], line["usage"]["source"]) == (77, 4, "reported")


class TestDeadline:
    @pytest.fixture(scope="class")
    @staticmethod
    def timed(run_for_module, shared_pod):
        return run_for_module(Up({"pools": [pool(shared_pod)], "requests": {"deadlineSeconds": 1}}))

    @pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
    def test_a_stream_past_it_makes_the_sdk_raise(self, timed, pod, dialect):
        pod.script = Script(start_of(dialect, 5000), gap=0.02)
        with pytest.raises((openai.APIError, anthropic.APIError), match="deadline"):
            stream_with_sdk(timed, dialect)

    def test_the_client_gets_one_error_and_an_ending_and_nothing_after(self, timed, pod):
        opening, *tokens = start_of("chat")
        pod.script = Script([opening, 1.2, *tokens, Generation("chat", "m", 10, 0, 3).closing()])
        reply = timed.http.post(CHAT, json=chat(stream=True))
        error, done, rest = reply.text.split("\n\n")[-3:]
        assert (json.loads(error[6:])["error"]["code"], done, rest) == (
            "deadline_exceeded",
            "data: [DONE]",
            "",
        )
        assert timed.settled(reply)["outcome"] == "server_error"

    def test_a_pod_that_goes_on_generating_is_cut_off(self, timed, pod):
        pod.script = Script(start_of("chat", 5000), gap=0.1)
        with (
            pytest.raises(httpx.TransportError),
            timed.http.stream("POST", CHAT, json=chat(stream=True)) as reply,
        ):
            reply.read()
        assert timed.settled(reply)["error_code"] == "deadline_exceeded"

    def test_no_reply_by_then_is_a_504(self, timed, pod):
        pod.script = Script([b"{}"], hold_headers=600)
        reply = timed.http.post("/v1/messages", json=chat())
        assert (reply.status_code, reply.json()["type"]) == (504, "error")
        assert timed.settled(reply)["error_code"] == "deadline_exceeded"


def test_envoys_own_errors_are_json_in_the_callers_shape(run, pod):
    sidecar = run(Sidecar({"pools": [pool(pod)]}))

    def time_out_quickly(manager, _clusters):
        for route in manager["route_config"]["virtual_hosts"][0]["routes"]:
            route["route"]["timeout"] = "0.2s"

    pod.script = Script([b"{}"], hold_headers=600)
    slow = run(Envoy([sidecar], {"default": [pod.address]}, time_out_quickly)).http.post(CHAT, json=chat())
    assert (slow.status_code, slow.json()["error"]["code"]) == (504, "upstream_timeout")
    assert slow.json().keys() == {"error"}

    dead = run(Pod())
    dead.close()
    gone = run(Envoy([sidecar], {"default": [dead.address]})).http.post("/v1/messages", json=chat())
    assert (gone.status_code, gone.json()["type"], gone.json()["error"]["type"]) == (
        503,
        "error",
        "api_error",
    )
    assert sidecar.settled(gone)["usage"] is None


def test_a_pods_own_plain_text_503_passes_as_it_is(gateway, pod):
    pod.script = Script([b"busy"], 503, {"content-type": "text/plain"})
    reply = gateway.http.post(CHAT, json=chat())
    assert (reply.status_code, reply.text) == (503, "busy")


@pytest.mark.parametrize(
    "body", [b"{not json", b"[1]", b'{"a":1}x', b'{"a":' + b"[" * 200_000, b"\xff\xfe"], ids=len
)
def test_invalid_json_is_a_400_in_the_apis_shape(gateway, pod, body):
    gpt, claude = (gateway.http.post(path, content=body) for path in (CHAT, "/v1/messages"))
    assert (gpt.status_code, gpt.json()["error"]["code"]) == (400, "invalid_json")
    assert (claude.status_code, claude.json()["type"]) == (400, "error")
    assert not pod.received


def test_a_body_is_taken_up_to_the_limit_and_is_a_413_past_it(gateway, pod):
    padding = 32 * MIB - len(json.dumps(chat("")))
    assert gateway.http.post(CHAT, content=json.dumps(chat("x" * padding))).status_code == 200
    reply = gateway.http.post(CHAT, content=json.dumps(chat("x" * (padding + 1))))
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "request_too_large")
    assert gateway.settled(reply)["outcome"] == "rejected"


def test_our_own_limit_holds_where_envoys_is_higher(run, pod):
    sidecar = run(Sidecar({"pools": [pool(pod)], "requests": {"maxBodyBytes": 2000}}))
    envoy = run(
        Envoy([sidecar], {"default": [pod.address]}, lambda manager, _: manager["http_filters"].pop(1))
    )
    body = json.dumps(chat("x" * 3000)).encode()
    for content in (body, iter([body])):
        reply = envoy.http.post("/v1/messages", content=content)
        assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "script",
    [
        Script([b"\x00\xff garbage \n\n", b"more"]),
        Script([b'{"choices": [', b"nope"], headers=JSON),
        Script([b"<html>", b"</html>"], headers={"content-type": "text/html"}),
        Script([b"not gzip"], headers={**JSON, "content-encoding": "br"}),
        Script([b"data: ", *[b"x" * MIB] * 20]),
        Script([b'{"text":"', *[b"x" * MIB] * 20], headers=JSON),
    ],
    ids=["garbage", "broken JSON", "HTML", "unknown encoding", "endless event", "endless JSON"],
)
def test_an_unreadable_reply_passes_whole_and_shows_in_a_counter(gateway, pod, script):
    pod.script = script
    before = gateway.metric("extproc_parse_failures_total")
    with gateway.http.stream("POST", CHAT, json=chat(model="alias", stream=True)) as reply:
        assert b"".join(reply.iter_raw()) == b"".join(script.chunks)
    assert gateway.settled(reply)["usage"]["source"] == "estimated"
    assert gateway.metric("extproc_parse_failures_total") == before + 1


@pytest.mark.parametrize("usage_first", [False, True])
def test_a_50_mb_embeddings_reply_is_counted_and_keeps_its_alias(gateway, pod, usage_first):
    data = {"data": [{"index": 0, "embedding": [0.123456789] * 4000}] * 1000}
    rest = {"model": "m", "usage": {"prompt_tokens": 640, "total_tokens": 640}}
    pod.script = json_reply(rest | data if usage_first else data | rest)
    reply = gateway.http.post("/v1/embeddings", json={"model": "alias", "input": "a"})
    assert reply.content == pod.script.chunks[0].replace(b'"model": "m"', b'"model": "alias"')
    usage = gateway.settled(reply)["usage"]
    assert (usage["input"], usage["source"]) == (640, "reported")


def test_a_reply_gzipped_unasked_is_counted_and_left_alone(gateway, pod):
    generation = Generation("chat", "m", 7, 0, 3, wants_usage=True)
    events = [*generation.tokens(), generation.closing()]
    packer = zlib.compressobj(wbits=31)
    chunks = [packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) for event in events] + [packer.flush()]
    pod.script = Script(chunks, headers={**SSE, "content-encoding": "gzip"})
    reply = gateway.http.post(CHAT, json=chat(model="alias", stream=True))
    assert reply.content == b"".join(events)
    assert gateway.settled(reply)["usage"]["input"] == 7

    pod.script = json_reply(gzip.compress(b'{"error":{"code":"x"}}'), 400, {"content-encoding": "gzip"})
    assert gateway.settled(gateway.http.post(CHAT, json=chat(model="alias")))["error_code"] == "x"
    pod.script = json_reply(b"", 200, {"content-encoding": "gzip"})
    assert gateway.http.post(CHAT, json=chat()).status_code == 200


def test_the_reply_decides_the_format_not_the_request(gateway, pod):
    generation = Generation("chat", "m", 7, 0, 3, wants_usage=True)
    for script in (
        json_reply(generation.whole()),
        Script([*generation.tokens(), generation.closing()], headers={}),
    ):
        pod.script = script
        for stream in (False, True):
            usage = gateway.settled(gateway.http.post(CHAT, json=chat(stream=stream)))["usage"]
            assert (usage["input"], usage["output"], usage["source"]) == (7, 3, "reported")
