"""Follows one response as it passes: picks its decoder, and says how it ended and what it used."""

import zlib
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from extproc.domain.values import Body, Refusal, Result, Usage
from extproc.exchange.ending import Ending
from extproc.exchange.estimate import Estimate
from extproc.exchange.headers import content_length
from extproc.formats.apis import Api
from extproc.formats.body_decoder import BodyDecoder, ResponseEdits
from extproc.formats.errors import error_type
from extproc.formats.json_decoder import JsonDecoder
from extproc.formats.json_depth import ObjectEnd
from extproc.formats.output_size import OutputSize
from extproc.formats.prompt_size import SampledField
from extproc.formats.request import ParsedRequest
from extproc.formats.stream_decoder import StreamDecoder

# Text shrinks about twentyfold. A chunk that grows by much more is a bomb, and is passed on unread.
MAX_INFLATION = 200
MAX_INFLATED_CHUNK_BYTES = 8 * 1024 * 1024

_CUT_SHORT = Refusal(502, "stream_truncated", "The model server ended the stream before it had finished.")
_CLIENT_FAULTS = ("400", "413", "422", "invalid_request_error", "BadRequestError")


class ResponseTracker:
    """Bytes go from here to a `BodyDecoder`, which frames them, and on to the dialect's `ResponseParser`."""

    def __init__(
        self,
        api: Api,
        parsed: ParsedRequest,
        status: int,
        headers: Mapping[str, str],
        edits: ResponseEdits | None,
        keep_bytes: int,
        estimate: Estimate,
        clock: Callable[[], float],
    ) -> None:
        """With `edits` None the response cannot be changed at all. Its first `keep_bytes` are kept."""
        prompts = parsed.documents if api.operation == "rerank" else parsed.prompts
        self.parser = api.dialect.parser(parsed.choices_per_prompt, prompts)
        content_type = headers.get("content-type", "").lower()
        self.has_ended = False
        self.first_chunk_at = 0.0
        self.last_chunk_at = 0.0
        self._last_event_at = 0.0  # a keep-alive comment is no event
        self.first_text_at: float | None = None  # streams only
        self._estimate = estimate
        self._clock = clock
        self._output = OutputSize(parsed.choices if parsed.echoes_prompt and parsed.stream else 0)
        self._api = api
        self._parsed = parsed
        self._status = status
        self._decoder: BodyDecoder | None = None
        self._token_decoder: StreamDecoder | None = None  # the same, if `feed_token` may use it
        # Raw audio may begin with any byte.
        self._why_unreadable = "unknown_format" if content_type.startswith(("audio/", "image/")) else ""
        self._failure: Refusal | None = None  # the error with which we ended the stream
        self._final_usage: Usage | None = None
        self._is_labelled_stream = "event-stream" in content_type
        self._remaining_bytes = content_length(headers)
        self._object_end: ObjectEnd | None = None
        self._keep_bytes = keep_bytes
        self._kept = bytearray()
        self._size = 0

        # We ask for an unencoded response. One that is encoded anyway is read, if we can, and never changed.
        encoding = headers.get("content-encoding", "identity").strip().lower()
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding != "identity" else None
        self._may_write = edits is not None and self._inflater is None and status < 300
        self._edits = edits if edits is not None and self._may_write else ResponseEdits()

    @property
    def problem(self) -> str:
        """Why the response of an API that we know was not fully read."""
        if self._api.kind != "inference" or self._status >= 300 or self._api.dialect.takes_audio:
            return ""
        parser = self.parser
        is_unreported = parser.saw_finish_reason and not parser.usage_reports and not parser.error
        decoding_problem = self._decoder.problem if self._decoder else ""
        return self._why_unreadable or decoding_problem or ("usage_missing" if is_unreported else "")

    @property
    def is_error(self) -> bool:
        return self._status >= 300

    @property
    def is_event_stream(self) -> bool:
        return isinstance(self._decoder, StreamDecoder)

    @property
    def shows_work(self) -> bool:
        """Whether the model has begun. A stream's headers come before that, as do Responses' first events."""
        if self.is_event_stream and self._api.operation == "responses":
            return self._output.pieces > 0 or self.parser.usage_reports > 0
        return self._decoder is not None

    @property
    def has_input_count(self) -> bool:
        return self.parser.has_input_count

    @property
    def uncounted_text(self) -> list[SampledField]:
        """A sample of an unstreamed reply's text, if that is to be billed by estimate."""
        is_counted = "output" in self.parser.counts() and "output" not in self.parser.partial_counts()
        may_hold_echo = self._parsed.echoes_prompt and not self.parser.usage_reports
        if self.is_event_stream or not self._is_generating or is_counted or may_hold_echo:
            return []
        return self._output.samples()

    @property
    def has_uncounted_choices(self) -> bool:
        """Whether it is a whole reply whose counts leave some out, as llama.cpp's do."""
        return (
            self._parsed.choices > 1 and not self.is_event_stream and "output" in self.parser.partial_counts()
        )

    @property
    def has_all_choices(self) -> bool:
        return len(self.parser.finish_reasons) >= self._parsed.choices

    @property
    def silent_since(self) -> float:
        """When a stream last sent an event. Before its first, the request may still be in a queue."""
        return self._last_event_at or self.last_chunk_at

    @property
    def has_hidden_output(self) -> bool:
        """Whether it may be hiding reasoning or text, and has given no count that includes that."""
        is_oversize = self._decoder is not None and self._decoder.problem == "oversize"
        return (self._parsed.hides_output or is_oversize) and "output" not in self.parser.counts()

    def seconds_of_hidden_output(self, began_at: float) -> float:
        """How long a stream with hidden output took to get to its text."""
        if not self.has_hidden_output:
            return 0
        return max(0, (self.first_text_at or self.silent_since) - max(began_at, self.first_chunk_at))

    @property
    def is_cut_off(self) -> bool:
        return self._failure is not None and self._failure is not _CUT_SHORT

    def feed_token(self, chunk: bytes) -> bytes | None:
        """Like `feed`. None, with nothing changed, unless the chunk is one more event like the last."""
        out = self._token_decoder.feed_token(chunk) if self._token_decoder else None
        if out is not None:
            self.last_chunk_at = self._last_event_at = self._clock()
            if self._keep_bytes:
                self._keep(out)
        return out

    def feed(self, chunk: bytes, end: bool) -> bytes:
        """What to send on: the very same object if nothing changes."""
        if self.has_ended:
            return chunk
        self.last_chunk_at = self._clock()
        if not chunk.startswith(b":") or b"data:" in chunk:
            self._last_event_at = self.last_chunk_at
        plain = self._inflate(self._inflater, chunk) if self._inflater else chunk
        decoder = self._decoder or self._choose_decoder(plain, end)
        out = decoder.feed(plain) if decoder and plain else plain
        if self.first_text_at is None and self._output.pieces and self.is_event_stream:
            self.first_text_at = self.last_chunk_at
        if self._remaining_bytes is not None:
            self._remaining_bytes -= len(chunk)
            end = end or self._remaining_bytes <= 0
        elif self._object_end:
            end = end or self._object_end.is_reached_by(plain)
        # SDKs hang up at the last event and may ask again at once, so that is when the request is over.
        if end or self.parser.saw_last_event:
            out += self._finish()
        if self._keep_bytes:
            self._keep(out)
        return chunk if self._inflater else out

    def end_unseen(self) -> None:
        """Whatever is left of the response passes without us."""
        self.has_ended = True

    def cut_off(self, reason: Refusal) -> bytes | None:
        """Ends a stream with an error, and gives its last events. None if that cannot be done."""
        if not (isinstance(self._decoder, StreamDecoder) and self._may_write and self._is_generating):
            return None
        self.has_ended = True
        self._failure = reason
        last_events = self._decoder.fail(reason)
        self._keep(last_events)
        return last_events

    def usage(self) -> Usage | None:
        """None if there is nothing to bill."""
        usage = self._final_usage or self._usage_so_far()
        self._final_usage = usage if self.has_ended else None
        return usage

    def usage_of_text_seen(self) -> Usage | None:
        """As `usage`, once nothing more will come. It includes the text of a JSON body that did not end."""
        if isinstance(self._decoder, JsonDecoder):
            self._decoder.measure_unfinished()
        return self.usage()

    def ending(self) -> Ending:
        status = self._status
        result: Result
        if self._failure:
            return replace(Ending.of_refusal(self._failure, was_forwarded=True), status=status)
        if status >= 400:
            kind, code = self.parser.error or (error_type(status), "")
            result = "server_error" if status >= 500 else "client_error"
            return Ending(result, status, kind, code or str(status))
        if self.parser.error and self._api.billed:
            kind, code = self.parser.error
            result = "client_error" if kind in _CLIENT_FAULTS or code in _CLIENT_FAULTS else "server_error"
            return Ending(result, status, kind, code or "stream_error")
        return Ending("ok", status) if self.has_ended else Ending.of_hang_up(status)

    def body(self) -> Body | None:
        """What was kept of the response, as the client got it."""
        return Body(bytes(self._kept), self._size, self.is_event_stream) if self._keep_bytes else None

    @property
    def _is_generating(self) -> bool:
        return self._api.generates_text and self._status < 300

    def _finish(self) -> bytes:
        """Gives whatever the decoder still held, and an error event if a stream stopped too soon."""
        self.has_ended = True
        decoder = self._decoder
        rest = decoder.finish() if decoder else b""
        if isinstance(decoder, StreamDecoder) and decoder.is_cut_short and self._is_generating:
            self._failure = _CUT_SHORT
            if self._may_write:
                rest += decoder.fail(_CUT_SHORT)
        return rest

    def _usage_so_far(self) -> Usage | None:
        if not self._api.billed or self._status >= 300:
            return None
        parser = self.parser
        pieces = self._output.pieces if self._api.generates_text else 0
        if not parser.usage_reports and (self._api.may_go_uncounted or (parser.error and not pieces)):
            return None
        usage = parser.usage(0, pieces)
        if usage.source != "reported":  # it mostly is, and then no text need be measured
            # A whole reply with partial counts is llama.cpp's, which echoes nothing.
            may_hold_echo = not (self.is_event_stream or parser.usage_reports)
            output_tokens = self._estimate.output_tokens(self._output, may_hold_echo)
            usage = parser.usage(self._estimate.input_tokens(), output_tokens)
        return self._estimate.with_audio(usage, self._output)

    def _choose_decoder(self, start: bytes, end: bool) -> BodyDecoder | None:
        """Goes by the first byte, since the media type may be missing or wrong."""
        first = start[:1024].lstrip(b" \t\r\n\xef\xbb\xbf")[:1]
        if self._why_unreadable or not (first or end):
            return None
        self.first_chunk_at = self.last_chunk_at
        if first == b"{":
            self._decoder = JsonDecoder(self._api.dialect, self.parser, self._edits, self._output)
            # A body that is held for editing may end in trailers, and a reply to those cannot carry it.
            if self._edits.alias and self._remaining_bytes is None:
                self._object_end = ObjectEnd()
        elif first == b"[":
            self._decoder = JsonDecoder(self._api.dialect, self.parser, ResponseEdits(), self._output)
        elif self._is_labelled_stream or (first and first in b"de:"):
            self._decoder = StreamDecoder(self._api.dialect, self.parser, self._edits, self._output)
            if self._inflater is None and self._remaining_bytes is None and not self.is_error:
                self._token_decoder = self._decoder
        else:
            self._why_unreadable = "unknown_format"
        return self._decoder

    def _inflate(self, inflater: "zlib._Decompress", chunk: bytes) -> bytes:
        if self._why_unreadable or inflater.eof:
            return b""
        try:
            most = min(MAX_INFLATION * len(chunk) + 65536, MAX_INFLATED_CHUNK_BYTES)
            plain = inflater.decompress(chunk, most)
            if not inflater.unconsumed_tail:
                return plain
        except zlib.error:
            pass
        self._why_unreadable = "encoding"
        self._decoder = None
        return b""

    def _keep(self, data: bytes) -> None:
        self._size += len(data)
        self._kept += data[: self._keep_bytes - len(self._kept)]
