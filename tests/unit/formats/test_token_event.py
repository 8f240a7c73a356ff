"""The short way for a token's event gives just what the long way does."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.formats.apis import find_api
from extproc.formats.body_decoder import ResponseEdits
from extproc.formats.request import ParsedRequest
from testkit.captures import load_captures
from testkit.tracking import track_response

EDITS = [
    ResponseEdits(),
    ResponseEdits("alias €"),
    ResponseEdits(hide_usage=True),
    ResponseEdits("alias", hide_usage=True, hide_running_usage=True, hide_running_timings=True),
]
STREAMS = [capture for capture in load_captures() if capture.is_stream and capture.status == 200]


def follow(chunks, path, edits, *, short_way):
    """What was sent on and would be billed after each chunk, and how many went the short way."""
    tracker = track_response(find_api("POST", path)[0], ParsedRequest(), 200, {}, edits, keep_bytes=1 << 20)
    states = []
    taken = 0
    for chunk in chunks:
        out = tracker.feed_token(chunk) if short_way and not tracker.has_ended else None
        taken += out is not None
        states.append((tracker.feed(chunk, end=False) if out is None else out, tracker.usage()))
    return (states, tracker.ending(), tracker.problem, tracker.body()), taken


def token(text, count=None, index=0, **more):
    event = {"id": "a", "model": "m", "choices": [{"index": index, "delta": {"content": text}, **more}]}
    if count is not None:
        event["usage"] = {"prompt_tokens": 5, "completion_tokens": count}
    return b"data: %s\n\n" % json.dumps(event, separators=(",", ":")).encode()


@pytest.mark.parametrize("edits", EDITS)
def test_real_engines_streams_come_out_the_same(edits):
    taken_by_server = {}
    for capture in STREAMS:
        events = [event + b"\n\n" for event in capture.body.encode().split(b"\n\n")[:-1]]
        path = capture.request["path"]
        result, taken = follow(events, path, edits, short_way=True)
        assert result == follow(events, path, edits, short_way=False)[0], capture
        taken_by_server[capture.server] = taken_by_server.get(capture.server, 0) + taken
    assert min(taken_by_server.values()) > 20


@pytest.mark.parametrize("edits", EDITS)
@pytest.mark.parametrize("has_counts", [False, True])
def test_all_but_the_first_few_tokens_take_the_short_way(edits, has_counts):
    events = [token(f' "{number}"\n', number if has_counts else None) for number in range(1, 51)]
    assert follow(events, "/v1/chat/completions", edits, short_way=True)[1] >= 47


TEXTS = st.sampled_from(["a", "", " error", "[DONE]", '"model', '"usage":{', "\\", "\n\n", "€", '"}}]}'])
EVENTS = st.one_of(
    st.builds(token, TEXTS),
    st.builds(token, TEXTS, st.integers(1, 99)),
    st.builds(token, TEXTS, st.integers(1, 99), st.integers(0, 1)),
    st.builds(token, TEXTS, finish_reason=st.just("stop")),
    st.sampled_from([b": ping\n\n", token("a") * 2, token("cut")[:40]]),
)


@settings(max_examples=60)
@given(st.lists(st.tuples(EVENTS, st.integers(1, 4)), max_size=8), st.sampled_from(EDITS))
def test_any_mix_of_events_comes_out_the_same(runs, edits):
    chunks = [event for event, times in runs for _ in range(times)]
    short, _ = follow(chunks, "/v1/chat/completions", edits, short_way=True)
    assert short == follow(chunks, "/v1/chat/completions", edits, short_way=False)[0]
