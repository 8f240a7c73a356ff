"""The response's half of a stream."""

import asyncio
import time

from extproc.domain.values import Refusal
from extproc.envoy import messages
from extproc.envoy.modes import BUFFERED, DUPLEX, NONE, PARTIAL, Modes
from extproc.envoy.request_side import Replies, too_large
from extproc.exchange.exchange import DEADLINE_EXCEEDED, Exchange
from extproc.exchange.gateway import Gateway

# Envoy charges a client that leaves whatever we last wrote, so the estimate is kept fresh.
METADATA_REFRESH_SECONDS = 1
# Envoy may bring megabytes in one chunk. This much is read at a time: some milliseconds' work at worst.
SLICE_BYTES = 64 * 1024

_ENVOY_ERRORS = {
    408: Refusal(408, "request_timeout", "The request took too long to arrive."),
    429: Refusal(429, "rate_limit_exceeded", "The gateway's rate limit is reached."),
    502: Refusal(502, "upstream_error", "The model server's reply was not valid HTTP."),
    503: Refusal(503, "upstream_unavailable", "The model server could not be reached, or hung up."),
    504: Refusal(504, "upstream_timeout", "The model server did not answer in time."),
}


class ResponseSide:
    def __init__(self, gateway: Gateway, exchange: Exchange, modes: Modes) -> None:
        self.finished = False  # the outcome is known
        self._gateway, self._exchange = gateway, exchange
        self._mode, self._observing = modes.response, modes.observing
        self._replacement: bytes | None = None  # for Envoy's own error text, in full duplex
        self._reports_written = 0
        self._refresh_at = 0.0
        self._sent_end = False
        self._read_slices: list[bytes] = []  # what to send on for each slice that `read_ahead` took

    def on_headers(self, headers: dict[str, str], end: bool, served_by: str) -> Replies:
        exchange = self._exchange
        status = int(code) if (code := headers.get(":status", "")).isdecimal() else 200
        # Servers name themselves or date their replies. Envoy does both only after its filters have run.
        is_envoys = not {"server", "date"} & headers.keys() and headers.get("content-type") in (
            None,
            "text/plain",
        )
        if is_envoys and status >= 400 and (status in _ENVOY_ERRORS or not served_by):
            return self._on_local_reply(status, end)

        exchange.begin_reply(status, headers, served_by, may_edit=not self._observing)
        if end or self._mode == NONE:
            exchange.end_reply()
            self.finished = True
        # A reply of known length is already made, and its real count follows at once.
        metadata = self._usage() if self.finished or "content-length" not in headers else None
        return [messages.reply("response", "headers", setting=exchange.reply_headers(), metadata=metadata)]

    async def read_ahead(self, chunk: bytes) -> None:
        """Reads all but a chunk's last slice, letting other streams run. `on_body` must follow."""
        if self._exchange.watch is None or self.finished:
            return
        for end in range(SLICE_BYTES, len(chunk), SLICE_BYTES):
            self._read_slices.append(self._exchange.feed(chunk[end - SLICE_BYTES : end], end=False))
            await asyncio.sleep(0)

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        exchange, mode = self._exchange, self._mode
        if self._sent_end:
            return [] if mode == DUPLEX else [messages.RESPONSE_BODY_UNCHANGED]
        self._sent_end = end
        if self.finished:
            return self._after_finish(chunk, end)
        if exchange.watch is None:  # Envoy is set to skip the headers
            exchange.begin_reply(200, {}, may_edit=not self._observing)
        if mode == PARTIAL and not end:
            self._feed(chunk, end=False)
            exchange.end_reply()  # the rest goes by unseen
            self.finished = True
            return [messages.reply("response", "body", metadata=self._usage())]

        out = self._feed(chunk, end or mode == BUFFERED)
        watch = exchange.watch
        assert watch is not None
        self.finished = watch.ended
        due = (
            watch.ended
            or watch.reading.reports != self._reports_written
            or time.monotonic() > self._refresh_at
        )
        metadata = self._usage() if due else None
        if mode == DUPLEX:
            self._sent_end = end or watch.failure is not None
            return messages.duplex_body("response", out, self._sent_end, metadata)
        if out is chunk or out == chunk:
            return (
                [messages.reply("response", "body", metadata=metadata)]
                if metadata
                else [messages.RESPONSE_BODY_UNCHANGED]
            )
        length = {"content-length": str(len(out))} if mode == BUFFERED else None
        return [messages.reply("response", "body", setting=length, body=out, metadata=metadata)]

    def on_trailers(self) -> Replies:
        replies = []
        if not self.finished and self._exchange.watch is not None:
            rest = self._exchange.feed(b"", end=True)
            if self._mode == DUPLEX:
                replies = messages.duplex_body("response", rest, False, self._usage())
        self.finished = True
        return [*replies, messages.RESPONSE_TRAILERS]

    def interrupt(self) -> Replies:
        """Ends a stalled stream with an error event. Envoy allows that in full duplex, after any chunk."""
        watch = self._exchange.watch
        ending = watch.interrupt(DEADLINE_EXCEEDED) if watch and self._mode == DUPLEX else None
        return messages.duplex_body("response", ending, True) if ending else []

    def _feed(self, chunk: bytes, end: bool) -> bytes:
        if not self._read_slices:
            return self._exchange.feed(chunk, end)
        slices, self._read_slices = self._read_slices, []
        return b"".join((*slices, self._exchange.feed(chunk[len(slices) * SLICE_BYTES :], end)))

    def _after_finish(self, chunk: bytes, end: bool) -> Replies:
        if self._replacement is not None:
            return messages.duplex_body("response", self._replacement, True) if end else []
        if self._mode == DUPLEX:
            return messages.duplex_body("response", chunk, end)
        watch = self._exchange.watch
        # Past a deadline the client has had its ending, and what the pod still sends is dropped.
        return (
            [messages.reply("response", "body", body=b"")]
            if watch and watch.failure
            else [messages.RESPONSE_BODY_UNCHANGED]
        )

    def _on_local_reply(self, status: int, end: bool) -> Replies:
        """Gives Envoy's plain-text errors the API's shape. Others, such as a 401, are the operator's own."""
        exchange = self._exchange
        self.finished = True
        limit = self._gateway.config.current.requests.max_body_bytes
        refusal = too_large(limit) if status == 413 else _ENVOY_ERRORS.get(status)
        body = exchange.refuse(refusal or Refusal(status, "refused_by_envoy", "Envoy refused the request."))
        setting = exchange.reply_headers()
        if refusal is None:
            return [messages.reply("response", "headers", setting=setting)]
        setting["content-type"] = "application/json"
        if self._mode == DUPLEX and not end:
            self._replacement = body
            return [messages.reply("response", "headers", setting=setting, removing=["content-length"])]
        return [messages.reply("response", "headers", setting=setting, body=body)]

    def _usage(self) -> messages.Metadata | None:
        exchange = self._exchange
        assert exchange.watch is not None
        self._reports_written = exchange.watch.reading.reports
        self._refresh_at = time.monotonic() + METADATA_REFRESH_SECONDS
        usage = exchange.watch.usage()
        if usage is None:
            return None
        counts = {"input_tokens": usage.input, "output_tokens": usage.output, "total_tokens": usage.total}
        return {
            messages.USAGE_NAMESPACE: {**counts, "model": exchange.model, "tenant": exchange.request.tenant}
        }
