"""A recorded stream reads as the reply that its API would have given unstreamed."""

import json

import pytest
from anthropic.types import Message
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from extproc.domain.values import Usage
from extproc.formats.apis import DIALECTS, find_api
from extproc.formats.excerpts import without_media
from extproc.formats.reassembly import reassemble
from testkit.captures import load_captures

SDK_TYPES = {"chat": ChatCompletion, "completions": Completion, "messages": Message, "responses": Response}
STREAMS = [
    each for each in load_captures() if each.is_stream and each.status == 200 and "native" not in each.case
]


def dialect_of(capture):
    return find_api("POST", capture.request["path"])[0].dialect


def stream_of(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def chat_of(*deltas):
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    return reassemble(stream_of(*events), DIALECTS["chat"], None)["choices"][0]["message"]


@pytest.mark.parametrize("capture", [each for each in STREAMS if "hangup" not in each.case], ids=str)
def test_every_captured_stream_passes_the_sdks_strict_types(capture):
    whole = reassemble(capture.body.encode(), dialect_of(capture), None)
    reply = SDK_TYPES[dialect_of(capture).name].model_validate_json(json.dumps(whole), strict=True)
    assert getattr(reply, "choices", None) or getattr(reply, "output", None) or reply.content


@pytest.mark.parametrize("capture", STREAMS, ids=str)
def test_a_stream_cut_anywhere_gives_what_had_come(capture):
    body = capture.body.encode()
    for end in range(body.index(b"\n\n"), len(body), 211):
        assert reassemble(body[:end], dialect_of(capture), None)["id"]


@pytest.mark.parametrize(
    "capture", [each for each in STREAMS if dialect_of(each).name == "responses"], ids=str
)
def test_responses_deltas_add_up_to_the_final_event(capture):
    def texts(stream):
        output = reassemble(stream, DIALECTS["responses"], None)["output"]
        return [(part["type"], part["text"]) for item in output for part in item["content"]]

    body = capture.body.encode()
    assert texts(body[: body.rindex(b"data:")]) == texts(body) != []


@pytest.mark.parametrize("index", [{"index": 0}, {}])
def test_a_new_id_starts_a_new_tool_call(index):
    pieces = [
        {"id": "p", "function": {"name": "f", "arguments": '{"k":'}},
        {"id": "p", "function": {"name": "f", "arguments": "1}"}},
        {"id": "q", "function": {"name": "f", "arguments": '{"k":'}},
        {"function": {"arguments": "2}"}},
    ]
    assert chat_of(*({"tool_calls": [index | piece]} for piece in pieces))["tool_calls"] == [
        {"id": "p", "type": "function", "function": {"name": "f", "arguments": '{"k":1}'}},
        {"id": "q", "type": "function", "function": {"name": "f", "arguments": '{"k":2}'}},
    ]


def test_interleaved_tool_calls_merge_by_index():
    opening = [{"index": 0, "id": "p"}, {"index": 1, "id": "q"}]
    pieces = [
        {"index": index, "function": {"arguments": text}}
        for index, text in zip((0, 1, 0), "abc", strict=True)
    ]
    calls = chat_of({"tool_calls": opening}, {"tool_calls": pieces})["tool_calls"]
    assert [(call["id"], call["function"]["arguments"]) for call in calls] == [("p", "ac"), ("q", "b")]


def test_choices_stay_apart_and_survive_a_usage_only_ending():
    pieces = [(1, "bl", None), (0, "re", None), (0, "d", "stop"), (1, "ue", "length")]
    events = [
        {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": reason}]}
        for index, text, reason in pieces
    ]
    whole = reassemble(
        stream_of(*events, {"choices": [], "usage": {"total_tokens": 9}}), DIALECTS["chat"], None
    )
    choices = [(choice["message"]["content"], choice["finish_reason"]) for choice in whole["choices"]]
    assert (choices, whole["usage"]) == ([("red", "stop"), ("blue", "length")], {"total_tokens": 9})


def test_usage_that_the_client_did_not_ask_for_is_put_back():
    whole = reassemble(stream_of({"choices": [{"delta": {"content": "a"}}]}), DIALECTS["chat"], Usage(7, 3))
    assert whole["usage"] == {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}


def test_reasoning_keeps_the_name_it_came_with():
    message = chat_of({"reasoning": "a", "reasoning_content": "x"}, {"reasoning": "b"}, {"content": "c"})
    assert message == {"role": "assistant", "content": "c", "reasoning": "ab", "reasoning_content": "x"}


def test_anthropic_tool_input_is_decoded():
    capture = next(each for each in STREAMS if each.case == "messages-stream-tool-call")
    block = reassemble(capture.body.encode(), DIALECTS["messages"], None)["content"][-1]
    assert (block["name"], "city" in block["input"], "partial_json" in block) == ("get_weather", True, False)


def test_an_error_inside_a_stream_keeps_the_text_before_it():
    events = {"choices": [{"delta": {"content": "so far"}}]}, {"error": {"code": 500}}
    whole = reassemble(stream_of(*events), DIALECTS["chat"], None)
    assert (whole["choices"][0]["message"]["content"], whole["error"]) == ("so far", {"code": 500})


@pytest.mark.parametrize("dialect", SDK_TYPES)
@pytest.mark.parametrize("stream", [b"", b"data: {\n\n", b'data: {"choices":[7],"response":7}\n\n'])
def test_nonsense_is_not_reassembled(dialect, stream):
    assert reassemble(stream, DIALECTS[dialect], None) is None


def test_media_gives_way_to_its_size():
    body = json.dumps(
        [{"url": "data:image/png;base64," + "A" * 9000}, {"data": "B" * 2000}, "after"]
    ).encode()
    assert json.loads(without_media(body, 200)) == [
        {"url": "data:image/png;base64,[9000 bytes cut]"},
        {"data": "[2000 bytes cut]"},
        "after",
    ]
