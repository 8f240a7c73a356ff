"""The request's half of a stream, with one class for each way in which Envoy sends a body.

The body mode decides what we know when we pick, and which reply can carry the pick.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

import structlog

from extproc.envoy import messages
from extproc.envoy.call import Replies
from extproc.envoy.channel import Channel
from extproc.envoy.request_body import RequestBody
from extproc.exchange.ending import Deadline
from extproc.exchange.forwarding import Forward
from extproc.exchange.large_bodies import let_others_run

log = structlog.get_logger()


class RequestMode(ABC):
    """`read_body` and `forward` run once, in that order. `on_body` takes any chunk that comes after them."""

    def __init__(self, channel: Channel, body: RequestBody) -> None:
        self._channel = channel
        self._body = body

    @abstractmethod
    async def read_body(self, deadline: Deadline | None) -> bytes | None:
        """None if the pick must be made without the body. Raises Refusal and RequestOver."""

    @abstractmethod
    def forward(self, forward: Forward) -> Replies:
        """The replies that send the request on."""

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        return [messages.REQUEST_BODY_UNCHANGED]  # some Envoys send the last chunk twice

    @property
    def holds_body(self) -> bool:
        """Whether some of the body stays in our memory after `forward`."""
        return False

    def _steer_at_headers(self, forward: Forward) -> Replies:
        if not self._channel.has_request_headers:
            return []
        return [messages.steer("headers", forward.headers.setting, forward.headers.removing)]


class BufferedRequest(RequestMode):
    """The mode that we ship. The body comes in one message, and the reply to that carries the pick."""

    _as_received: bytes | None = None

    async def read_body(self, deadline: Deadline | None) -> bytes | None:
        self._body.expect()
        replies = [messages.STRIP_OWNED_HEADERS] if self._channel.has_request_headers else []
        message = (await self._channel.receive_request(replies, deadline)).request_body
        if self._body.is_large:
            await let_others_run()
        self._body.add(message.body)
        body = self._body.take()
        if not self._body.is_unread and self._is_whole(message.end_of_stream):
            self._as_received = body
        return self._as_received

    def forward(self, forward: Forward) -> Replies:
        edited = None if forward.body is self._as_received else forward.body
        self._as_received = None
        setting = forward.headers.setting
        if edited is not None and self._must_declare_size():
            setting = setting | {"content-length": str(len(edited))}
        return [messages.steer("body", setting, forward.headers.removing, edited)]

    def _is_whole(self, end: bool) -> bool:
        return True  # trailers may follow it, but no more of the body

    def _must_declare_size(self) -> bool:
        return self._body.declared_size is not None


class PartialRequest(BufferedRequest):
    """Like buffered, but of a body past Envoy's buffer we see only the start."""

    def _is_whole(self, end: bool) -> bool:
        return end or self._body.has_declared_size

    def _must_declare_size(self) -> bool:
        return False  # Envoy removes the header in this mode


class BodilessRequest(RequestMode):
    """A request that ends with its headers, in any mode. The reply to those carries the pick."""

    async def read_body(self, deadline: Deadline | None) -> bytes | None:
        return b""

    def forward(self, forward: Forward) -> Replies:
        return self._steer_at_headers(forward)


class UnseenRequest(BodilessRequest):
    """Envoy never shows us the body, so the pick is made without the model or the prompt."""

    async def read_body(self, deadline: Deadline | None) -> bytes | None:
        return None


class StreamedRequest(UnseenRequest):
    """The request is under way before its body ends, so the pick is made without it and it is read later."""

    def __init__(
        self, channel: Channel, body: RequestBody, read_late: Callable[[bytes, bool], bytes], may_edit: bool
    ) -> None:
        """`read_late` takes the whole body and whether it can still be edited, and gives what to send on."""
        super().__init__(channel, body)
        self._read_late = read_late
        # Without a length the body may end in trailers, and a reply to those could not return what we held.
        self._may_hold = may_edit and bool(body.declared_size)
        self._has_ended = False

    async def read_body(self, deadline: Deadline | None) -> bytes | None:
        self._body.expect()
        return None

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        if self._has_ended:
            return super().on_body(chunk, end)
        self._body.add(chunk)
        self._has_ended = end or self._body.has_declared_size or self._body.is_unread
        is_holding = self._may_hold and not self._body.is_unread
        out = b""
        if self._has_ended:
            body = self._body.take()
            out = b"" if self._body.is_unread else self._read_late(body, is_holding)
            self._body.release()
        return [
            messages.reply("request", "body", body=out) if is_holding else messages.REQUEST_BODY_UNCHANGED
        ]

    @property
    def holds_body(self) -> bool:
        return True


class DuplexRequest(RequestMode):
    """Full duplex. The reply to the headers waits for the body's end and carries the pick.

    Envoy forwards only the bytes that we send back, and we echo whichever came last: the end, or trailers.
    """

    _ended_by: str | None = None  # the kind of the request's last message, once that has come

    async def read_body(self, deadline: Deadline | None) -> bytes | None:
        self._body.expect()
        while not (self._ended_by or self._body.is_unread):
            message = await self._channel.receive_request([], deadline)
            self._body.add(message.request_body.body)
            if message.request_body.end_of_stream or message.HasField("request_trailers"):
                self._ended_by = message.WhichOneof("request")
        return None if self._body.is_unread else self._body.take()

    def forward(self, forward: Forward) -> Replies:
        replies = self._steer_at_headers(forward)
        body = self._body.take() if forward.body is None else forward.body
        if body or self._ended_by:
            replies += messages.duplex_body("request", body, self._ended_by == "request_body")
        if self._ended_by == "request_trailers":
            replies.append(messages.REQUEST_TRAILERS)
        return replies

    def on_body(self, chunk: bytes, end: bool) -> Replies:
        """Echoes the rest of a body that was too large to read."""
        if self._ended_by:
            return []
        if end:
            self._ended_by = "request_body"
        return messages.duplex_body("request", chunk, end)


@cache
def warn_of_blind_picks() -> None:
    log.warning("Envoy does not buffer request bodies, so picks ignore the model and the prompt")
