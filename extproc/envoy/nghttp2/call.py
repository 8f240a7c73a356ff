"""One gRPC call on one HTTP/2 stream.

Both directions are bounded by HTTP/2's flow control. The client's window is refilled only while no message
lies unread, and a call takes no message while too much of its output is unsent.
"""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Protocol

import ngh2

from extproc.envoy.call import Answer, Replies
from extproc.envoy.nghttp2.framing import PREFIX_BYTES, Deframer, FramingError, Status, prefix_of
from extproc.envoy.nghttp2.line import SHARE_MESSAGES, Line, wake

MAX_UNSENT_BYTES = 64 * 1024
# So little of a stream's window that all streams together cannot use up their connection's.
_ACKNOWLEDGE_BYTES = 8 * 1024
_ACKNOWLEDGE_BYTES_INSIDE_MESSAGE = 256 * 1024  # a quarter of it

_RESPONSE_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))


class Output(Protocol):
    """The connection, as its calls see it."""

    def flush_soon(self) -> None: ...

    def after_next_flush(self) -> asyncio.Future[None]: ...


class Nghttp2Call:
    """A `Call` to its task. Its connection calls the methods whose names begin with `on_`."""

    def __init__(self, session: ngh2.Connection, stream_id: int, output: Output, line: Line) -> None:
        self.is_sending = True
        self._session = session
        self._id = stream_id
        self._output = output
        self._deframer = Deframer()
        self._line = line
        self._share = SHARE_MESSAGES  # what is left of it
        self._unread: deque[bytes] = deque()
        self._unsent_bytes = 0  # at most
        self._unacknowledged_bytes = 0
        self._is_receiving = True
        self._has_sent_headers = False
        self._readable: asyncio.Future[None] | None = None
        self._answer: Answer | None = None  # while `relay` waits for `_relayed`
        self._relayed: asyncio.Future[tuple[Replies, bool]] | None = None

    async def read(self) -> bytes | None:
        if not self._share:
            await self._line.wait()
            self._share = SHARE_MESSAGES
        while self._is_receiving and not self._unread:
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        if not self._unread:
            return None
        message = self._unread.popleft()
        if self._unread or self._line.is_busy:
            self._share -= 1
        if self._unacknowledged_bytes >= _ACKNOWLEDGE_BYTES and not self._unread:
            self._acknowledge()
            self._output.flush_soon()
        return message

    async def write(self, replies: Replies) -> None:
        if replies:
            self._send(replies)
            self._output.flush_soon()
        while self._unsent_bytes > MAX_UNSENT_BYTES and self._is_backed_up():
            await self._output.after_next_flush()

    async def write_and_read(self, replies: Replies) -> bytes | None:
        await self.write(replies)
        return await self.read()

    async def relay(self, replies: Replies, answer: Answer) -> Replies:
        goes_on = True
        while goes_on:
            await self.write(replies)
            if self._unread or not self._is_receiving:
                replies, goes_on = answer(await self.read())
                continue
            self._answer = answer
            self._relayed = asyncio.get_running_loop().create_future()
            try:
                replies, goes_on = await self._relayed
            finally:
                self._answer = self._relayed = None
        return replies

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        self._send(replies)
        self.end(Status.INTERNAL if failed else Status.OK)

    async def abort(self) -> None:
        self.end(Status.INTERNAL)

    def end(self, status: Status, message: str = "") -> None:
        """Ends the call, unless it has ended. `message` must be printable ASCII with no percent sign."""
        if self.is_sending:
            trailers = [(b"grpc-status", b"%d" % status)]
            if message:
                trailers.append((b"grpc-message", message.encode()))
            try:
                if self._has_sent_headers:
                    self._session.send_trailers(self._id, trailers)
                else:
                    self._session.send_response(self._id, (*_RESPONSE_HEADERS, *trailers), end_stream=True)
            except ngh2.NGH2Error:  # it has been reset, by an event that we have yet to see
                pass
            self._output.flush_soon()
        self._unread.clear()
        self.on_closed()

    def refuse_as_http(self, status: bytes, text: bytes) -> None:
        with suppress(ngh2.NGH2Error):
            self._session.send_response(self._id, ((b":status", status), (b"content-type", b"text/plain")))
            self._session.send_data(self._id, text, end_stream=True)
        self.on_closed()

    def on_data(self, data: bytes, end: bool) -> None:
        """This runs for every token."""
        self._unacknowledged_bytes += len(data)
        try:
            messages = self._deframer.feed(data) if self._is_receiving else []
        except FramingError as error:
            self.end(error.status, str(error))
            return
        for message in messages:
            if self._answer and self._share:
                self._share -= self._line.is_busy
                self._answer_now(self._answer, message)
            else:
                self._unread.append(message)
                self._wake_task()
        enough = _ACKNOWLEDGE_BYTES if messages else _ACKNOWLEDGE_BYTES_INSIDE_MESSAGE
        if self._unacknowledged_bytes >= enough and not self._unread:
            self._acknowledge()
        if end:
            self._on_end()

    def on_closed(self) -> None:
        """The messages that came before a reset can still be read: they may hold a response's usage."""
        self.is_sending = False
        self._acknowledge()  # or the connection's window would shrink for good
        self._is_receiving = False
        self._wake_task()

    def _on_end(self) -> None:
        if self._deframer.is_inside_message:
            self.end(Status.INTERNAL, "The call ended inside a message.")
        self._is_receiving = False
        self._wake_task()

    def _answer_now(self, answer: Answer, message: bytes) -> None:
        """Serves a message without waking the call's task, unless the relay ends or has to wait."""
        try:
            replies, goes_on = answer(message)
        except Exception as error:
            self._answer = None
            if self._relayed and not self._relayed.done():
                self._relayed.set_exception(error)
            return
        if goes_on:
            self._send(replies)
        if not goes_on or (self._unsent_bytes > MAX_UNSENT_BYTES and self._is_backed_up()):
            self._resume_relay(replies, goes_on)

    def _resume_relay(self, replies: Replies, goes_on: bool) -> None:
        self._answer = None
        if self._relayed and not self._relayed.done():
            self._relayed.set_result((replies, goes_on))

    def _wake_task(self) -> None:
        wake(self._readable)
        if self._answer:
            self._resume_relay([], goes_on=True)

    def _send(self, replies: Replies) -> None:
        if self.is_sending and replies:
            session = self._session
            try:
                if not self._has_sent_headers:
                    self._has_sent_headers = True
                    session.send_response(self._id, _RESPONSE_HEADERS)
                for reply in replies:
                    self._unsent_bytes += PREFIX_BYTES + len(reply)
                    if len(reply) <= MAX_UNSENT_BYTES:
                        session.send_data(self._id, prefix_of(reply) + reply)
                    else:  # too large to copy
                        session.send_data(self._id, prefix_of(reply))
                        session.send_data(self._id, reply)
            except ngh2.NGH2Error:
                self.is_sending = False
        replies.clear()

    def _is_backed_up(self) -> bool:
        self._unsent_bytes = self._session.queued_body_size(self._id) if self.is_sending else 0
        return self._unsent_bytes > MAX_UNSENT_BYTES

    def _acknowledge(self) -> None:
        try:
            self._session.acknowledge_received_data(self._unacknowledged_bytes, self._id)
        except ngh2.ConnectionStateError:
            self.is_sending = False
        self._unacknowledged_bytes = 0
