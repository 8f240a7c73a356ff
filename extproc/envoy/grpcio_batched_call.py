"""A cheaper call over grpcio, and the only use of its internals. Importing this fails if they have moved.

Each grpc.aio operation wakes two threads, which is most of what a message costs. So this joins a write to the
read or the close that follows it. grpcio has no public way to ask for that.
"""

import asyncio
import gc
from contextlib import suppress
from typing import Any

import grpc
from grpc._cython.cygrpc import (
    ReceiveMessageOperation,
    RPCState,
    SendInitialMetadataOperation,
    SendMessageOperation,
    SendStatusFromServerOperation,
    execute_batch,
)

from extproc.envoy.call import Replies
from extproc.envoy.grpcio_call import PublicCall

# A reply that is joined to a read stays in memory until the read ends, which may be minutes later.
MAX_JOINED_REPLY_BYTES = 4096


class BatchedCall(PublicCall):
    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self._loop = asyncio.get_running_loop()
        [self._call] = (each for each in gc.get_referents(context) if type(each) is RPCState)
        self._unsent: tuple[object, ...] = (SendInitialMetadataOperation(None, 0),)

    async def write_and_read(self, replies: Replies) -> bytes | None:
        if not replies or len(replies[-1]) > MAX_JOINED_REPLY_BYTES:
            return await super().write_and_read(replies)
        last = replies.pop()
        if replies:
            await self.write(replies)
        receive = ReceiveMessageOperation(0)
        try:
            await self._run(SendMessageOperation(last, 0), receive)
        except grpc.aio.InternalError:
            return None
        message: bytes | None = receive.message()
        return message

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        last = [SendMessageOperation(replies.pop(), 0)] if replies else []
        await self.write(replies)
        code = grpc.StatusCode.INTERNAL if failed else grpc.StatusCode.OK
        with suppress(grpc.aio.InternalError):
            await self._run(*last, SendStatusFromServerOperation(None, code.value[0], b"", 0))
        raise asyncio.CancelledError  # the one way out after which grpc.aio sends no second status

    async def _write_one(self, reply: bytes) -> None:
        await self._run(SendMessageOperation(reply, 0))

    def _run(self, *operations: object) -> Any:
        batch = self._unsent + operations
        self._unsent = ()
        return execute_batch(self._call, batch, self._loop)
