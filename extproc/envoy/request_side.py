"""The request's half of a stream. The body mode decides which reply can carry the pick:

no body, NONE   the reply to the headers, made without a prompt
STREAMED        the same, since the request is under way before its body ends; the body is read afterwards
BUFFERED        the reply to the body; PARTIAL too, though a body past Envoy's buffer is hidden
DUPLEX          the reply to the headers, which waits for the body's end
"""

from collections.abc import Awaitable, Callable
from functools import cache

import structlog

from extproc.domain.values import Refusal
from extproc.envoy import messages
from extproc.envoy.modes import BUFFERED, DUPLEX, NONE, PARTIAL, STREAMED, Modes
from extproc.exchange import headers as names
from extproc.exchange.exchange import Exchange
from extproc.exchange.gateway import Gateway
from extproc.exchange.resolution import unusable_body_mode

Replies = list[bytes]
Step = Replies | Awaitable[Replies]

# Bodies up to this size are not counted against the memory budget, and never refused for it.
SMALL_BODY_BYTES = 256 * 1024

_STRIP_OWNED_HEADERS = messages.reply("request", "headers", removing=names.OWNED)

log = structlog.get_logger()


class Answered(Exception):
    """The request is one that we answer ourselves."""

    def __init__(self, body: bytes) -> None:
        self.body = body


class RequestSide:
    def __init__(self, gateway: Gateway, exchange: Exchange, modes: Modes) -> None:
        self.subset: frozenset[str] | None = None
        self._gateway, self._exchange, self._modes = gateway, exchange, modes
        self._chunks: list[bytes] = []
        self._size = self._reserved = 0
        self._declared: int | None = None
        self._collecting = True
        self._ended = False

    @property
    def is_done_with_large_body(self) -> bool:
        return self._reserved > 0 and self._ended

    def on_headers(self, headers: dict[str, str], end: bool) -> Step:
        exchange, mode = self._exchange, self._modes.request
        exchange.identify(headers)
        if (
            exchange.steering
            and self._gateway.config.current.enforcing
            and not self._modes.shows_whole_response
        ):
            raise unusable_body_mode("response")
        self._declared = names.content_length(headers)
        if self._declared and mode != NONE:
            self._make_room(self._declared)
        if end:
            self._ended = True
            return self._decide(b"", lambda: [self._steer("headers")])
        if mode in (NONE, STREAMED):
            if exchange.steering:
                _warn_of_blind_picks()
            return self._decide(None, lambda: [self._steer("headers")])
        return [] if mode == DUPLEX else [_STRIP_OWNED_HEADERS]

    def on_body(self, chunk: bytes, end: bool) -> Step:
        mode = self._modes.request
        if self._ended:  # some Envoys send the last chunk twice
            return [] if mode == DUPLEX else [messages.REQUEST_BODY_UNCHANGED]
        self._size += len(chunk)
        was_collecting = self._collecting
        self._make_room(self._size)
        if mode in (BUFFERED, PARTIAL):
            self._ended = True
            whole = self._collecting and (end or mode == BUFFERED or self._size == self._declared)
            return self._decide(
                chunk if whole else None, lambda: [self._steer("body", chunk if whole else None)]
            )
        self._chunks.append(chunk)
        if mode == STREAMED:
            return self._on_streamed_chunk(end or self._size == self._declared)
        if self._collecting:
            return self._end_duplex(trailers=False) if end else []
        self._ended = end
        headers = [self._steer("headers")] if was_collecting or self._size == len(chunk) else []
        return headers + messages.duplex_body("request", self._take_chunks(), end)

    def on_trailers(self) -> Step:
        if self._modes.request == DUPLEX and self._collecting and not self._ended:
            return self._end_duplex(trailers=True)
        return [messages.REQUEST_TRAILERS]

    def release(self) -> None:
        self._gateway.buffered_bytes -= self._reserved
        self._reserved = 0

    def _on_streamed_chunk(self, end: bool) -> Replies:
        # Without a length the body may end in trailers, and a reply to those could not return what we held.
        holding = bool(self._declared) and self._collecting and not self._modes.observing
        if not end and self._collecting:
            return [
                messages.reply("request", "body", body=b"") if holding else messages.REQUEST_BODY_UNCHANGED
            ]
        self._ended = end
        body = self._take_chunks()
        if self._collecting:
            self._exchange.read(body)
        if not holding:
            return [messages.REQUEST_BODY_UNCHANGED]
        return [messages.reply("request", "body", body=self._edit(body))]

    def _end_duplex(self, trailers: bool) -> Step:
        self._ended = True
        body = self._take_chunks()

        def forward() -> Replies:
            replies = [
                self._steer("headers"),
                *messages.duplex_body("request", self._edit(body), not trailers),
            ]
            return [*replies, messages.REQUEST_TRAILERS] if trailers else replies

        return self._decide(body, forward)

    def _decide(self, body: bytes | None, forward: Callable[[], Replies]) -> Step:
        exchange = self._exchange
        exchange.read(body)
        if (answer := exchange.answer()) is not None:
            raise Answered(answer)
        waiting = exchange.admit(self.subset)
        if waiting is None:
            return forward()

        async def forward_when_placed() -> Replies:
            await waiting
            return forward()

        return forward_when_placed()

    def _steer(self, phase: messages.Phase, body: bytes | None = None) -> bytes:
        setting, removing = self._exchange.upstream_headers()
        edited = None if body is None else self._edit(body)
        if edited is body:
            edited = None
        elif edited is not None and self._declared is not None and self._modes.request == BUFFERED:
            setting["content-length"] = str(len(edited))
        build = messages.cached_steer if edited is None else messages.steer
        return build(phase, tuple(setting.items()), tuple(removing), edited)

    def _edit(self, body: bytes) -> bytes:
        return self._exchange.upstream_body(body, self._modes.shows_whole_response)

    def _take_chunks(self) -> bytes:
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body

    def _make_room(self, size: int) -> None:
        """Refuses a body past a limit or, when only metering, lets it by unread."""
        if size <= self._reserved or not self._collecting:
            return
        gateway = self._gateway
        limits = gateway.config.current.requests
        others = gateway.buffered_bytes - self._reserved
        if size > limits.max_body_bytes:
            refusal = too_large(limits.max_body_bytes)
        elif size <= SMALL_BODY_BYTES:
            return
        elif others and others + size > limits.max_buffered_bytes:
            message = "The gateway is holding too many large requests. Try again shortly."
            refusal = Refusal(503, "overloaded", message, {"retry-after": "1"})
        else:
            gateway.buffered_bytes, self._reserved = others + size, size
            return
        if self._exchange.steering:
            raise refusal
        self._collecting = False
        self.release()


def too_large(limit: int) -> Refusal:
    return Refusal(413, "request_too_large", f"The request body is over the limit of {limit} bytes.")


@cache
def _warn_of_blind_picks() -> None:
    log.warning("Envoy does not buffer request bodies, so picks ignore the model and the prompt")
