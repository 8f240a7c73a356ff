"""Anthropic's Messages API."""

import re
from typing import Any

from msgspec import Struct

from extproc.domain.values import Refusal
from extproc.formats.errors import error_body
from extproc.formats.jsonbytes import decode
from extproc.formats.reading import Counts, Reading, pick_counts
from extproc.formats.sse import encode_event

_USAGE: dict[str, tuple[str, ...]] = {
    "input": ("input_tokens",),
    "output": ("output_tokens",),
    "cached_input": ("cache_read_input_tokens",),
    "cache_creation": ("cache_creation_input_tokens",),
}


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


class MessagesReading(Reading):
    marker = re.compile(rb'"(?:message_(?:start|delta|stop)|error)"')
    envelope = "message"

    def __init__(self, choices_per_prompt: int = 1) -> None:
        super().__init__(choices_per_prompt)
        self._latest: Counts = {}

    def read(self, document: bytes) -> bool:
        event = decode(document, _Event)
        message = event.message if isinstance(event.message, _Message) else event
        self.note_identity(message.id, message.model)
        self.note_finish((event.delta or message).stop_reason)
        if event.type == "message_stop":
            self.finished = self.closed = True
        if event.error or event.type == "error":
            self.note_error(event.error)
        if counts := pick_counts(message.usage, _USAGE):
            if event.type == "message_start":
                counts.pop("output", None)  # a placeholder: nothing has been generated yet
            self.reports += 1
            self._latest.update(counts)
        return False

    def counts(self) -> Counts:
        counts = dict(self._latest)
        if "input" in counts:  # Anthropic's figure leaves out both kinds of cached token
            counts["input"] += counts.get("cached_input", 0) + counts.get("cache_creation", 0)
        return counts

    def error_ending(self, refusal: Refusal) -> bytes:
        error = encode_event(error_body(refusal, "messages"), "error")
        return error + encode_event(b'{"type":"message_stop"}', "message_stop")
