"""One gRPC call between the simulated Envoy and the product's `Call`, with no socket, on either transport."""

import asyncio
import os
from collections import deque

import grpc
import ngh2

from extproc.envoy.grpcio_call import PublicCall
from extproc.envoy.nghttp2.connection import Connection
from extproc.envoy.nghttp2.framing import Deframer, prefix_of
from extproc.envoy.nghttp2.line import Line


def open_wire():
    return Nghttp2Wire() if os.environ.get("TEST_GRPC_TRANSPORT") == "nghttp2" else GrpcioWire()


class GrpcioWire:
    """To its call, the part of grpc.aio's ServicerContext that a handler of bytes uses."""

    def __init__(self):
        self.call = PublicCall(self)
        self.outbox = deque()
        self.code = grpc.StatusCode.OK
        self._inbox = asyncio.Queue()
        self._is_reset = False
        self._is_aborted = False

    def post(self, message):
        self._inbox.put_nowait(message)

    def reset(self):
        self._is_reset = True
        self._inbox.put_nowait(grpc.aio.EOF)

    async def read(self):
        await asyncio.sleep(0)
        message = await self._inbox.get()
        if message is grpc.aio.EOF:
            self._inbox.put_nowait(message)
        return message

    async def write(self, reply):
        await asyncio.sleep(0)
        if self._is_reset:
            raise grpc.aio.InternalError("the stream has been reset")
        self.outbox.append(reply)

    async def abort(self, code):
        self.code = code
        self._is_aborted = True
        self.reset()
        raise grpc.aio.AbortError

    def set_code(self, code):
        if not self._is_aborted:
            self.code = code


class Nghttp2Wire:
    """A real HTTP/2 client of a connection of its own, and that connection's socket."""

    def __init__(self):
        self.outbox = deque()
        self.code = grpc.StatusCode.OK
        self._is_reset = False
        self._deframer = Deframer()
        self._client = ngh2.Connection(ngh2.Role.CLIENT)
        self._client.initiate_connection()
        calls = []
        self._server = Connection(lambda path, call: calls.append(call), set(), Line())
        self._server.connection_made(self)
        start = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"x"), (b":path", b"/")]
        self._stream = self._client.send_request([*start, (b"content-type", b"application/grpc")])
        self._deliver()
        [self.call] = calls

    def post(self, message):
        if not self._is_reset:
            self._client.send_data(self._stream, prefix_of(message) + message)
            asyncio.get_running_loop().call_soon(self._deliver)

    def reset(self):
        """What has been posted still goes first, as it would have left Envoy by now."""
        if not self._is_reset:
            self._is_reset = True
            posted = self._client.data_to_send()
            self._client.reset_stream(self._stream)
            data = posted + self._client.data_to_send()
            asyncio.get_running_loop().call_soon(self._server.data_received, data)

    def write(self, data):
        self._client.receive_data(data)
        for event in self._client.events():
            if isinstance(event, ngh2.DataReceived) and not self._is_reset:
                self.outbox += self._deframer.feed(event.data)
            elif isinstance(event, ngh2.ResponseReceived | ngh2.TrailersReceived):
                status = int(dict(event.headers).get(b"grpc-status", 0))
                self.code = next(code for code in grpc.StatusCode if code.value[0] == status)
        asyncio.get_running_loop().call_soon(self._deliver)

    def _deliver(self):
        if data := self._client.data_to_send():
            self._server.data_received(data)
