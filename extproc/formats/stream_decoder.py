"""Reads a reply of server-sent events. This is the per-token path: most chunks are only searched."""

import re
from typing import NamedTuple

from extproc.domain.values import Refusal
from extproc.formats import sse
from extproc.formats.body_decoder import BodyDecoder, ResponseEdits
from extproc.formats.dialect import Dialect
from extproc.formats.jsonbytes import InvalidJson, remove_member
from extproc.formats.response_parser import ResponseParser

_MODEL_KEY = b'"model"'
_MODEL_MEMBER = re.compile(rb'"model"\s*:\s*"(?:[^"\\]|\\.)*+"')
_MAX_TEMPLATE_BYTES = 2048


class _AliasTemplate(NamedTuple):
    """One event's edit, to repeat on later events that are the same up to the model, or from it on."""

    start: bytes
    end: bytes
    old: bytes
    new: bytes


class StreamDecoder(BodyDecoder):
    """Reads events as they come. With edits, it holds back the start of an event until its end arrives."""

    def __init__(self, dialect: Dialect, parser: ResponseParser, edits: ResponseEdits) -> None:
        super().__init__(parser, edits)
        self._framer = sse.Framer()
        self._find_text = dialect.streamed_text.findall
        self._find_marker = parser.marker.search
        self._has_events = False
        self._template: _AliasTemplate | None = None
        self._inside_event = False  # the client has the start of an event and not its end

    @property
    def is_cut_short(self) -> bool:
        """No finish and no error so far, in a stream that we could read. Any other passes as it is."""
        readable = not self.problem or (self._has_events and self.problem not in ("oversize", "fault"))
        return readable and not (self.parser.saw_finish_reason or self.parser.error)

    def feed(self, chunk: bytes) -> bytes:
        whole = self._framer.feed(chunk)
        edited = self._read(whole) if whole else b""
        if whole is not chunk and (spilled := self._framer.spill()):
            self.problem = "oversize"
            edited += spilled
        return edited if self._editing else chunk

    def finish(self) -> bytes:
        rest = self._framer.flush()
        if not rest:
            return b""
        edited = self._read(rest)
        self._inside_event = True
        return edited if self._editing else b""

    def fail(self, refusal: Refusal) -> bytes:
        """Ends the stream with an error that stands as an event of its own."""
        rest = self.finish()
        if self._inside_event:
            rest += b"\n\n"
        return rest + self.parser.error_ending(refusal)

    def _read(self, whole: bytes) -> bytes:
        if self._has_events and not self.parser.saw_last_event and not self._is_marked(whole):
            models = whole.count(_MODEL_KEY) if self._alias else 0
            like = self._template
            if not models:
                self._estimate_output(self._find_text(whole))
                return whole
            if models == 1 and like and (whole.startswith(like.start) or whole.endswith(like.end)):
                self._estimate_output(self._find_text(whole))
                return whole.replace(like.old, like.new)
        try:
            edited = b"".join([self._read_event(event) for event in sse.split_events(whole)])
        except Exception:  # a fault of ours must not cost the client its bytes
            self.problem = "fault"
            return whole
        return whole if edited == whole else edited

    def _is_marked(self, events: bytes) -> bool:
        return b"[DONE]" in events or b"error" in events or self._find_marker(events) is not None

    def _read_event(self, event: bytes) -> bytes:
        if self.parser.saw_last_event:
            return event
        self._estimate_output(self._find_text(event))
        data = edited = sse.event_data(event)
        try:
            if (not self._has_events or self._is_marked(event)) and self._holds_json(event, data):
                # Even an event that will not decode shows that this is a stream of ours, cut short.
                self._has_events |= data.startswith(b"{")
                usage_only = self.parser.read(data)
                if usage_only and self._edits.hide_usage:
                    return sse.without_event(event)
                if self._edits.hide_running_usage and not usage_only:
                    edited = remove_member(edited, "usage")
            if self._alias and _MODEL_KEY in data:
                edited = self._restore_alias(edited)
                self._learn_template(event, edited)
        except InvalidJson:
            self.problem = self.problem or "invalid_json"
        return event if edited is data else sse.with_data(event, data, edited)

    def _learn_template(self, event: bytes, edited: bytes) -> None:
        if len(event) < _MAX_TEMPLATE_BYTES and event.count(_MODEL_KEY) == 1:
            old = _MODEL_MEMBER.search(event)
            new = _MODEL_MEMBER.search(edited)
            if old and new:
                self._template = _AliasTemplate(event[: old.end()], event[old.start() :], old[0], new[0])

    def _holds_json(self, event: bytes, data: bytes) -> bool:
        """Takes in what an event says outside JSON: the end, an error by name, or mere noise."""
        if data.strip() == b"[DONE]":
            self.parser.note_last_event()
            return False
        if b"error" in event and (sse.event_name(event) == b"error" or event.startswith(b"error:")):
            self.parser.note_error(None)
        if not data and event.strip() and not event.lstrip().startswith((b":", b"event:", b"id:", b"retry:")):
            self.problem = self.problem or "unknown_format"
        return bool(data)
