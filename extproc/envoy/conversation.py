"""Carries one stream's messages between its gRPC call and its state machine."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any

from grpc import StatusCode

from extproc.envoy.call import FASTEST_CALL, Call
from extproc.envoy.request_side import SMALL_BODY_BYTES, Replies
from extproc.envoy.stream import Stream
from extproc.envoy.wire import ext_proc_pb2 as wire
from extproc.exchange.gateway import Gateway

_parse = wire.ProcessingRequest.FromString


async def converse(gateway: Gateway, context: Any) -> None:
    call = Call(context)
    if (data := await call.read()) is None:
        return
    first = _parse(data)
    stream = Stream(gateway, first)
    # A deadline interrupts a wait and then writes, which it cannot do while a batch is out.
    if stream.cutoff is None:
        call = FASTEST_CALL(context)
        talk = _talk(stream, first, call)
    else:
        talk = _talk_until_cutoff(stream, first, call)
    del data, first  # they have the client's key
    try:
        await call.close(await talk)
    except Exception:
        gateway.report_fault("stream")
        await call.close(None, StatusCode.INTERNAL)
    finally:
        stream.settle()  # Cancellation passes through: grpc.aio leaks memory if a handler swallows it.


async def _talk(
    stream: Stream, message: Any, call: Call, timer: asyncio.Timeout | None = None
) -> bytes | None:
    """Gives the last reply, if it is still to be written."""
    cutoff = None
    while message is not None:
        step, reading = stream.handle(message), None
        message = None  # it may hold a large body, and the next may be long in coming
        if timer and stream.cutoff != cutoff:
            cutoff = stream.cutoff
            timer.reschedule(cutoff and asyncio.get_running_loop().time() + cutoff - time.monotonic())
        if not isinstance(step, list):
            step, reading = await _wait_unless_client_leaves(step, call)
        # A small reply can go out with whatever comes next. A large one must be gone before we wait.
        last = step.pop() if step and not reading and len(step[-1]) <= SMALL_BODY_BYTES else None
        while step:
            await call.write(step.pop(0))
        if stream.on_replied():
            return last
        message = await (reading or (call.read() if last is None else call.write_and_read(last)))
        message = None if message is None else _parse(message)
    return None


async def _talk_until_cutoff(stream: Stream, first: wire.ProcessingRequest, call: Call) -> bytes | None:
    try:
        async with asyncio.timeout(None) as timer:
            talk = _talk(stream, first, call, timer)
            del first
            return await talk
    except TimeoutError:
        for reply in stream.expire():
            await call.write(reply)
        return None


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
