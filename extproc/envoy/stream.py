"""One ext_proc stream, which carries one HTTP request and its response. Start reading at `Stream.serve`."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial

from google.protobuf.message import DecodeError

from extproc.domain.values import Refusal
from extproc.envoy import messages, request_modes, response_modes
from extproc.envoy.body_budget import SMALL_BODY_BYTES, BodyBudget
from extproc.envoy.body_modes import BUFFERED, DUPLEX, NONE, PARTIAL, STREAMED, read_body_modes
from extproc.envoy.call import Call, Replies
from extproc.envoy.channel import SLICE_BYTES, Channel, RequestOver
from extproc.envoy.path_prefix import split_prefix, with_prefix
from extproc.envoy.request_body import RequestBody
from extproc.envoy.wire.ext_proc_pb2 import ProcessingRequest
from extproc.exchange.ending import DEADLINE_EXCEEDED
from extproc.exchange.exchange import RESPONDING, Mode, Phase
from extproc.exchange.headers import content_length
from extproc.exchange.large_bodies import let_others_run
from extproc.exchange.pipeline import LocalReply, RequestPipeline
from extproc.exchange.route import RouteTarget
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal

_INTERNAL_ERROR = Refusal(500, "internal_error", "The gateway failed while admitting the request.")
_REQUEST_MODES: dict[int, type[request_modes.RequestMode]] = {
    BUFFERED: request_modes.BufferedRequest,
    PARTIAL: request_modes.PartialRequest,
    DUPLEX: request_modes.DuplexRequest,
    NONE: request_modes.UnseenRequest,
}
_RESPONSE_MODES: dict[int, type[response_modes.ResponseMode]] = {
    STREAMED: response_modes.StreamedResponse,
    BUFFERED: response_modes.BufferedResponse,
    PARTIAL: response_modes.PartialResponse,
    DUPLEX: response_modes.DuplexResponse,
    NONE: response_modes.UnseenResponse,
}


async def serve_stream(call: Call, pipeline: RequestPipeline, budget: BodyBudget) -> None:
    """Serves a call from its first message to its end."""
    if (data := await call.read()) is None:
        await call.close([])
        return
    try:
        stream = Stream(call, ProcessingRequest.FromString(data), pipeline, budget)
    except Exception:
        pipeline.faults.report("stream")
        await call.close([], failed=True)
        return
    del data  # it has the client's key
    await stream.serve()


class Stream:
    """Translates between Envoy's messages and one exchange. It is that exchange's `Source`."""

    def __init__(
        self, call: Call, first: ProcessingRequest, pipeline: RequestPipeline, budget: BodyBudget
    ) -> None:
        self._pipeline = pipeline
        config = pipeline.config.current
        self._body_modes = read_body_modes(first, config.requests.assume_full_duplex)
        self._channel = Channel(call, first, pipeline.clock)
        self._headers = headers = messages.read_headers(first.request_headers)
        mode = self._choose_mode(first)
        self._path_prefix, target = split_prefix(headers.get(":path", ""), config.path_prefix)
        self._exchange = pipeline.open(headers.get(":method", ""), target, headers, mode)
        self._body = RequestBody(budget, content_length(headers), may_refuse=mode is Mode.STEER)
        response_mode = _RESPONSE_MODES.get(self._body_modes.response, response_modes.PartialResponse)
        self._response = response_mode(self._exchange)
        self._request = self._choose_request_mode(first)

    async def serve(self) -> None:
        try:
            await self._channel.close(await self._run())
        except Exception:
            self._pipeline.faults.report("stream")
            await self._channel.close([], failed=True)
        finally:  # cancellation passes through: grpc.aio leaks memory if a handler swallows it
            self._channel.stop_reading()
            self._settle()

    async def _run(self) -> Replies:
        """Takes the request through the pipeline and then relays the response. Gives the last replies."""
        try:
            replies = await self._handle_request()
            return replies if self._exchange.phase >= Phase.ENDED else await self._relay(replies)
        except Refusal as refusal:
            return self._refuse(refusal)
        except DecodeError:
            raise  # whatever sent that is not Envoy, and would not understand a reply
        except Exception:
            self._pipeline.faults.report("stream")
            if self._exchange.mode is Mode.STEER and self._exchange.phase < Phase.RESPONDING:
                return self._refuse(_INTERNAL_ERROR)
            return []  # a closed stream makes Envoy carry on without us

    async def _handle_request(self) -> Replies:
        """Gives the replies that forward the request or answer it."""
        if self._channel.is_request_over():
            return []
        try:
            decision = await self._pipeline.run(self._exchange, self)
        except RequestOver:
            return []
        except TimeoutError:
            stopped_by = self._exchange.stopped_by
            raise (stopped_by.error if stopped_by else DEADLINE_EXCEEDED) from None
        if isinstance(decision, LocalReply):
            return [messages.immediate(200, self._exchange.response_headers(), decision.body, "answered")]
        if self._body.is_large:
            await let_others_run()
        replies = self._request.forward(with_prefix(decision, self._path_prefix))
        if self._body.reserved_bytes and not self._request.holds_body:
            if sum(map(len, replies)) > SMALL_BODY_BYTES:  # it counts against the budget until it has left
                if self._body.is_large:
                    await let_others_run()
                await self._channel.send(replies)
            self._body.release()
        return replies

    async def _relay(self, replies: Replies) -> Replies:
        """Answers each message in turn, until the stream can close."""
        exchange = self._exchange
        response = self._response
        handle = exchange.placement.prefill.handle if exchange.placement.prefill else None
        while True:
            # With nothing to wait for but messages, the transport can take over.
            if exchange.deadline is None and exchange.phase < Phase.ENDED and not (handle and handle.is_open):
                replies = await self._channel.relay(replies, self._answer)
            if exchange.phase >= Phase.ENDED:
                if self._may_close():
                    return replies
                self._settle()
            deadline = response.deadline()
            receiving = self._channel.receive(replies, deadline)
            try:
                message = await (handle.during(receiving) if handle and handle.is_open else receiving)
            except TimeoutError:
                deadline = exchange.stopped_by or deadline
                assert deadline is not None
                return response.on_deadline(deadline.error)
            if message is None:
                return []
            if len(chunk := message.response_body.body) > SLICE_BYTES:
                self._begin_unheaded_response()
                await response.read_ahead(chunk)
            replies, _ = self._answer(message)
            del message, chunk  # they may be large, and the next may be long in coming
            if handle:
                await handle.confirm()

    def _answer(self, message: ProcessingRequest) -> tuple[Replies, bool]:
        """Gives a message's replies, and whether the exchange goes on. This runs for every token."""
        if message.HasField("response_body"):
            if self._exchange.phase < RESPONDING:
                self._begin_unheaded_response()
            body = message.response_body
            replies = self._response.on_body(body.body, body.end_of_stream)
        else:
            replies = self._answer_other(message)
        return replies, self._exchange.phase <= RESPONDING

    def _begin_unheaded_response(self) -> None:
        if self._exchange.phase < Phase.RESPONDING:  # Envoy is set to skip the headers
            self._exchange.begin_response(200, {})

    def _answer_other(self, message: ProcessingRequest) -> Replies:
        """Any message but a chunk of the response."""
        match message.WhichOneof("request"):
            case "response_headers":
                head = message.response_headers
                served_by, attempts = messages.read_upstream(message)
                headers = messages.read_headers(head)
                return self._response.on_headers(headers, head.end_of_stream, served_by, attempts)
            case "response_trailers":
                return self._response.on_trailers()
            case "request_body":
                return self._request.on_body(message.request_body.body, message.request_body.end_of_stream)
            case "request_trailers":
                return [messages.REQUEST_TRAILERS]
        return []

    def _may_close(self) -> bool:
        """A close lets the rest pass untouched. That loses data in full duplex, and undoes a cut-off."""
        modes = self._body_modes
        return DUPLEX not in (modes.request, modes.response) and not self._exchange.is_cut_off

    def _refuse(self, refusal: Refusal) -> Replies:
        """Answers the client directly. Once its response has begun, Envoy resets it instead."""
        body = self._exchange.refuse(refusal)
        headers = self._exchange.response_headers() | refusal.headers
        return [messages.immediate(refusal.status, headers, body, refusal.code)]

    def _settle(self) -> None:
        self._body.release()
        self._exchange.settle()

    def _choose_mode(self, first: ProcessingRequest) -> Mode:
        config = self._pipeline.config.current
        if first.observability_mode:
            return Mode.OBSERVE
        # Only the reply to the headers, or to a buffered body, can carry a pick.
        can_pick = self._channel.has_request_headers or self._body_modes.request in (BUFFERED, PARTIAL)
        return Mode.STEER if config.enforcing or (can_pick and not config.meter_only) else Mode.METER

    def _choose_request_mode(self, first: ProcessingRequest) -> request_modes.RequestMode:
        if first.request_headers.end_of_stream:
            return request_modes.BodilessRequest(self._channel, self._body)
        if self._body_modes.request in _REQUEST_MODES:
            return _REQUEST_MODES[self._body_modes.request](self._channel, self._body)
        read_late = partial(self._pipeline.read_late_body, self._exchange, self.shows_whole_response)
        may_edit = not first.observability_mode
        return request_modes.StreamedRequest(self._channel, self._body, read_late, may_edit)

    # What the pipeline asks of its source.

    @property
    def shows_whole_response(self) -> bool:
        return self._response.shows_whole_body

    def identify(self, tenants: TenantDirectory) -> Principal:
        headers = self._headers
        self._headers = {}  # they have the client's key
        return tenants.identify(headers)

    async def read_body(self) -> bytes | None:
        if isinstance(self._request, request_modes.UnseenRequest) and self._exchange.mode is Mode.STEER:
            request_modes.warn_of_blind_picks()
        body = await self._request.read_body(self._exchange.deadline)
        if self._body.is_large:
            await let_others_run()
        return body

    def interrupt(self) -> None:
        if deadline := self._response.deadline():
            self._channel.bring_forward(deadline)

    def while_wanted(self) -> AbstractContextManager[object]:
        return self._channel.while_request_is_open(self._exchange.deadline)

    async def allowed_addresses(self, target: RouteTarget) -> Collection[str] | None:
        if self._body.is_large:  # it has just been parsed, and is about to be hashed and edited
            await let_others_run()
        return self._channel.subset
