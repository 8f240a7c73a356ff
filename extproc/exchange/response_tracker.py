"""Watches one reply go by: picks its reader, and says how it ended and what it used."""

import zlib
from collections.abc import Mapping

from extproc.domain.values import Body, Refusal, Result, Usage
from extproc.exchange.headers import content_length
from extproc.formats.apis import Api
from extproc.formats.errors import error_type
from extproc.formats.json_reader import JsonReader
from extproc.formats.reply import READINGS, Edits, ReplyReader
from extproc.formats.request import ParsedRequest
from extproc.formats.stream_reader import StreamReader

# Text shrinks about twentyfold. A chunk that grows by much more is a bomb, and is passed on unread.
MAX_INFLATION = 200
MAX_INFLATED_CHUNK_BYTES = 8 * 1024 * 1024

_CUT_SHORT = Refusal(502, "stream_truncated", "The model server ended the stream before it had finished.")
_CLIENT_FAULTS = ("400", "413", "422", "invalid_request_error", "BadRequestError")


class ResponseTracker:
    def __init__(
        self,
        api: Api,
        ask: ParsedRequest,
        status: int,
        headers: Mapping[str, str],
        edits: Edits | None,
        keep_bytes: int,
    ) -> None:
        """With `edits` None the reply cannot be changed at all. `keep_bytes` of it are kept."""
        self.status = status
        self.reading = READINGS[api.dialect](ask.choices_per_prompt)
        self.reader: ReplyReader | None = None
        self.ended = False
        self.failure: Refusal | None = None  # we ended the stream with this error
        self._api, self._ask = api, ask
        self._problem = ""
        self._final_usage: Usage | None = None
        self._labelled_stream = "event-stream" in headers.get("content-type", "").lower()
        self._opaque = False
        self._keep_bytes, self._kept, self._size = keep_bytes, bytearray(), 0
        self._remaining = content_length(headers)

        # We ask for an unencoded reply. One that is encoded anyway is read, if we can, and never changed.
        encoding = headers.get("content-encoding", "identity").strip().lower()
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding != "identity" else None
        self._may_write = edits is not None and self._inflater is None and status < 300
        self._edits = edits if edits is not None and self._may_write else Edits()

    @property
    def problem(self) -> str:
        """Why the reply of an API that we know was not fully read."""
        if self._api.kind != "inference" or self.status >= 300:
            return ""
        unreported = self.reading.finished and not self.reading.reports and not self.reading.error
        read_problem = self.reader.problem if self.reader else ""
        return self._problem or read_problem or ("usage_missing" if unreported else "")

    @property
    def has_text(self) -> bool:
        return isinstance(self.reader, StreamReader) and self.reader.output_estimate > 0

    def feed(self, chunk: bytes, end: bool) -> bytes:
        """What to send on: the very same object if nothing changes."""
        if self.ended:
            return b"" if self.failure else chunk
        if self._remaining is not None:
            self._remaining -= len(chunk)
            end = end or self._remaining <= 0
        plain = self._inflate(self._inflater, chunk) if self._inflater else chunk
        reader = self.reader or self._choose_reader(plain, end)
        out = reader.feed(plain) if reader and plain else plain
        # SDKs hang up at the last event and may ask again at once, so that is when the request is over.
        if end or self.reading.closed:
            self.ended = True
            if reader:
                out += reader.finish()
            if isinstance(reader, StreamReader) and reader.is_cut_short and self._is_generating:
                self.failure = _CUT_SHORT
                out += reader.fail(_CUT_SHORT) if self._may_write else b""
        if self._keep_bytes:
            self._keep(out)
        return chunk if self._inflater else out

    def interrupt(self, failure: Refusal) -> bytes | None:
        """Ends a stream with an error and drops the rest of it. None if that cannot be done."""
        if not (isinstance(self.reader, StreamReader) and self._may_write and self._is_generating):
            return None
        self.ended, self.failure = True, failure
        ending = self.reader.fail(failure)
        self._keep(ending)
        return ending

    def usage(self) -> Usage | None:
        usage = self._final_usage or self._usage_so_far()
        self._final_usage = usage if self.ended else None
        return usage

    def _usage_so_far(self) -> Usage | None:
        if not self._api.billed or self.status >= 300:
            return None
        output = self.reader.output_estimate if self.reader and self._api.generates_text else 0
        if not self.reading.reports and (self._api.kind == "unknown" or (self.reading.error and not output)):
            return None
        if self._ask.max_tokens:
            output = min(output, self._ask.max_tokens * self._ask.choices)
        return self.reading.usage(self._ask.prompt_tokens, output)

    def verdict(self) -> tuple[Result, str, str]:
        """The result, and any error's type and code."""
        if self.failure:
            return "server_error", error_type(self.failure.status), self.failure.code
        if self.status >= 400:
            kind, code = self.reading.error or (error_type(self.status), "")
            return "server_error" if self.status >= 500 else "client_error", kind, code or str(self.status)
        if self.reading.error and self._api.billed:
            kind, code = self.reading.error
            by_client = kind in _CLIENT_FAULTS or code in _CLIENT_FAULTS
            return "client_error" if by_client else "server_error", kind, code or "stream_error"
        return ("ok", "", "") if self.ended else ("aborted", "aborted", "connection_closed")

    def body(self) -> Body | None:
        streamed = isinstance(self.reader, StreamReader)
        return Body(bytes(self._kept), self._size, streamed) if self._keep_bytes else None

    @property
    def _is_generating(self) -> bool:
        return self._api.generates_text and self.status < 300

    def _choose_reader(self, start: bytes, end: bool) -> ReplyReader | None:
        """By the first byte, where the media type is missing or wrong."""
        first = start[:1024].lstrip(b" \t\r\n\xef\xbb\xbf")[:1]
        if self._opaque or not (first or end):
            return None
        if first == b"{":
            self.reader = JsonReader(self.reading, self._edits)
        elif self._labelled_stream or (first and first in b"de:"):
            self.reader = StreamReader(self.reading, self._edits)
        else:
            self._opaque, self._problem = True, "unknown_format"
        return self.reader

    def _inflate(self, inflater: "zlib._Decompress", chunk: bytes) -> bytes:
        if self._opaque or inflater.eof:
            return b""
        try:
            plain = inflater.decompress(
                chunk, min(MAX_INFLATION * len(chunk) + 65536, MAX_INFLATED_CHUNK_BYTES)
            )
            if not inflater.unconsumed_tail:
                return plain
        except zlib.error:
            pass
        self._opaque, self._problem, self.reader = True, "encoding", None
        return b""

    def _keep(self, data: bytes) -> None:
        self._size += len(data)
        self._kept += data[: self._keep_bytes - len(self._kept)]
