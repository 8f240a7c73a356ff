"""Envoy's end of one ext_proc stream, simulated in process.

It sends the messages that its body modes call for, and applies the replies as Envoy would. So a test can look
at the replies, or at what the model server and the client got. A reply that Envoy would reject fails it.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Struct

from extproc.envoy.wire import ext_proc_pb2 as wire
from testkit.clock import until_idle
from testkit.wires import open_wire

NONE = "NONE"
STREAMED = "STREAMED"
BUFFERED = "BUFFERED"
PARTIAL = "BUFFERED_PARTIAL"
DUPLEX = "FULL_DUPLEX_STREAMED"
MODES = (NONE, STREAMED, BUFFERED, PARTIAL, DUPLEX)

# grpc.aio shows a stream's end either as the end of its messages or by cancelling the handler.
HANG_UPS = ("exhausted", "cancelled")

DESTINATION = "x-gateway-destination-endpoint"


@dataclass
class Reply:
    """A ProcessingResponse, decoded."""

    kind: str
    headers: dict
    removed: list
    body: bytes | None  # None leaves the body as it is
    metadata: dict
    status: int = 0  # of an immediate response
    is_streamed: bool = False  # the body is in the form that full duplex takes
    end: bool = False
    clears_route: bool = False


@dataclass
class Delivered:
    """What has reached the model server, or the client."""

    headers: dict = field(default_factory=dict)
    body: bytes = b""
    ended: bool = False

    @property
    def status(self):
        return int(self.headers.get(":status", 0))


class SimulatedEnvoy:
    """`serve` takes the call. Without `says_modes` no message has a `protocol_config`."""

    def __init__(self, serve, request=BUFFERED, response=STREAMED, *, observing=False, says_modes=True):
        self.upstream = Delivered()
        self.client = Delivered()
        self.replies = []
        self.usage = None  # as last written to the dynamic metadata
        self.was_reset = False  # an immediate response came after the response had begun
        self._modes = {"request": request, "response": response}
        self._observing = observing
        self._says_modes = says_modes and not observing
        self._unanswered = deque()
        self._is_answered_locally = False
        self._wire = open_wire()
        self._handler = asyncio.create_task(serve(self._wire.call))

    @property
    def closed(self):
        """The name of the status with which the processor ended the stream, or None while it is open."""
        return self._wire.code.name if self._handler.done() else None

    @property
    def kinds(self):
        return [reply.kind for reply in self.replies]

    @property
    def destination(self):
        """The pick, without its fallbacks."""
        return self.upstream.headers.get(DESTINATION, "").partition(",")[0]

    async def request(self, body, headers=None, *, pieces=1, trailers=False, **first):
        """A whole request. One that ends in trailers declares no length."""
        length = {"content-length": str(len(body))} if body and not trailers else {}
        await self.request_headers(length | (headers or {}), end=not body, **first)
        if body:
            await self._whole_body("request", _split(body, pieces), trailers)

    async def respond(self, chunks, headers=None, *, trailers=False, **first):
        """A whole response."""
        await self.response_headers(headers, end=not chunks, **first)
        if chunks:
            await self._whole_body("response", chunks, trailers)

    async def local_reply(self, status, text=b"Envoy's own words"):
        """Envoy gives up on the messages that it has sent, and answers the client itself."""
        self._unanswered.clear()
        headers = {":status": str(status), "content-type": "text/plain", "content-length": str(len(text))}
        await self._headers("response", headers, end=not text)
        if text and not self.client.ended:
            await self._whole_body("response", [text], trailers=False)

    async def request_headers(
        self, headers=None, *, method="POST", path="/v1/chat/completions", end=False, subset=None
    ):
        extra = {}
        if subset is not None:
            hint = {"envoy.lb.subset_hint": _struct(f"{DESTINATION}-subset", subset)}
            extra["metadata_context"] = {"filter_metadata": hint}
        return await self._headers(
            "request", {":method": method, ":path": path, **(headers or {})}, end, **extra
        )

    async def response_headers(self, headers=None, *, status=200, end=False, served_by=None):
        usual = {":status": str(status), "server": "simulated", "content-type": "text/event-stream"}
        attributes = (
            {"envoy.filters.http.ext_proc": _struct("upstream.address", served_by)} if served_by else {}
        )
        return await self._headers("response", usual | (headers or {}), end, attributes=attributes)

    async def request_body(self, chunk, end=False):
        return await self.send(request_body={"body": chunk, "end_of_stream": end})

    async def response_body(self, chunk, end=False):
        return await self.send(response_body={"body": chunk, "end_of_stream": end})

    async def send(self, **fields):
        """Sends a ProcessingRequest, and gives the replies that come before the processor next waits."""
        before = len(self.replies)
        self.post(**fields)
        await self.catch_up()
        return self.replies[before:]

    def post(self, **fields):
        """Like `send`, but the processor has not run yet when it returns."""
        if self._is_answered_locally:
            return
        message = wire.ProcessingRequest(observability_mode=self._observing, **fields)
        if self._says_modes:
            self._says_modes = False
            message.protocol_config.SetInParent()
            message.protocol_config.request_body_mode = self._modes["request"]
            message.protocol_config.response_body_mode = self._modes["response"]
        self._wire.post(message.SerializeToString())
        direction, part = message.WhichOneof("request").split("_")
        if self._observing:
            self._deliver(message)
        elif part != "body" or self._modes[direction] != DUPLEX:
            self._unanswered.append(message)

    def leave(self, how="exhausted"):
        """Like `hang_up`, but the processor has not run yet when it returns."""
        self._unanswered.clear()
        self._wire.outbox.clear()
        self._wire.reset()
        if how == "cancelled":
            self._handler.cancel()

    async def hang_up(self, how="exhausted"):
        self.leave(how)
        await self.catch_up()
        assert self._handler.done(), "the handler outlived its stream"

    async def catch_up(self):
        """Lets the processor run, and applies what it has written."""
        await until_idle()
        while self._wire.outbox:
            self.replies.append(_decode(self._wire.outbox.popleft()))
            self._apply(self.replies[-1])
        if self._handler.done() and not self._handler.cancelled():
            self._handler.result()
        while self.closed == "OK" and self._unanswered:  # Envoy carries on without the processor
            self._deliver(self._unanswered.popleft())

    async def _headers(self, direction, headers, end, **extra):
        entries = [{"key": name, "raw_value": value.encode()} for name, value in headers.items()]
        content = {"headers": {"headers": entries}, "end_of_stream": end}
        return await self.send(**{f"{direction}_headers": content}, **extra)

    async def _whole_body(self, direction, chunks, trailers):
        mode = self._modes[direction]
        if mode in (BUFFERED, PARTIAL):
            chunks = [b"".join(chunks)]
        for number, chunk in enumerate(chunks, 1):
            body = {
                f"{direction}_body": {"body": chunk, "end_of_stream": number == len(chunks) and not trailers}
            }
            if mode != NONE:
                await self.send(**body)
            elif not self._is_answered_locally:
                self._deliver(wire.ProcessingRequest(**body))
        if trailers:
            await self.send(**{f"{direction}_trailers": {}})

    def _receiver(self, direction):
        return self.upstream if direction == "request" else self.client

    def _deliver(self, message, body=None):
        kind = message.WhichOneof("request")
        direction, part = kind.split("_")
        receiver, content = self._receiver(direction), getattr(message, kind)
        if part == "headers":
            receiver.headers = {each.key: each.raw_value.decode() for each in content.headers.headers}
        elif part == "body":
            receiver.body += content.body if body is None else body
        receiver.ended = part == "trailers" or content.end_of_stream

    def _apply(self, reply):
        assert not self._observing, "Envoy reads no reply in observability mode"
        assert not self._is_answered_locally, "a reply follows an immediate response"
        self.usage = reply.metadata.get("llm", self.usage)
        if reply.kind == "immediate_response":
            self._answer_locally(reply)
            return
        direction, part = reply.kind.split("_")
        mode, receiver = self._modes[direction], self._receiver(direction)
        waiting = [message.WhichOneof("request") for message in self._unanswered]
        if part == "body" and mode == DUPLEX:
            assert reply.is_streamed, "full duplex takes only streamed bodies"
            assert f"{direction}_headers" not in waiting, "a body comes before the reply to its headers"
            assert not receiver.ended, "a body comes after its end"
            receiver.body += reply.body
            receiver.ended = reply.end
            return
        assert waiting[:1] == [reply.kind], f"{reply.kind} answers nothing: Envoy waits for {waiting}"
        assert not reply.is_streamed, "only full duplex takes streamed bodies"
        self._deliver(self._unanswered.popleft(), reply.body)
        if part == "headers" or mode in (BUFFERED, PARTIAL):  # otherwise the headers have gone
            kept = {name: value for name, value in receiver.headers.items() if name not in reply.removed}
            receiver.headers = kept | reply.headers
        if reply.body is None:
            return
        if part == "headers":
            receiver.body = reply.body
            receiver.ended = True
        elif mode == BUFFERED and "content-length" in receiver.headers:
            assert int(receiver.headers["content-length"]) == len(reply.body), "the length is the old body's"

    def _answer_locally(self, reply):
        self._is_answered_locally = True
        self._unanswered.clear()
        if self.client.headers and self._modes["response"] not in (BUFFERED, PARTIAL):
            self.was_reset = True
        else:
            self.client = Delivered({":status": str(reply.status), **reply.headers}, reply.body, ended=True)


def _struct(key, value):
    return ParseDict({key: value}, Struct())


def _split(body, pieces):
    size = -(-len(body) // pieces)
    return [body[start : start + size] for start in range(0, len(body), size)]


def _decode(data):
    message = wire.ProcessingResponse.FromString(data)
    kind = message.WhichOneof("response")
    content, metadata = getattr(message, kind), MessageToDict(message.dynamic_metadata)
    if kind == "immediate_response":
        return Reply(kind, _headers_set_by(content.headers), [], content.body, metadata, content.status.code)
    if kind.endswith("trailers"):
        return Reply(kind, {}, [], None, metadata)
    common = content.response
    mutation = common.body_mutation
    form = mutation.WhichOneof("mutation")
    bodies = {"body": mutation.body, "clear_body": b"", "streamed_response": mutation.streamed_response.body}
    if kind.endswith("headers") and form:
        assert common.status == wire.CommonResponse.CONTINUE_AND_REPLACE, "Envoy would ignore this body"
    return Reply(
        kind,
        _headers_set_by(common.header_mutation),
        list(common.header_mutation.remove_headers),
        bodies.get(form),
        metadata,
        is_streamed=form == "streamed_response",
        end=mutation.streamed_response.end_of_stream,
        clears_route=common.clear_route_cache,
    )


def _headers_set_by(mutation):
    return {option.header.key: option.header.raw_value.decode() for option in mutation.set_headers}
