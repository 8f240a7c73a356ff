"""Reads a response of server-sent events. This is the per-token path, so few events are decoded.

An event that is like an earlier one is only compared with it. Others are searched for a marker, and those
that have one are decoded.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from extproc.domain.values import Refusal
from extproc.formats import sse
from extproc.formats.body_decoder import BodyDecoder, ResponseEdits
from extproc.formats.dialect import Dialect
from extproc.formats.json_depth import PassingCounts
from extproc.formats.jsonbytes import InvalidJson, remove_members
from extproc.formats.output_size import OutputSize
from extproc.formats.response_parser import ResponseParser
from extproc.formats.token_event import (
    AFTER_COUNTS,
    COUNTS_OBJECT,
    TokenEvent,
    learn_token_event,
    match_last_counts,
    match_text,
)

_MODEL_KEY = b'"model"'
_MODEL_MEMBER = re.compile(rb'"model"\s*:\s*"(?:[^"\\]|\\.)*+"')
_MAX_TEMPLATE_BYTES = 2048
# Cuts events around their running counts, where those are the last member, as every engine writes them.
_SPLIT_AT_RUNNING = {
    name: re.compile(rb'(,"%s":%s)(?=\}\n\n)' % (name.encode(), COUNTS_OBJECT)).split
    for name in ("usage", "timings")
}
_find_nonzero = re.compile(rb"[1-9]").search
_find_choice_index = re.compile(rb'"index":(\d{1,3})[,}]').search


class _AliasTemplate(NamedTuple):
    """One event's edit, to repeat on later events that are the same up to the model, or from it on."""

    start: bytes
    end: bytes
    old: bytes
    new: bytes


