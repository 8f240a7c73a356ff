"""OpenAI's Responses API."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from extproc.domain.values import Refusal, Usage
from extproc.formats.dialect import Dialect, Json, text_pattern
from extproc.formats.errors import openai_error
from extproc.formats.jsonbytes import decode
from extproc.formats.reassembly import grow, overlay
from extproc.formats.response_parser import ResponseParser, TokenCounts, openai_counts
from extproc.formats.sse import encode_event

_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FINAL_STATUSES = ("completed", "incomplete", "failed", "cancelled")


class _Response(Struct):
    id: Any = None
    model: Any = None
    status: Any = None
    incomplete_details: Any = None
    usage: Any = None
    error: Any = None


class _Event(_Response):
    type: Any = None
    code: Any = None
    response: _Response | None = None


class ResponsesParser(ResponseParser):
    """Usage comes once, in the last event, which holds the whole response."""

    marker = re.compile(rb'"(?:response"\s*:|error")')
    envelope = "response"

    def __init__(self, choices_per_prompt: int = 1, prompts: int = 1) -> None:
        super().__init__(choices_per_prompt, prompts)
        self._counts: TokenCounts = {}

    def read(self, document: bytes) -> bool:
        event = decode(document, _Event)
        response = event.response or event
        self.note_identity(response.id, response.model)
        status = event.type.removeprefix("response.") if event.type in _FINAL_EVENTS else response.status
        if response.error or event.type == "error" or status == "failed":
            self.note_error(response.error or {"code": event.code})
        self.saw_last_event |= event.type in _FINAL_EVENTS
        if status in _FINAL_STATUSES:
            details = response.incomplete_details
            self.note_finish((details.get("reason") if isinstance(details, dict) else None) or status)
        is_placeholder = status in ("queued", "in_progress")  # some servers begin with zeros
        if not is_placeholder and (counts := openai_counts(response.usage)):
            self.usage_reports += 1
            self._counts.update(counts)
        return False

    def counts(self) -> TokenCounts:
        return self._counts

    def error_ending(self, refusal: Refusal) -> bytes:
        # The API's error event is flat, but the SDK raises only if there is also an `error` member.
        flat = {"type": "error", "code": refusal.code, "message": refusal.message, "param": None}
        return encode_event(encode(flat | openai_error(refusal)), "error")


def _reassemble(events: Iterable[Json], _usage: Usage | None) -> Json:
    """The last event has it all. The deltas matter only for a stream that was cut short."""
    whole: Json = {}
    items: list[Json] = []
    for event in events:
        kind = event.get("type") or ""
        overlay(whole, event.get("response") or {})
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
        grow(item, {"arguments": event["delta"]})
        return
    parts = item["content"] = item.get("content") or []
    if not parts or parts[-1].get("type") != part_type:
        parts.append({"type": part_type})
    grow(parts[-1], {"text": event["delta"]})


def _fill(counts: Json, key: str, **zeros: int) -> None:
    counts[key] = zeros | (counts.get(key) or {})


RESPONSES = Dialect(
    name="responses",
    binding_limit_keys=("max_output_tokens",),
    parser=ResponsesParser,
    streamed_text=text_pattern("delta"),  # other keys repeat the whole text when each part ends
    reassemble=_reassemble,
)
