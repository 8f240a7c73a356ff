"""Every recorded exchange, replayed through a real Envoy: the right usage, and the client's bytes intact."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testkit.captures import cut, load_captures
from testkit.pods import Pod, Script
from testkit.product import Up, pool

ALL = load_captures()
FORWARDED = [capture for capture in ALL if capture.case != "error-invalid-json"]
COUNT_ONLY_THE_FIRST_CHOICE = ("llama.cpp-chat-buffered-n2", "llama.cpp-completions-two-prompts")


@pytest.fixture(scope="module")
def replay(run_for_module):
    pod = run_for_module(Pod(models=[]))
    gateway = run_for_module(Up({"pools": [pool(pod)]}))

    def send(capture, chunks):
        headers = {name: value for name, value in capture.headers.items() if name != "transfer-encoding"}
        pod.script = Script(chunks, capture.status, headers)
        request = capture.request
        reply = gateway.http.post(request["path"], content=capture.request_body, headers=request["headers"])
        return reply, gateway.settled(reply), pod.received[-1] if pod.received else None

    return send


def usage_was_injected(capture):
    request = json.loads(capture.request_body)
    asked = (request.get("stream_options") or {}).get("include_usage")
    return capture.request["path"].endswith("/completions") and bool(request.get("stream")) and not asked


def check(capture, reply, line, received):
    expected_bytes = capture.body.encode()
    if usage_was_injected(capture):
        assert received.json["stream_options"]["include_usage"] is True
        events = expected_bytes.split(b"\n\n")
        expected_bytes = b"\n\n".join(event for event in events if b'"choices":[],' not in event)
    else:
        assert received.body == capture.request_body
    assert reply.status_code == capture.status
    if capture.case.endswith("hangup"):
        assert reply.content.startswith(expected_bytes)
        error, done, _ = reply.content.removeprefix(expected_bytes).split(b"\n\n")
        assert (json.loads(error[6:])["error"]["code"], done) == ("stream_truncated", b"data: [DONE]")
        assert line["outcome"] == "server_error"
    else:
        assert reply.content == expected_bytes
        assert line["outcome"] == {2: "ok", 4: "client_error", 5: "server_error"}[capture.status // 100]

    expected = capture.expected
    if str(capture) in COUNT_ONLY_THE_FIRST_CHOICE:
        assert line["usage"]["source"] == "estimated"
        assert line["usage"]["input"] >= expected["input_tokens"]
        assert line["usage"]["output"] >= capture.server_counters["llamacpp:tokens_predicted_total"]
    elif expected["usage_reported"]:
        # The pod passes for vLLM, whose cached count is not taken with several choices.
        has_choices = json.loads(capture.request_body).get("n", 1) > 1
        assert line["usage"] == {
            "input": expected["input_tokens"],
            "output": expected["output_tokens"] or 0,
            "cached_input": None if has_choices else expected["cached_input_tokens"],
            "reasoning": expected["reasoning_tokens"],
            "source": "reported",
        }
    elif capture.status >= 400 or "count-tokens" in capture.case:
        assert line["usage"] is None
    elif '"timings"' in capture.body:
        assert line["usage"]["source"] == "reported"
        assert line["usage"]["output"] == capture.server_counters["llamacpp:tokens_predicted_total"]
    else:
        assert line["usage"]["source"] == "estimated"
        assert line["usage"]["input" if "embeddings" in capture.case else "output"] > 0


@pytest.mark.parametrize("capture", FORWARDED, ids=str)
def test_a_capture_as_it_was_cut(replay, capture):
    check(capture, *replay(capture, capture.chunks))


@settings(max_examples=250)
@given(st.sampled_from(FORWARDED), st.data())
def test_a_capture_cut_anywhere(replay, capture, data):
    body = capture.body.encode()
    points = data.draw(
        st.lists(st.integers(0, len(body)) | st.integers(max(0, len(body) - 400), len(body)), max_size=12)
    )
    check(capture, *replay(capture, cut(body, points)))


@pytest.mark.parametrize("capture", [capture for capture in ALL if capture not in FORWARDED], ids=str)
def test_invalid_json_is_a_400_whatever_the_server_would_say(replay, capture):
    reply, line, _ = replay(capture, capture.chunks)
    assert (reply.status_code, reply.json()["error"]["code"], line["outcome"]) == (
        400,
        "invalid_json",
        "rejected",
    )
