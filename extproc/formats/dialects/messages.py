"""Anthropic's Messages API."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from extproc.domain.values import Refusal, Usage
from extproc.formats.dialect import Dialect, Json
from extproc.formats.errors import error_type
from extproc.formats.jsonbytes import InvalidJson, decode
from extproc.formats.reassembly import grow, overlay
from extproc.formats.response_parser import CountPaths, ResponseParser, TokenCounts, pick_counts
from extproc.formats.sse import encode_event

_USAGE: CountPaths = {
    "input": ("input_tokens",),
    "output": ("output_tokens",),
    "cached_input": ("cache_read_input_tokens",),
    "cache_creation": ("cache_creation_input_tokens",),
}
_JSON_ERROR = re.compile(r"[A-Z][\w ',:\\]+: line \d+ column \d+ \(char \d+\)")  # Python's own
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large"}


class _Message(Struct):
    id: Any = None
    model: Any = None
    stop_reason: Any = None
    usage: Any = None


class _Event(_Message):
    type: Any = None
    error: Any = None
    message: _Message | str | None = None
    delta: _Message | None = None


class MessagesParser(ResponseParser):
    """Usage comes at the start and near the end, and each later count replaces an earlier one."""

    marker = re.compile(rb'"(?:message_(?:start|delta|stop)|error)"')
    envelope = "message"

    def __init__(self, choices_per_prompt: int = 1, prompts: int = 1) -> None:
        super().__init__(choices_per_prompt, prompts)
        self._latest: TokenCounts = {}

    def read(self, document: bytes) -> bool:
        event = decode(document, _Event)
        message = event.message if isinstance(event.message, _Message) else event
        self.note_identity(message.id, message.model)
        self.note_finish((event.delta or message).stop_reason)
        if event.type == "message_stop":
            self.note_last_event()
        if event.error or event.type == "error":
            self.note_error(event.error)
        if counts := pick_counts(message.usage, _USAGE):
            if event.type == "message_start":
                counts.pop("output", None)  # a placeholder: nothing has been generated yet
                if not any(counts.values()):  # likewise, since no prompt is empty
                    counts.clear()
            self.usage_reports += 1
            self._latest.update(counts)
        return False

    def comes_after_work(self, error_type: str, message: str) -> bool:
        """vLLM decodes a tool call that the model wrote, and fails if `max_tokens` has cut it short."""
        return bool(_JSON_ERROR.fullmatch(message)) or super().comes_after_work(error_type, message)

    def counts(self) -> TokenCounts:
        counts = dict(self._latest)
        if "input" in counts:  # Anthropic's figure leaves out both kinds of cached token
            counts["input"] += counts.get("cached_input", 0) + counts.get("cache_creation", 0)
        return counts

    def error_ending(self, refusal: Refusal) -> bytes:
        error = encode_event(encode(_error_object(refusal)), "error")
        return error + encode_event(b'{"type":"message_stop"}', "message_stop")


def _error_object(refusal: Refusal) -> Json:
    status = refusal.status
    kind = "api_error" if status >= 500 else _ERROR_TYPES.get(status) or error_type(status)
    return {"type": "error", "error": {"message": refusal.message, "type": kind, "code": refusal.code}}


def _reassemble(events: Iterable[Json], _usage: Usage | None) -> Json:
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
                grow(
                    blocks[event["index"]],
                    {"citations": [delta["citation"]]} if "citation" in delta else delta,
                )
            case "message_delta":
                overlay(whole, event["delta"])
                overlay(whole.setdefault("usage", {}), event.get("usage") or {})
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


MESSAGES = Dialect(
    name="messages",
    vendor="anthropic",
    binding_limit_keys=("max_tokens",),
    parser=MessagesParser,
    reassemble=_reassemble,
    error_object=_error_object,
)
