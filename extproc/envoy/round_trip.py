"""Sends a reply and receives the next message in one gRPC operation.

With grpc.aio's `write` and then `read`, each streamed chunk wakes two threads twice. One batch halves that
and saves a fifth of a chunk's CPU. grpcio has no public way to ask for one. This is the only use of its
internals, and it is made only on the versions that the tests have run against.
"""

import asyncio
import gc
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

TESTED_GRPCIO = ("1.86.",)

# Gives the next message's bytes, or None at the stream's end.
RoundTrip = Callable[[bytes], Awaitable[bytes | None]]


def round_trip_for(context: Any) -> RoundTrip | None:
    """For use only after a first `write`, which sends the call's headers."""
    if not grpc.__version__.startswith(TESTED_GRPCIO):
        return None
    cygrpc = sys.modules["grpc._cython.cygrpc"]
    loop = asyncio.get_running_loop()
    [call] = (each for each in gc.get_referents(context) if isinstance(each, cygrpc.RPCState))

    async def round_trip(reply: bytes) -> bytes | None:
        receive = cygrpc.ReceiveMessageOperation(0)
        try:
            await cygrpc.execute_batch(call, (cygrpc.SendMessageOperation(reply, 0), receive), loop)
        except cygrpc.ExecuteBatchError:  # Envoy reset the stream
            return None
        message: bytes | None = receive.message()
        return message

    return round_trip
