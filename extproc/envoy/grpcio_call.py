"""Calls over grpcio."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import grpc

from extproc.envoy.call import Answer, Replies

_EOF: Any = grpc.aio.EOF


class GrpcioCall(ABC):
    """The part of a `Call` that follows from reading and writing one message."""

    @abstractmethod
    async def read(self) -> bytes | None: ...

    async def write(self, replies: Replies) -> None:
        while replies:
            with suppress(grpc.aio.InternalError):
                await self._write_one(replies.pop(0))

    async def write_and_read(self, replies: Replies) -> bytes | None:
        await self.write(replies)
        return await self.read()

    async def relay(self, replies: Replies, answer: Answer) -> Replies:
        goes_on = True
        while goes_on:
            replies, goes_on = answer(await self.write_and_read(replies))
        return replies

    @abstractmethod
    async def _write_one(self, reply: bytes) -> None: ...


class PublicCall(GrpcioCall):
    """A `Call` that uses only grpcio's public API."""

    def __init__(self, context: Any) -> None:
        self._context = context

    async def read(self) -> bytes | None:
        message: bytes = await self._context.read()
        return None if message is _EOF else message

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        await self.write(replies)
        self._context.set_code(grpc.StatusCode.INTERNAL if failed else grpc.StatusCode.OK)

    async def abort(self) -> None:
        with suppress(grpc.aio.BaseError):  # it raises even when it works
            await self._context.abort(grpc.StatusCode.INTERNAL)

    async def _write_one(self, reply: bytes) -> None:
        await self._context.write(reply)
