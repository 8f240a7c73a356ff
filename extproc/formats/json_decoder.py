"""Reads a reply that is one JSON object, or an array of them.

Past a size limit only its two ends are kept. A reply that large is one long array, such as embeddings, and
its model and usage stand before or after it. Only usage is also looked for in between: vLLM puts it after the
choices and before the prompt's log probabilities.
"""

import re

from msgspec import Raw

from extproc.formats.body_decoder import BodyDecoder, ResponseEdits
from extproc.formats.dialect import Dialect
from extproc.formats.json_depth import PassingCounts
from extproc.formats.jsonbytes import InvalidJson, decode
from extproc.formats.output_size import OutputSize
from extproc.formats.response_parser import ResponseParser

MAX_WHOLE_BYTES = 4 * 1024 * 1024
END_BYTES = 16 * 1024

_AFTER_ARRAY = re.compile(rb'\]\s*,(?=\s*")')
_ARRAY_START = re.compile(rb"\s*\[")


class JsonDecoder(BodyDecoder):
    """Keeps the body until it ends, and then reads it once."""

    def __init__(
        self, dialect: Dialect, parser: ResponseParser, edits: ResponseEdits, output: OutputSize
    ) -> None:
        super().__init__(parser, edits, output)
        self._find_text = dialect.whole_text.findall
        self._editing = bool(edits.alias)
        self._kept = bytearray()
        self._oversize: PassingCounts | None = None  # once the body is too large to keep
        self._generates_text = dialect.generates_text

    def feed(self, chunk: bytes) -> bytes:
        self._kept += chunk
        released = b""
        if self._oversize or len(self._kept) > MAX_WHOLE_BYTES:
            released = bytes(self._kept[:-END_BYTES])
            del self._kept[:-END_BYTES]
            self._measure(released)
            is_start = self._oversize is None
            self._oversize = self._oversize or PassingCounts(depth=1)
            self._oversize.feed(released)
            if is_start:
                released = self._read_start(released)
        return released if self._editing else chunk

    def finish(self) -> bytes:
        kept = bytes(self._kept)
        self._kept.clear()
        parser = self.parser
        edited = self._read_end(kept) if self._oversize else self._read(kept)
        if self._oversize:
            self._oversize.feed(kept, end=True)
            self._read_passed_counts(self._oversize)
        if edited is None or (self._oversize and not parser.usage_reports):
            self.problem = self.problem or ("oversize" if self._oversize else "invalid_json")
        parser.note_whole_body()
        if not parser.usage_reports or parser.partial_counts():
            self._measure(kept)
        return (edited or kept) if self._editing else b""

    def measure_unfinished(self) -> None:
        """Measures the text of a body whose end will not come."""
        if self._kept:
            self._measure(bytes(self._kept))
            self._kept.clear()

    def _measure(self, data: bytes) -> None:
        if self._generates_text:
            self._output.add(self._find_text(data))

    def _read_passed_counts(self, passed: PassingCounts) -> None:
        parser = self.parser
        if not parser.usage_reports:
            self._read(passed.as_object())
        # llama.cpp counts only the first choice, and we have not seen how the others ended.
        if b"timings" in passed.members and parser.prompts * parser.choices_per_prompt > 1:
            parser.note_missed("input", "output")

    def _read(self, document: bytes) -> bytes | None:
        try:
            if _ARRAY_START.match(document):
                self.parser.read_list([bytes(reply) for reply in decode(document, list[Raw])])
                return document
            self.parser.read(document)
            return self._restore_alias(document) if self._alias else document
        except InvalidJson:
            return None
        except Exception:  # a fault of ours must not cost the client its bytes
            self.problem = "fault"
            return None

    def _read_start(self, start: bytes) -> bytes:
        """Reads the members before the first array, as an object of their own."""
        if _ARRAY_START.match(start):
            self.parser.note_missed("input", "output")
            return start
        cut = start.find(b"[", 0, END_BYTES) + 1
        edited = self._read(start[:cut] + b"]}")
        return edited[:-2] + start[cut:] if edited else start

    def _read_end(self, end: bytes) -> bytes:
        """Reads the members after the last long array, likewise."""
        for match in _AFTER_ARRAY.finditer(end):
            if edited := self._read(b"{" + end[match.end() :]):
                return end[: match.end()] + edited[1:]
        return end
