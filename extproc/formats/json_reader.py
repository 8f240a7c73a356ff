"""Reads a reply that is one JSON object.

Past a size limit only its two ends are kept. A reply that large is one long array, such as embeddings, and
its model and usage stand before or after it. Only usage is also looked for in between: vLLM puts it after the
choices and before the prompt's log probabilities.
"""

import re

from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.reading import Reading
from extproc.formats.reply import Edits, ReplyReader, text_pattern

MAX_WHOLE_BYTES = 4 * 1024 * 1024
END_BYTES = 16 * 1024

_TEXT = text_pattern("content", "text", "reasoning", "reasoning_content", "arguments", "thinking")
_AFTER_ARRAY = re.compile(rb'\]\s*,(?=\s*")')
_USAGE = re.compile(rb'"usage"\s*:\s*\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}')


class JsonReader(ReplyReader):
    def __init__(self, reading: Reading, edits: Edits) -> None:
        super().__init__(reading, edits)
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
        if self._passed_usage and not self.reading.reports:
            self._read(b"{%s}" % self._passed_usage)
        if edited is None or (self._oversize and not self.reading.reports):
            self.problem = self.problem or ("oversize" if self._oversize else "invalid_json")
        if not self.reading.reports:
            self._estimate_output(_TEXT.findall(kept))
        self.reading.finished = True
        return (edited or kept) if self._editing else b""

    def _read(self, document: bytes) -> bytes | None:
        try:
            self.reading.read(document)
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
