"""OpenAI's Responses API."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from extproc.domain.values import Refusal
from extproc.formats.errors import error_object
from extproc.formats.jsonbytes import decode
from extproc.formats.reading import Counts, Reading, openai_counts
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


class ResponsesReading(Reading):
    marker = re.compile(rb'"(?:response"\s*:|error")')
    envelope = "response"

    def __init__(self, choices_per_prompt: int = 1) -> None:
        super().__init__(choices_per_prompt)
        self._counts: Counts = {}

    def read(self, document: bytes) -> bool:
        event = decode(document, _Event)
        response = event.response or event
        self.note_identity(response.id, response.model)
        status = event.type.removeprefix("response.") if event.type in _FINAL_EVENTS else response.status
        if response.error or event.type == "error" or status == "failed":
            self.note_error(response.error or {"code": event.code})
        self.closed |= event.type in _FINAL_EVENTS
        if status in _FINAL_STATUSES:
            details = response.incomplete_details
            self.note_finish((details.get("reason") if isinstance(details, dict) else None) or status)
        if counts := openai_counts(response.usage):
            self.reports += 1
            self._counts.update(counts)
        return False

    def counts(self) -> Counts:
        return self._counts

    def error_ending(self, refusal: Refusal) -> bytes:
        # The API's error event is flat, but the SDK raises only if there is also an `error` member.
        flat = {"type": "error", "code": refusal.code, "message": refusal.message, "param": None}
        return encode_event(msgspec.json.encode(flat | error_object(refusal)), "error")
