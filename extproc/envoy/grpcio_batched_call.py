"""Cheaper calls over grpcio, and the only use of its internals. Importing this fails if they have moved.

Each grpc.aio operation wakes two threads, which is most of what a message costs. So a write is joined to the
read or the close that follows it. grpcio has no public way to ask for that, or to take calls faster than one
in four turns of the event loop.
"""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from grpc._cython.cygrpc import (
    ReceiveCloseOnServerOperation,
    ReceiveMessageOperation,
    SendInitialMetadataOperation,
    SendMessageOperation,
    SendStatusFromServerOperation,
    _RequestCallError,
    execute_batch,
)

from extproc.envoy.call import SERVICE, Replies, Serve
from extproc.envoy.grpcio_call import GrpcioCall

# A reply that is joined to a read stays in memory until the read ends, which may be minutes later.
MAX_JOINED_REPLY_BYTES = 4096
# How many new calls a turn of the loop can take. On a busy replica, any more wait in grpcio unseen.
ACCEPTS_AT_ONCE = 128

_METHOD = f"/{SERVICE}/Process".encode()
_OK = grpc.StatusCode.OK.value[0]
_INTERNAL = grpc.StatusCode.INTERNAL.value[0]


class Acceptor:
    """Takes calls beside the server's own loop, which still gets its turn and serves that the public way.

    The task that takes a call serves it, and then takes another. So few calls need a new task.
    """

    def __init__(self, server: Any, serve: Serve) -> None:
        self._request_call = server._server._request_registered_call
        self._serve = serve
        self._is_stopped = False
        self._accepting: set[asyncio.Task[None]] = set()
        self._calls: dict[asyncio.Task[None], object] = {}  # each with grpcio's state of it

    def start(self) -> None:
        for _ in range(ACCEPTS_AT_ONCE):
            self._add_task()

    async def wait_in_line(self) -> None:
        """grpcio hands the loop some 200 events at a time. An empty operation queues behind the rest."""
        if self._calls:
            await execute_batch(next(reversed(self._calls.values())), (), asyncio.get_running_loop())

    def stop_accepting(self) -> None:
        """Must come before the server stops: asking a destroyed server for a call would crash."""
        self._is_stopped = True
        for task in self._accepting:
            task.cancel()

    def cancel_calls(self) -> None:
        for task in self._calls:
            task.cancel()

    def _add_task(self) -> None:
        self._accepting.add(asyncio.create_task(self._accept_and_serve()))

    async def _accept_and_serve(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        while not self._is_stopped and len(self._accepting) <= 2 * ACCEPTS_AT_ONCE:
            self._accepting.add(task)
            try:
                call = self._calls[task] = await self._request_call(_METHOD)
            except _RequestCallError:
                continue
            self._accepting.remove(task)
            if len(self._accepting) < ACCEPTS_AT_ONCE:
                self._add_task()
            try:
                await self._serve(BatchedCall(call, task.get_loop()))
            finally:
                del self._calls[task], call
        self._accepting.discard(task)


class BatchedCall(GrpcioCall):
    def __init__(self, call: object, loop: asyncio.AbstractEventLoop) -> None:
        self._call = call
        self._loop = loop
        self._unsent: tuple[object, ...] = (SendInitialMetadataOperation(None, 0),)

    async def read(self) -> bytes | None:
        receive = ReceiveMessageOperation(0)
        try:
            await execute_batch(self._call, (receive,), self._loop)
        except grpc.aio.InternalError:
            return None
        message: bytes | None = receive.message()
        return message

    async def write_and_read(self, replies: Replies) -> bytes | None:
        if not replies or len(replies[-1]) > MAX_JOINED_REPLY_BYTES:
            return await super().write_and_read(replies)
        last = replies.pop()
        if replies:
            await self.write(replies)
        receive = ReceiveMessageOperation(0)
        try:
            await self._send(SendMessageOperation(last, 0), receive)
        except grpc.aio.InternalError:
            return None
        message: bytes | None = receive.message()
        return message

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        last = [SendMessageOperation(replies.pop(), 0)] if replies else []
        await self.write(replies)
        status = SendStatusFromServerOperation(None, _INTERNAL if failed else _OK, b"", 0)
        with suppress(grpc.aio.InternalError):
            # grpcio cancels a call that is freed before it has been asked how it ended.
            await self._send(*last, status, ReceiveCloseOnServerOperation(0))

    async def abort(self) -> None:
        await self.close([], failed=True)

    async def _write_one(self, reply: bytes) -> None:
        await self._send(SendMessageOperation(reply, 0))

    def _send(self, *operations: object) -> Any:
        batch = self._unsent + operations
        self._unsent = ()
        return execute_batch(self._call, batch, self._loop)
