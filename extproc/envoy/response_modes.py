"""The response's half of a stream, with one class for each way in which Envoy sends a body."""

import asyncio
import math
from collections.abc import Mapping

from extproc.domain.values import Refusal
from extproc.envoy import messages
from extproc.envoy.call import Replies
from extproc.envoy.channel import SLICE_BYTES
from extproc.envoy.envoy_errors import as_refusal, is_envoys_error
from extproc.exchange.ending import DEADLINE_EXCEEDED, Deadline
from extproc.exchange.exchange import RESPONDING, Exchange, Phase
from extproc.exchange.providers import headers_kept_from_client

# Envoy charges a client that leaves whatever we last wrote, so the estimate is kept fresh.
METADATA_REFRESH_SECONDS = 1
# In streamed mode we can write only in answer to a chunk, and cannot end the response. So a stream past its
# deadline gets this long to carry our error event and end by itself, before we have Envoy reset it.
DEADLINE_GRACE_SECONDS = 5
# One that has passed a limit gets less: this long for a chunk to come, and then for our event to leave.
STOP_GRACE_SECONDS = 1
STOP_FLUSH_SECONDS = 0.1


class ResponseMode:
    """What all modes do: hand the response to the exchange, and write its usage into Envoy's metadata."""

    shows_whole_body = True

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._written_reports = 0
        self._refresh_at = 0.0
        self._read_ahead: list[bytes] = []  # what to send on for each slice that `read_ahead` took

    def on_headers(
        self, headers: Mapping[str, str], end: bool, served_by: str, attempts: int | None
    ) -> Replies:
        """Raises Refusal if the client must not get this response."""
        exchange = self._exchange
        code = headers.get(":status", "")
        status = int(code) if code.isdecimal() else 200
        if is_envoys_error(status, headers, served_by):
            return self._on_envoys_error(status, end)
        exchange.begin_response(status, headers, served_by, attempts)
        if end:
            exchange.end_response()
        # A response of known length is already made, and its real count follows at once.
        metadata = self._usage() if end or "content-length" not in headers else b""
        setting = exchange.response_headers()
        removing: tuple[str, ...] = ()
        if exchange.placement.provider:
            removing = tuple(name for name in headers_kept_from_client(headers) if name not in setting)
        return [messages.reply("response", "headers", setting=setting, removing=removing, metadata=metadata)]

    async def read_ahead(self, chunk: bytes) -> None:
        """Reads all but the last slice of a large chunk, letting other streams run. `on_body` must follow."""
        for end in range(SLICE_BYTES, len(chunk), SLICE_BYTES):
            self._read_ahead.append(self._exchange.feed(chunk[end - SLICE_BYTES : end], end=False))
            await asyncio.sleep(0)

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        return [messages.RESPONSE_BODY_UNCHANGED]

    def on_trailers(self) -> Replies:
        self._exchange.feed(b"", end=True)
        return [messages.RESPONSE_TRAILERS]

    def deadline(self) -> Deadline | None:
        """When to stop waiting for Envoy's next message, and call `on_deadline`."""
        return self._exchange.deadline if self._exchange.phase < Phase.ENDED else None

    def on_deadline(self, error: Refusal) -> Replies:
        """Raises the error, to answer or reset the client with it, unless the mode has a better way."""
        raise error

    def _feed(self, chunk: bytes, end: bool) -> bytes:
        if not self._read_ahead:
            return self._exchange.feed(chunk, end)
        slices = self._read_ahead
        self._read_ahead = []
        return b"".join((*slices, self._exchange.feed(chunk[len(slices) * SLICE_BYTES :], end)))

    def _usage_if_due(self) -> bytes:
        """Usage is due on the chunk that reports it, since SDKs hang up before the end, and now and then."""
        exchange = self._exchange
        if exchange.phase is not RESPONDING:
            is_due = self._refresh_at < math.inf
        else:
            is_due = exchange.usage_reports != self._written_reports or exchange.clock() > self._refresh_at
        return self._usage() if is_due else b""

    def _usage(self) -> bytes:
        """The metadata to add to a reply. Empty if there is nothing to bill."""
        exchange = self._exchange
        is_final = exchange.phase >= Phase.ENDED
        self._written_reports = exchange.usage_reports
        self._refresh_at = math.inf if is_final else exchange.clock() + METADATA_REFRESH_SECONDS
        usage = exchange.usage()
        return messages.usage_metadata(usage, exchange.model, exchange.request.tenant) if usage else b""

    def _on_envoys_error(self, status: int, end: bool) -> Replies:
        """Gives Envoy's plain-text errors the API's shape. Others, such as a 401, are the operator's own."""
        exchange = self._exchange
        refusal = as_refusal(status, exchange.config)
        body = exchange.refuse(refusal or Refusal(status, "refused_by_envoy", "Envoy refused the request."))
        setting = exchange.response_headers()
        if refusal is None:
            return [messages.reply("response", "headers", setting=setting)]
        return self._replace_body(setting | {"content-type": "application/json"}, body, end)

    def _replace_body(self, setting: Mapping[str, str], body: bytes, end: bool) -> Replies:
        """The reply to the headers, when the client is to get `body` in place of the response's own."""
        return [messages.reply("response", "headers", setting=setting, body=body)]


