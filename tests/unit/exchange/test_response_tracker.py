"""Usage from replies, however they are spelt and cut. No I/O."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.domain.values import Usage
from extproc.formats.apis import find_api
from extproc.formats.body_decoder import ResponseEdits
from extproc.formats.dialects.chat import ChatParser
from extproc.formats.prompt_size import PromptSize
from extproc.formats.request import ParsedRequest, read_request
from testkit.captures import cut, load_captures
from testkit.tracking import track_response

CHAT, MESSAGES, RESPONSES = "/chat/completions", "/messages", "/responses"
DONE = b"data: [DONE]\n\n"
ALL_EDITS = ResponseEdits("alias €", hide_usage=True, hide_running_usage=True)


def watch(chunks, path=CHAT, ask=None, edits=None, end=True, headers=None):
    watched = track_response(
        find_api("POST", path)[0],
        ask or ParsedRequest(size=PromptSize(token_ids=99)),
        200,
        headers or {},
        edits or ResponseEdits(),
        0,
    )
    out = b"".join(watched.feed(chunk, end=False) for chunk in chunks)
    return watched, out + (watched.feed(b"", end=True) if end else b"")


def events(*documents):
    return b"".join(
        b"data: %s\n\n" % json.dumps(document, ensure_ascii=False).encode() for document in documents
    )


def usage(prompt, completion, **more):
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        **more,
    }


def delta(text, **more):
    return {"choices": [{"index": 0, "delta": {"content": text}}], **more}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("field", [b"data: ", b"data:"])
def test_every_cut_of_every_spelling_gives_the_same_count_and_bytes(newline, field):
    def spell(data):
        return data.replace(b"data: ", field).replace(b"\n", newline)

    kept, hidden = (
        b"\xef\xbb\xbf: ping\n\n" + events(delta("€ \u2028\u0085")),
        events({"choices": [], "usage": usage(7, 3)}),
    )
    stream = spell(kept + hidden + DONE)
    for chunks in [*(cut(stream, [point]) for point in range(len(stream))), cut(stream, range(len(stream)))]:
        watched, out = watch(
            chunks, edits=ResponseEdits(hide_usage=True), headers={"content-type": "text/event-stream"}
        )
        assert (watched.usage(), out) == (Usage(7, 3), spell(kept + DONE))


@settings(max_examples=400)
@given(
    st.sampled_from([each for each in load_captures() if each.status == 200]),
    st.sampled_from([ResponseEdits(), ALL_EDITS]),
    st.data(),
)
@pytest.mark.slow
def test_cuts_change_nothing_in_a_capture(capture, edits, data):
    body, ask = capture.body.encode(), read_request(capture.request_body)
    points = data.draw(st.lists(st.integers(0, len(body)), max_size=60))
    whole, whole_out = watch([body], capture.request["path"], ask, edits)
    pieces, pieces_out = watch(cut(body, points), capture.request["path"], ask, edits)
    assert (pieces.usage(), pieces.ending(), pieces_out) == (whole.usage(), whole.ending(), whole_out)


def test_without_edits_each_chunk_passes_at_once():
    watched, _ = watch([], end=False)
    for chunk in cut(events(delta("a"), {"usage": usage(7, 3)}), range(0, 200, 9)):
        assert watched.feed(chunk, end=False) is chunk


def test_running_totals_are_snapshots_and_null_erases_nothing():
    stream = events(*(delta("a", usage=usage(7, count)) for count in (1, 2, 3)), delta("", usage=None))
    assert watch([stream, DONE])[0].usage() == Usage(7, 3)


def test_an_event_with_content_and_usage_is_not_hidden():
    stream = events(delta("a", usage=usage(7, 1))) + DONE
    assert watch([stream], edits=ResponseEdits(hide_usage=True))[1] == stream


@pytest.mark.parametrize(
    "wrong", [None, [], {"prompt_tokens": "7"}, {"prompt_tokens": -1}, {"prompt_tokens": True}]
)
def test_wrongly_typed_usage_counts_as_missing(wrong):
    stream = events(delta("a", usage=wrong)) + DONE
    watched, out = watch([stream])
    assert (watched.usage(), watched.problem, out) == (
        Usage(99, 1, source="estimated"),
        "usage_missing",
        stream,
    )


def test_a_reported_zero_is_not_replaced_by_an_estimate():
    watched, _ = watch([events(delta("a", usage=usage(0, 0)))], end=False)
    assert (watched.usage(), watched.ending().result) == (Usage(0, 0), "aborted")


def test_an_estimate_weighs_long_deltas_and_stops_at_max_tokens():
    stream = events(delta("a"), delta("x" * 40), delta(""))
    assert watch([stream], end=False)[0].usage() == Usage(99, 7, source="estimated")
    assert watch([stream], ask=ParsedRequest(max_tokens=5), end=False)[0].usage().output == 5


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"usage": usage(20, 9, prompt_tokens_details=None, reasoning_tokens=4)}, Usage(20, 9, None, 4)),
        ({"timings": {"cache_n": 15, "prompt_n": 5, "predicted_n": 9}}, Usage(20, 9, 15)),
        ({"usage": usage(20, 9), "timings": {"prompt_n": 1, "predicted_n": 1}}, Usage(20, 9)),
        ({"usage": usage(20, 9, prompt_tokens_details={"cached_tokens": 99})}, Usage(20, 9, 20)),
        ({"usage": usage(20, 9), "text": "\ud83e", "logprob": float("-inf")}, Usage(20, 9)),
    ],
)
def test_each_servers_details_are_read(reply, expected):
    assert watch([json.dumps(reply).encode()])[0].usage() == expected


def test_rerank_counts_its_total_as_input():
    assert watch([b'{"usage":{"total_tokens":31},"results":[]}'], "/v2/rerank")[0].usage() == Usage(31, 0)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ({"input_tokens": 12, "output_tokens": 1}, {"output_tokens": 5}, Usage(12, 5)),
        ({"input_tokens": 0}, {"input_tokens": 12, "output_tokens": 5}, Usage(12, 5)),
        (
            {"input_tokens": 4, "cache_read_input_tokens": 8},
            {"cache_read_input_tokens": 8, "output_tokens": 5},
            Usage(12, 5, 8),
        ),
        (
            {"input_tokens": 100},
            {"input_tokens": 20, "cache_read_input_tokens": 80, "output_tokens": 5},
            Usage(100, 5, 80),
        ),
    ],
)
def test_anthropic_usage_merges_field_by_field(start, end, expected):
    opening = {"type": "message_start", "message": {"usage": start}}
    closing = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": end}
    assert watch([events(opening, closing, {"type": "message_stop"})], MESSAGES)[0].usage() == expected


def test_an_abandoned_anthropic_stream_keeps_its_input_and_estimates_its_output():
    opening = {"type": "message_start", "message": {"usage": {"input_tokens": 12, "output_tokens": 1}}}
    text = {"type": "content_block_delta", "delta": {"text": "a"}}
    assert watch([events(opening, text, text)], MESSAGES, end=False)[0].usage() == Usage(
        12, 2, source="estimated"
    )


@pytest.mark.parametrize(
    ("ending", "result"), [("completed", "ok"), ("incomplete", "ok"), ("failed", "server_error")]
)
def test_every_final_responses_event_is_metered(ending, result):
    response = {"output": "a\u2028b", "usage": {"input_tokens": 6, "output_tokens": 16}}
    watched, _ = watch([events({"type": f"response.{ending}", "response": response})], RESPONSES, end=False)
    assert (watched.usage(), watched.ending().result) == (Usage(6, 16), result)


def test_a_last_event_without_its_blank_line_counts():
    stream = events({"choices": [{"finish_reason": "stop"}]}, {"usage": usage(7, 3)}).rstrip()
    watched, out = watch([stream])
    assert (watched.usage(), watched.ending().result, out) == (Usage(7, 3), "ok", stream)


def test_a_gzip_bomb_passes_unread():
    bomb = gzip.compress(b'{"a":"' + b"0" * 100_000_000, 1)
    watched, out = watch([bomb], headers={"content-encoding": "gzip"})
    assert (out, watched.problem) == (bomb, "encoding")


@pytest.mark.parametrize("reply", [events(delta("a", model="m")) + DONE, b'{"model":"m"}'])
def test_a_fault_in_reading_costs_the_client_no_byte(monkeypatch, reply):
    monkeypatch.setattr(ChatParser, "read", lambda *_: 1 / 0)
    watched, out = watch(cut(reply, [5, 30]), edits=ALL_EDITS)
    assert (out, watched.problem) == (reply, "fault")


@pytest.mark.parametrize("size", [1000, 10**7])
@pytest.mark.slow
def test_usage_between_two_long_arrays_is_found(size):
    counts = usage(30, 40, prompt_tokens_details={"cached_tokens": 5, "multimodal_tokens": {"image": 1}})
    logprobs = [{"7": {"logprob": -1.5, "decoded_token": "usage"}}] * 90_000
    reply = {"choices": [{"logprobs": logprobs}], "usage": counts, "prompt_logprobs": logprobs}
    body = json.dumps(reply).encode()
    watched, out = watch(body[at : at + size] for at in range(0, len(body), size))
    assert (watched.usage(), watched.problem, out == body) == (Usage(30, 40, 5), "", True)