class StreamDecoder(BodyDecoder):
    """Reads events as they come. With edits, it holds back the start of an event until its end arrives."""

    def __init__(
        self, dialect: Dialect, parser: ResponseParser, edits: ResponseEdits, output: OutputSize
    ) -> None:
        super().__init__(parser, edits, output)
        self._framer = sse.Framer()
        self._text_pattern = dialect.streamed_text
        self._find_text = dialect.streamed_text.findall
        self._find_marker = parser.marker.search
        self._has_events = False
        self._split_at_running: Callable[[bytes], list[bytes]] | None = None
        self._hides_running = False
        self._counted_output = 0  # the estimate of the output, when counts last came
        self._template: _AliasTemplate | None = None
        self._token_event: TokenEvent | None = None  # None too while the framer holds a part of an event
        self._unlike_chunks = 0  # that were skimmed since `feed_token` last took one
        self._oversize: PassingCounts | None = None  # while an event that is too large to keep passes
        self._inside_event = False  # the client has the start of an event and not its end

    @property
    def is_cut_short(self) -> bool:
        """No finish and no error so far, in a stream that we could read. Any other passes as it is."""
        readable = not self.problem or (self._has_events and self.problem not in ("oversize", "fault"))
        return readable and not (self.parser.saw_finish_reason or self.parser.error)

    def feed_token(self, chunk: bytes) -> bytes | None:
        """Does what `feed` would for an event like the one learned, and for any other gives None."""
        like = self._token_event
        if not (like and chunk.startswith(like.before) and (match := match_text(chunk, len(like.before)))):
            return None
        text = match[0]
        rest = chunk[match.end() :]
        sent_counts = b""
        if like.counts_key:
            if not (rest.startswith(like.after) and (counts := match_last_counts(rest, len(like.after)))):
                return None
            self.parser.unread_running[like.choice] = like.counts_key + counts[0].removesuffix(AFTER_COUNTS)
            self._counted_output = self._output.pieces + 1
            sent_counts = b"" if self._hides_running else counts[0]
        elif rest != like.after:
            return None
        self._output.add([text])
        self.parser.has_uncounted_text = not like.counts_key
        self._unlike_chunks = 0
        return b"".join((like.sent_before, text, like.sent_after, sent_counts)) if self._editing else chunk

    def feed(self, chunk: bytes) -> bytes:
        whole = self._framer.feed(chunk)
        edited = (self._read_past_oversize(whole) if self._oversize else self._read(whole)) if whole else b""
        if whole is not chunk:
            self._token_event = None
            if spilled := self._framer.spill():
                self.problem = "oversize"
                self._scan_oversize(spilled, end=False)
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
        edited = self._skim(whole)
        if edited is not None:
            self._learn_token_event(whole, edited)
        else:
            self._token_event = None
            try:
                events = sse.split_events(whole)
                edited = b"".join([self._skim(event) or self._read_event(event) for event in events])
            except Exception:  # a fault of ours must not cost the client its bytes
                self.problem = "fault"
                return whole
            if edited == whole:
                edited = whole
        self.parser.has_uncounted_text = self._output.pieces > self._counted_output
        return edited

    def _scan_oversize(self, part: bytes, end: bool) -> None:
        """A Response's last event has its counts, and echoes fields that a client can make any size."""
        passing = self._oversize or PassingCounts(depth=2)
        self._oversize = None if end else passing
        if self.parser.envelope:
            passing.feed(part, end)
            if _find_nonzero(counts := passing.as_object()):  # some servers begin with zeros
                passing.members.clear()
                with suppress(InvalidJson):
                    self._parse(counts)
                self.parser.has_uncounted_text = self._output.pieces > self._counted_output

    def _read_past_oversize(self, whole: bytes) -> bytes:
        """It begins with the end of that event, which may be anywhere in a client's own text."""
        last_part = b"" if whole.startswith((b"\r", b"\n")) else next(sse.split_events(whole))
        self._scan_oversize(last_part, end=True)
        rest = whole[len(last_part) :]
        return last_part + self._read(rest) if rest else whole

    def _skim(self, events: bytes) -> bytes | None:
        """Measures and edits events without decoding them. None if one of them has to be decoded."""
        if not self._has_events or self.parser.saw_last_event:
            return None
        # Each second piece is an event's running counts.
        pieces = self._split_at_running(events) if self._split_at_running else ()
        bare = b"".join(pieces[::2]) if len(pieces) > 1 else events
        if self._is_marked(bare):
            return None
        out = bare if self._hides_running else events
        if self._alias and (models := out.count(_MODEL_KEY)):
            like = self._template
            if not (models == 1 and like and (out.startswith(like.start) or out.endswith(like.end))):
                return None
            out = out.replace(like.old, like.new)
        for at in range(1, len(pieces), 2):
            before = pieces[at - 1]
            index = _find_choice_index(before, before.rfind(b"\n") + 1)
            if index is None:
                return None
            self.parser.unread_running[index[1]] = pieces[at]
        self._output.add(self._find_text(bare))
        if bare is not events:
            self._counted_output = self._output.pieces
        return out

    def _learn_token_event(self, events: bytes, sent: bytes) -> None:
        """Ever more seldom while that is in vain, as where each event has a number or log probabilities."""
        self._unlike_chunks += 1
        if self._unlike_chunks.bit_count() == 1:
            pieces = self._split_at_running(events) if self._split_at_running else ()
            counts = pieces[1] if len(pieces) > 1 else b""
            index = _find_choice_index(events, events.rfind(b"\n", 0, -2) + 1)
            choice = index[1] if index else b""
            self._token_event = learn_token_event(events, sent, self._text_pattern, counts, choice)

    def _is_marked(self, events: bytes) -> bool:
        return b"[DONE]" in events or b"error" in events or self._find_marker(events) is not None

    def _read_event(self, event: bytes) -> bytes:
        if self.parser.saw_last_event:
            return event
        # A whole Response has no new text, but echoes the client's.
        if not (self.parser.envelope == "response" and b'"response":' in event):
            self._output.add(self._find_text(event))
        data = edited = sse.event_data(event)
        try:
            if (not self._has_events or self._is_marked(event)) and self._holds_json(event, data):
                # Even an event that will not decode shows that this is a stream of ours, cut short.
                self._has_events |= data.startswith(b"{")
                usage_only = self._parse(data)
                if usage_only and self._edits.hide_usage:
                    return sse.without_event(event)
                if self._edits.hide_running_usage and not usage_only:
                    edited = remove_members(edited, "usage")
                if self._edits.hide_running_timings and self.parser.running_member == "timings":
                    edited = remove_members(edited, "timings")
            if self._alias and _MODEL_KEY in data:
                unaliased = sse.with_data(event, data, edited)
                edited = self._restore_alias(edited)
                self._learn_template(unaliased, edited)
        except InvalidJson:
            self.problem = self.problem or "invalid_json"
        return event if edited is data else sse.with_data(event, data, edited)

    def _parse(self, data: bytes) -> bool:
        """Says if the event holds nothing but usage. Learns from it how to skim those that follow."""
        parser = self.parser
        reports = parser.usage_reports
        usage_only = parser.read(data)
        if parser.usage_reports > reports:
            self._counted_output = self._output.pieces
        if member := parser.running_member:
            hidden = {"usage": self._edits.hide_running_usage, "timings": self._edits.hide_running_timings}
            self._split_at_running = _SPLIT_AT_RUNNING[member]
            self._hides_running = hidden[member]
        return usage_only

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