class StreamedResponse(ResponseMode):
    """The mode that we ship. Each chunk gets one reply, which may pass, replace or drop it."""

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        exchange = self._exchange
        if not (end or self._read_ahead) and (out := exchange.feed_token(chunk)) is not None:
            metadata = self._usage() if exchange.clock() > self._refresh_at else b""
        else:
            out = self._feed(chunk, end)
            metadata = self._usage_if_due()
        return [
            (messages.RESPONSE_BODY_UNCHANGED if out == chunk else messages.replace_chunk(out)) + metadata
        ]

    def deadline(self) -> Deadline | None:
        exchange = self._exchange
        deadline = exchange.deadline
        if deadline is None:
            return None
        if exchange.stopped_by and exchange.response and exchange.is_cut_off:
            return Deadline(exchange.response.last_chunk_at + STOP_FLUSH_SECONDS, deadline.error)
        if exchange.stopped_by and exchange.phase is Phase.RESPONDING:
            return Deadline(deadline.at + STOP_GRACE_SECONDS, deadline.error)
        is_flowing = exchange.phase is Phase.RESPONDING and deadline.error is DEADLINE_EXCEEDED
        if is_flowing or exchange.is_cut_off:
            return Deadline(deadline.at + DEADLINE_GRACE_SECONDS, deadline.error)
        return super().deadline()


class BufferedResponse(ResponseMode):
    """The whole body comes in one message, even if the server streamed it."""

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        out = self._feed(chunk, end=True)
        metadata = self._usage_if_due()
        if out == chunk:
            return [messages.reply("response", "body", metadata=metadata)]
        length = {"content-length": str(len(out))}
        return [messages.reply("response", "body", setting=length, body=out, metadata=metadata)]


class PartialResponse(ResponseMode):
    """One message has the body, or only its start if it is past Envoy's buffer. The rest goes by unseen."""

    shows_whole_body = False

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        out = self._feed(chunk, end)
        self._exchange.end_response()
        edited = out if end and out != chunk else None
        return [messages.reply("response", "body", body=edited, metadata=self._usage_if_due())]


class UnseenResponse(ResponseMode):
    """Envoy never shows us the body, so the response ends for us with its headers."""

    shows_whole_body = False

    def on_headers(
        self, headers: Mapping[str, str], end: bool, served_by: str, attempts: int | None
    ) -> Replies:
        return super().on_headers(headers, True, served_by, attempts)


class DuplexResponse(ResponseMode):
    """Full duplex. Envoy forwards only the bytes that we send back, and lets us end the response."""

    _has_sent_end = False
    _replacement: bytes | None = None  # for the text of Envoy's own error

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        if self._has_sent_end:
            return []
        out = None if end or self._read_ahead else self._exchange.feed_token(chunk)
        if out is None:
            out = self._feed(chunk, end)
        if self._replacement is not None:
            if not end:
                return []
            out = self._replacement
        self._has_sent_end = end or self._exchange.is_cut_off
        return messages.duplex_body("response", out, self._has_sent_end, self._usage_if_due())

    def on_trailers(self) -> Replies:
        if self._exchange.phase is not Phase.RESPONDING:
            return [messages.RESPONSE_TRAILERS]
        rest = self._exchange.feed(b"", end=True)
        return [*messages.duplex_body("response", rest, False, self._usage()), messages.RESPONSE_TRAILERS]

    def deadline(self) -> Deadline | None:
        return self._exchange.deadline if self._exchange.is_cut_off else super().deadline()

    def on_deadline(self, error: Refusal) -> Replies:
        """Ends a stalled stream with an error event, which this mode allows after any chunk."""
        if self._exchange.is_cut_off:
            return []
        last_events = self._exchange.cut_off(error)
        return (
            messages.duplex_body("response", last_events, True) if last_events else super().on_deadline(error)
        )

    def _replace_body(self, setting: Mapping[str, str], body: bytes, end: bool) -> Replies:
        if end:
            return super()._replace_body(setting, body, end)
        self._replacement = body
        return [messages.reply("response", "headers", setting=setting, removing=("content-length",))]
