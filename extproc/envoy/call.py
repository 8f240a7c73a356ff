"""Reads and writes one gRPC call's messages, as bytes.

Each grpc.aio operation wakes two threads, which is most of what a message costs. So `BatchedCall` joins a
write to the read or the close that follows it. grpcio has no public way to ask for that. This is the only use
of its internals, and it is made only on the versions that the tests have run against.
"""

import asyncio
import gc
import sys
from contextlib import suppress
from typing import Any

import grpc
from grpc import StatusCode

TESTED_GRPCIO = ("1.86.",)

_EOF: Any = grpc.aio.EOF
_core = sys.modules["grpc._cython.cygrpc"]


class Call:
    """A read gives None at the stream's end. A write to a stream that Envoy has reset does nothing."""

    def __init__(self, context: Any) -> None:
        self._context = context

    async def read(self) -> bytes | None:
        message: bytes = await self._context.read()
        return None if message is _EOF else message

    async def write(self, reply: bytes) -> None:
        with suppress(grpc.aio.InternalError):
            await self._context.write(reply)

    async def write_and_read(self, reply: bytes) -> bytes | None:
        await self.write(reply)
        return await self.read()

    async def close(self, last_reply: bytes | None, code: StatusCode = StatusCode.OK) -> None:
        """Must be the handler's last step, but for its `finally`."""
        if last_reply is not None:
            await self.write(last_reply)
        self._context.set_code(code)


class BatchedCall(Call):
    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self._loop = asyncio.get_running_loop()
        [self._call] = (each for each in gc.get_referents(context) if type(each) is _core.RPCState)
        self._unsent: tuple[object, ...] = (_core.SendInitialMetadataOperation(None, 0),)

    async def write(self, reply: bytes) -> None:
        with suppress(grpc.aio.InternalError):
            await self._run(_core.SendMessageOperation(reply, 0))

    async def write_and_read(self, reply: bytes) -> bytes | None:
        receive = _core.ReceiveMessageOperation(0)
        try:
            await self._run(_core.SendMessageOperation(reply, 0), receive)
        except grpc.aio.InternalError:
            return None
        message: bytes | None = receive.message()
        return message

    async def close(self, last_reply: bytes | None, code: StatusCode = StatusCode.OK) -> None:
        last = () if last_reply is None else (_core.SendMessageOperation(last_reply, 0),)
        with suppress(grpc.aio.InternalError):
            await self._run(*last, _core.SendStatusFromServerOperation(None, code.value[0], b"", 0))
        raise asyncio.CancelledError  # the one way out after which grpc.aio sends no second status

    def _run(self, *operations: object) -> Any:
        operations, self._unsent = self._unsent + operations, ()
        return _core.execute_batch(self._call, operations, self._loop)


FASTEST_CALL = BatchedCall if grpc.__version__.startswith(TESTED_GRPCIO) else Call
