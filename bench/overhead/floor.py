"""The floor: a grpcio processor that reads each message and says to carry on."""

import asyncio
import sys
from typing import Any

import grpc
import uvloop

from extproc.envoy import messages
from extproc.envoy.call import SERVICE
from extproc.envoy.wire.ext_proc_pb2 import ProcessingRequest

REPLIES = {
    f"{direction}_{phase}": messages.reply(direction, phase)
    for direction in ("request", "response")
    for phase in ("headers", "body")
}


async def process(_requests: object, context: Any) -> None:
    while (message := await context.read()) is not grpc.aio.EOF:
        await context.write(REPLIES[message.WhichOneof("request")])


async def serve(address: str) -> None:
    limits = ("max_pending_requests", "max_pending_requests_hard_limit")
    server = grpc.aio.server(options=[(f"grpc.server.{limit}", 65536) for limit in limits])
    handler = grpc.stream_stream_rpc_method_handler(process, ProcessingRequest.FromString)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Process": handler})])
    server.add_insecure_port(address)
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
