"""Carries one stream's messages between its gRPC call and its state machine."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any

from grpc import StatusCode

from extproc.envoy.call import FASTEST_CALL, Call
from extproc.envoy.request_side import Replies
from extproc.envoy.response_side import SLICE_BYTES
from extproc.envoy.stream import Stream
from extproc.envoy.wire import ext_proc_pb2 as wire
from extproc.exchange.gateway import Gateway

# A reply that is joined to a read stays in memory until the read ends, which may be minutes later.
MAX_JOINED_REPLY_BYTES = 4096

_parse = wire.ProcessingRequest.FromString


async def converse(gateway: Gateway, context: Any) -> None:
    call = FASTEST_CALL(context)
    if (data := await call.read()) is None:
        return
    first = _parse(data)
    stream = Stream(gateway, first)
    talk = _talk(stream, first, call)
    del data, first  # they have the client's key
    try:
        try:
            last_reply = await talk
        except TimeoutError:
            last_reply = None
            for reply in stream.expire():
                await call.write(reply)
        await call.close(last_reply)
    except Exception:
        gateway.faults.report("stream")
        await call.close(None, StatusCode.INTERNAL)
    finally:
        stream.settle()  # Cancellation passes through: grpc.aio leaks memory if a handler swallows it.


async def _talk(stream: Stream, message: Any, call: Call) -> bytes | None:
    """Gives the last reply, if it is still to be written. Raises TimeoutError at the stream's cutoff."""
    # A write cannot be called off, and none can follow until it is done. So a cutoff interrupts only waits,
    # and a stream that has one joins no write to a read.
    is_timed = stream.cutoff is not None
    is_large = False
    while message is not None:
        if is_large and message.HasField("response_body"):
            step = await stream.handle_large_chunk(message)
        else:
            step = stream.handle(message)
        message = reading = None  # the message may hold a large body, and the next may be long in coming
        if not isinstance(step, list):
            async with _until(stream.cutoff):
                step, reading = await _wait_unless_client_leaves(step, call)
        joins = step and not (is_timed or reading) and len(step[-1]) <= MAX_JOINED_REPLY_BYTES
        last = step.pop() if joins else None
        while step:
            await call.write(step.pop(0))
        if stream.on_replied():
            return last
        if last is not None:
            message = await call.write_and_read(last)
        else:
            async with _until(stream.cutoff):
                message = await (reading or call.read())
        if message is not None:
            is_large, message = len(message) > SLICE_BYTES, _parse(message)
    return None


def _until(cutoff: float | None) -> asyncio.Timeout:
    return asyncio.timeout(cutoff and cutoff - time.monotonic())


async def _wait_unless_client_leaves(
    admission: Awaitable[Replies], call: Call
) -> tuple[Replies, asyncio.Future[bytes | None]]:
    """Gives the replies and the read that is under way. Only by reading do we learn that a client left."""
    admitted = asyncio.ensure_future(admission)
    reading = asyncio.ensure_future(call.read())
    # After a refusal nobody awaits this read, and it fails when the call ends.
    reading.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        await asyncio.wait((admitted, reading), return_when=asyncio.FIRST_COMPLETED)
        if not admitted.done() and (
            (data := reading.result()) is None or _parse(data).HasField("response_headers")
        ):
            return [], reading
        return await admitted, reading
    except BaseException:
        reading.cancel()
        raise
    finally:
        if not admitted.done():
            admitted.cancel()
            await asyncio.wait((admitted,))
