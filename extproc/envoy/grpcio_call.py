"""Calls over grpcio."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc
import structlog

from extproc.envoy.call import Call, Replies

# The versions whose internals `BatchedCall` has been tested against.
TESTED_GRPCIO = ("1.86.",)

_EOF: Any = grpc.aio.EOF

log = structlog.get_logger()


class PublicCall:
    """A `Call` that uses only grpcio's public API."""

    def __init__(self, context: Any) -> None:
        self._context = context

    async def read(self) -> bytes | None:
        message: bytes = await self._context.read()
        return None if message is _EOF else message

    async def write(self, replies: Replies) -> None:
        while replies:
            with suppress(grpc.aio.InternalError):
                await self._write_one(replies.pop(0))

    async def write_and_read(self, replies: Replies) -> bytes | None:
        await self.write(replies)
        return await self.read()

    async def close(self, replies: Replies, *, failed: bool = False) -> None:
        await self.write(replies)
        self._context.set_code(grpc.StatusCode.INTERNAL if failed else grpc.StatusCode.OK)

    async def _write_one(self, reply: bytes) -> None:
        await self._context.write(reply)


def choose_call_class() -> Callable[[Any], Call]:
    """`BatchedCall` on a tested grpcio, unless EXTPROC_PLAIN_GRPC is set. Otherwise `PublicCall`."""
    if os.environ.get("EXTPROC_PLAIN_GRPC") == "1" or not grpc.__version__.startswith(TESTED_GRPCIO):
        return PublicCall
    try:
        from extproc.envoy.grpcio_batched_call import BatchedCall
    except ImportError as error:
        log.warning("grpcio's internals have changed, so its slower public API is used", error=str(error))
        return PublicCall
    return BatchedCall
