"""Reads a reply that is one JSON object.

Past a size limit only its two ends are kept. A reply that large is one long array, such as embeddings, and
its model and usage stand before or after it. Only usage is also looked for in between: vLLM puts it after the
choices and before the prompt's log probabilities.
"""

import re

from extproc.formats.body_decoder import BodyDecoder, ResponseEdits
from extproc.formats.dialect import Dialect
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.response_parser import ResponseParser

MAX_WHOLE_BYTES = 4 * 1024 * 1024
END_BYTES = 16 * 1024

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_AFTER_ARRAY = re.compile(rb'\]\s*,(?=\s*")')
_USAGE = re.compile(rb'"usage"\s*:\s*\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}')


class ObjectEnd:
    """Finds the end of a JSON object that arrives in chunks, by counting the braces outside its strings."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._open_escape = b""

    def is_reached_by(self, chunk: bytes) -> bool:
        unescaped = _ESCAPE.sub(b"", self._open_escape + chunk)
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        pieces = unescaped.split(b'"')
        outside_strings = b"".join(pieces[self._in_string :: 2])
        self._in_string ^= len(pieces) % 2 == 0
        self._depth += outside_strings.count(b"{") - outside_strings.count(b"}")
        return self._depth <= 0


class JsonDecoder(BodyDecoder):
    """Keeps the body until it ends, and then reads it once."""

    def __init__(self, dialect: Dialect, parser: ResponseParser, edits: ResponseEdits) -> None:
        super().__init__(parser, edits)
        self._find_text = dialect.whole_text.findall
        self._editing = bool(edits.alias)
        self._kept = bytearray()
        self._oversize = False
        self._passed_usage = b""

    def feed(self, chunk: bytes) -> bytes:
        self._kept += chunk
        released = b""
        if self._oversize or len(self._kept) > MAX_WHOLE_BYTES:
            for match in _USAGE.finditer(self._kept):
                self._passed_usage = match[0]
            released = bytes(self._kept[:-END_BYTES])
            del self._kept[:-END_BYTES]
            if not self._oversize:
                self._oversize = True
                released = self._read_start(released)
        return released if self._editing else chunk

    def finish(self) -> bytes:
        kept = bytes(self._kept)
        self._kept.clear()
        edited = self._read_end(kept) if self._oversize else self._read(kept)
        if self._passed_usage and not self.parser.usage_reports:
            self._read(b"{%s}" % self._passed_usage)
        if edited is None or (self._oversize and not self.parser.usage_reports):
            self.problem = self.problem or ("oversize" if self._oversize else "invalid_json")
        if not self.parser.usage_reports:
            self._estimate_output(self._find_text(kept))
        self.parser.note_whole_body()
        return (edited or kept) if self._editing else b""

    def _read(self, document: bytes) -> bytes | None:
        try:
            self.parser.read(document)
            return self._restore_alias(document) if self._alias else document
        except InvalidJson:
            return None
        except Exception:  # a fault of ours must not cost the client its bytes
            self.problem = "fault"
            return None

    def _read_start(self, start: bytes) -> bytes:
        """Reads the members before the first array, as an object of their own."""
        cut = start.find(b"[", 0, END_BYTES) + 1
        edited = self._read(start[:cut] + b"]}")
        return edited[:-2] + start[cut:] if edited else start

    def _read_end(self, end: bytes) -> bytes:
        """Reads the members after the last long array, likewise."""
        for match in _AFTER_ARRAY.finditer(end):
            if edited := self._read(b"{" + end[match.end() :]):
                return end[: match.end()] + edited[1:]
        return end
