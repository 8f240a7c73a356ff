"""Envoy's end of one stream, as parsed messages, with deadlines and a watch for the client's leaving."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from extproc.envoy import messages
from extproc.envoy.call import Answer, Call, Replies
from extproc.envoy.wire.ext_proc_pb2 import ProcessingRequest
from extproc.exchange.ending import Deadline
from extproc.exchange.large_bodies import LARGE_BODY_BYTES, let_others_run

_Answer = Callable[[ProcessingRequest], tuple[Replies, bool]]

_parse = ProcessingRequest.FromString
# Envoy may bring megabytes in one chunk. This much is read at a time: some milliseconds' work at worst.
SLICE_BYTES = 64 * 1024
_ABORT_MARGIN_SECONDS = 0.25  # lets a wait that can end properly do so first


class RequestOver(Exception):
    """The client left, or Envoy answered it, before we could forward its request."""


class _Unanswered:
    """A call in Envoy's observability mode, where it sends us copies and reads no reply."""

    def __init__(self, call: Call) -> None:
        self._call = call

    async def read(self) -> bytes | None:
        return await self._call.read()

    async def write(self, replies: Replies) -> None:
        replies.clear()

    async def write_and_read(self, replies: Replies) -> bytes | None:
        return await self._call.read()

    async def relay(self, replies: Replies, answer: Answer) -> Replies:
        goes_on = True
        while goes_on:
            _, goes_on = answer(await self._call.read())
        return []

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        await self._call.close([], failed=failed)

    async def abort(self) -> None:
        await self._call.abort()


class Channel:
    """One `Call`, read as parsed messages. A wait that passes its deadline raises TimeoutError."""

    def __init__(self, call: Call, first: ProcessingRequest, clock: Callable[[], float]) -> None:
        # False if Envoy is set to skip them, or answered the client before the request reached us.
        self.has_request_headers = first.HasField("request_headers")
        self.subset: frozenset[str] | None = None  # the only addresses that Envoy lets us pick, if it says
        self._call = _Unanswered(call) if first.observability_mode else call
        self._clock = clock
        self._next: asyncio.Future[ProcessingRequest | None] | None = None  # read early, or put back
        self._limit: asyncio.Timeout | None = None  # of the latest wait that had a deadline
        self.watch: _OpenRequestWatch | None = None  # while inside `while_request_is_open`
        self._aborting: asyncio.Task[None] | None = None
        if self.has_request_headers:
            self._note_subset(first)
        else:
            self._put_back(first)

    async def send(self, replies: Replies) -> None:
        await self._call.write(replies)

    async def receive(self, replies: Replies, deadline: Deadline | None) -> ProcessingRequest | None:
        """Sends the replies to the last message, and gives the next. None is the stream's end."""
        if deadline is None and self._next is None:
            data = await self._call.write_and_read(replies)
            if data and len(data) > LARGE_BODY_BYTES:
                await let_others_run()
            return None if data is None else _parse(data)
        await self._call.write(replies)
        reading = self._next or self._read()
        self._next = None
        self._limit = asyncio.timeout(self._seconds_until(deadline) if deadline else None)
        async with self._limit:
            return await reading

    async def relay(self, replies: Replies, answer: _Answer) -> Replies:
        """Like `Call.relay`. It stops short at the stream's end or a large message, which `receive` gives."""
        return (
            replies if self._next else await self._call.relay(replies, partial(self._answer_if_small, answer))
        )

    async def receive_request(self, replies: Replies, deadline: Deadline | None) -> ProcessingRequest:
        """Like `receive`, for a part of the request. Anything else is put back, and raises RequestOver."""
        message = await self.receive(replies, deadline)
        if message is None or messages.is_response(message):
            self._put_back(message)
            raise RequestOver
        self._note_subset(message)
        return message

    def while_request_is_open(self, deadline: Deadline | None) -> "_OpenRequestWatch":
        """Breaks off a wait inside it with RequestOver, if the client leaves or Envoy answers it."""
        return _OpenRequestWatch(self, self._seconds_until(deadline) if deadline else None)

    def read_early(self) -> asyncio.Future[ProcessingRequest | None]:
        """Begins to read the next message, which `receive` will give."""
        self._next = self._next or asyncio.ensure_future(self._read())
        return self._next

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        await self._call.close(replies, failed=failed)

    def bring_forward(self, deadline: Deadline) -> None:
        """Gives the current wait an earlier deadline. One that cannot take it ends by failing the call."""
        seconds = deadline.at - self._clock()
        if self.watch:
            self.watch.break_off()
        if self._limit:
            with suppress(RuntimeError):  # that wait is over
                self._limit.reschedule(asyncio.get_running_loop().time() + seconds)
        self._aborting = asyncio.create_task(self._abort_after(seconds + _ABORT_MARGIN_SECONDS))

    def stop_reading(self) -> None:
        """Cancels a read that was begun early, if nobody has taken its message, and any abort to come."""
        if self._aborting:
            self._aborting.cancel()
        if self._next:
            self._next.cancel()

    def is_request_over(self) -> bool:
        """Whether a message that is already here ends the request."""
        reading = self._next
        if reading is None or not reading.done():
            return False
        if reading.cancelled() or reading.exception():
            return True
        message = reading.result()
        return message is None or messages.is_response(message)

    async def _abort_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self._call.abort()

    def _answer_if_small(self, answer: _Answer, data: bytes | None) -> tuple[Replies, bool]:
        if data is not None and len(data) <= SLICE_BYTES:
            return answer(_parse(data))
        self._put_back(None if data is None else _parse(data))
        return [], False

    async def _read(self) -> ProcessingRequest | None:
        data = await self._call.read()
        if data and len(data) > LARGE_BODY_BYTES:
            await let_others_run()
        return None if data is None else _parse(data)

    def _put_back(self, message: ProcessingRequest | None) -> None:
        """Makes this the next message to be received."""
        self._next = asyncio.get_running_loop().create_future()
        self._next.set_result(message)

    def _note_subset(self, message: ProcessingRequest) -> None:
        if message.HasField("metadata_context") and (subset := messages.read_subset(message)) is not None:
            self.subset = subset

    def _seconds_until(self, deadline: Deadline) -> float | None:
        return deadline.at - self._clock() if deadline.at < math.inf else None


class _OpenRequestWatch:
    """Like `asyncio.timeout`, but the request's end breaks it off too.

    Only a read shows that end, and reading beside other work costs a task. So the read and the timer are left
    to the event loop's next turn, which a request that waits for nothing never sees.
    """

    _is_watching = True
    _has_cancelled = False

    def __init__(self, channel: Channel, seconds: float | None) -> None:
        self._channel = channel
        self._seconds = seconds

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._channel.watch = self
        self._callback = task.get_loop().call_soon(self._begin)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_watching = False
        self._channel.watch = None
        self._callback.cancel()
        was_broken_off = self._has_cancelled and not self._task.uncancel() and kind is asyncio.CancelledError
        if (was_broken_off or kind is None) and self._channel.is_request_over():
            raise RequestOver
        if was_broken_off:
            raise TimeoutError

    def _begin(self) -> None:
        self._channel.read_early().add_done_callback(self._break_off_if_over)
        if self._seconds is not None:
            self._callback = self._task.get_loop().call_later(self._seconds, self.break_off)

    def _break_off_if_over(self, _: object) -> None:
        if self._channel.is_request_over():
            self.break_off()

    def break_off(self) -> None:
        if self._is_watching:
            self._is_watching = False
            self._has_cancelled = True
            self._task.cancel()
