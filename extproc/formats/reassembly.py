"""Turns a recorded stream into the one reply that its API would have given unstreamed.

This runs only when someone reads a record. A stream may be cut anywhere, and gives what had come by then.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from extproc.domain.values import Dialect, Usage
from extproc.formats import sse
from extproc.formats.jsonbytes import InvalidJson, decode

Json = dict[str, Any]

# In a delta these are whole values, however often they are repeated. Any other string is a piece.
_LABELS = ("role", "id", "type", "finish_reason", "stop_reason")


def reassemble(stream: bytes, dialect: Dialect, usage: Usage | None) -> Json | None:
    """None if the stream is not in the API's shape. `usage` is what was metered."""
    assemble = {"messages": _message, "responses": _response}.get(dialect, _completion)
    try:
        return assemble(_events(stream), usage if usage and usage.source == "reported" else None) or None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return None


def _events(stream: bytes) -> Iterator[Json]:
    for event in sse.split_events(stream):
        with suppress(InvalidJson):
            yield decode(sse.event_data(event), Json)


def _grow(whole: Json, delta: Json) -> None:
    for key, piece in delta.items():
        before = whole.get(key)
        if isinstance(before, dict) and isinstance(piece, dict):
            _grow(before, piece)
        elif before and piece and isinstance(piece, str | list) and key not in _LABELS:
            whole[key] = before if key == "name" and piece == before else before + piece
        elif piece or before is None:
            whole[key] = piece


def _update(whole: Json, news: Json) -> None:
    whole.update({key: value for key, value in news.items() if value is not None or key not in whole})


def _completion(events: Iterable[Json], usage: Usage | None) -> Json:
    whole: Json = {}
    choices: dict[int, Json] = defaultdict(dict)
    calls: dict[int, list[Json]] = defaultdict(list)
    for event in events:
        for choice in event.pop("choices", None) or ():
            index = choice["index"] = choice.get("index") or 0
            if (delta := choice.pop("delta", None)) is not None:
                for piece in delta.pop("tool_calls", None) or ():
                    _grow(_find_call(calls[index], piece), piece)
                choice["message"] = {"role": "assistant", "content": None} | delta
            _grow(choices[index], choice)
        _update(whole, event)
    if not choices:
        return whole
    for index, made in calls.items():
        message = choices[index]["message"]
        message["content"] = message["content"] or None
        message["tool_calls"] = [{key: call[key] for key in call if key != "index"} for call in made]
    if str(whole.get("object")).endswith(".chunk"):
        whole["object"] = whole["object"].removesuffix(".chunk")
    if usage:
        counts: Json = {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.total,
        }
        if usage.cached_input is not None:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_input}
        whole["usage"] = (whole.get("usage") or {}) | counts
    return whole | {"choices": [{"finish_reason": None} | choices[index] for index in sorted(choices)]}


def _find_call(calls: list[Json], piece: Json) -> Json:
    """Some servers give every call the same index, or none, so a new id always starts a new call."""
    for call in reversed(calls):
        same_place = piece.get("index") in (None, call.get("index"))
        if call["id"] == piece["id"] if piece.get("id") and call["id"] else same_place:
            return call
    calls.append({"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
    return calls[-1]


def _message(events: Iterable[Json], _usage: Usage | None) -> Json:
    whole: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                whole = event["message"]
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                delta = {key: value for key, value in event["delta"].items() if key != "type"}
                _grow(
                    blocks[event["index"]],
                    {"citations": [delta["citation"]]} if "citation" in delta else delta,
                )
            case "message_delta":
                _update(whole, event["delta"])
                _update(whole.setdefault("usage", {}), event.get("usage") or {})
            case "error":
                whole["error"] = event.get("error")
    for block in blocks.values():
        if block.get("type") == "thinking":
            block.setdefault("signature", "")
        if str(block.get("type")).endswith("tool_use"):
            block.setdefault("input", {})
            with suppress(InvalidJson):  # arguments that were cut short stay as text
                block["input"] = decode(block.get("partial_json", "").encode(errors="replace"), Json)
                del block["partial_json"]
    return whole and whole | {"content": [blocks[index] for index in sorted(blocks)]}


def _response(events: Iterable[Json], _usage: Usage | None) -> Json:
    """The last event has it all. The deltas matter only for a stream that was cut short."""
    whole: Json = {}
    items: list[Json] = []
    for event in events:
        kind = event.get("type") or ""
        _update(whole, event.get("response") or {})
        if kind == "error":
            whole["error"] = {"code": event.get("code"), "message": event.get("message")}
        elif kind == "response.output_item.added":
            items.append(event["item"])
        elif kind.endswith(".delta") and items:
            _add_delta(
                next((item for item in items if item.get("id") == event.get("item_id")), items[-1]), event
            )
    if counts := whole.get("usage"):
        _fill(counts, "input_tokens_details", cached_tokens=0, cache_write_tokens=0)
        _fill(counts, "output_tokens_details", reasoning_tokens=0)
    # llama.cpp leaves out what the API echoes from the request.
    defaults = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return whole and defaults | whole | {"output": whole.get("output") or items}


def _add_delta(item: Json, event: Json) -> None:
    part_type = event["type"].removeprefix("response.").removesuffix(".delta")
    if part_type.endswith("arguments"):
        _grow(item, {"arguments": event["delta"]})
        return
    parts = item["content"] = item.get("content") or []
    if not parts or parts[-1].get("type") != part_type:
        parts.append({"type": part_type})
    _grow(parts[-1], {"text": event["delta"]})


def _fill(counts: Json, key: str, **zeros: int) -> None:
    counts[key] = zeros | (counts.get(key) or {})
