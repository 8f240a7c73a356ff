"""One ext_proc stream, with no I/O: Envoy's messages in, serialised replies out."""

from collections.abc import Awaitable

from extproc.domain.values import Refusal
from extproc.envoy import messages
from extproc.envoy.modes import DUPLEX, STREAMED, read_modes
from extproc.envoy.request_side import Answered, Replies, RequestSide, Step
from extproc.envoy.response_side import ResponseSide
from extproc.envoy.wire import ext_proc_pb2 as wire
from extproc.exchange.exchange import DEADLINE_EXCEEDED, Exchange
from extproc.exchange.gateway import Gateway

# In streamed mode we can write only in answer to a chunk, and cannot end the response. So a stream past its
# deadline gets this long to carry our error event and end by itself, before we have Envoy reset it.
DEADLINE_GRACE_SECONDS = 5

_INTERNAL_ERROR = Refusal(500, "internal_error", "The gateway failed while admitting the request.")


class Stream:
    def __init__(self, gateway: Gateway, first: wire.ProcessingRequest) -> None:
        self._gateway = gateway
        self._modes = modes = read_modes(first)
        # Empty if the first message is Envoy's own reply, made before the request reached us.
        self._headers = headers = messages.read_headers(first.request_headers)
        method, target = headers.get(":method", ""), headers.get(":path", "")
        self._exchange = exchange = Exchange(gateway, method, target, headers, observing=modes.observing)
        self._request = RequestSide(gateway, exchange, modes)
        self._response = ResponseSide(gateway, exchange, modes)
        self._answered = False

    @property
    def cutoff(self) -> float | None:
        """The monotonic time at which `expire` is due."""
        deadline, watch = self._exchange.deadline, self._exchange.watch
        if deadline is None or (self._response.finished and (watch is None or watch.failure is None)):
            return None
        return deadline + (DEADLINE_GRACE_SECONDS if watch and self._modes.response == STREAMED else 0)

    def handle(self, message: wire.ProcessingRequest) -> Step:
        """The replies, or something that gives them once the request has been admitted."""
        kind = message.WhichOneof("request")
        try:
            if kind == "response_body":
                body = message.response_body
                step: Step = self._response.on_body(body.body, body.end_of_stream)
            else:
                step = self._handle_rare(kind, message)
        except Exception as error:
            step = self._stop(error)
        if self._modes.observing:
            return []
        return step if isinstance(step, list) else self._guard(step)

    async def handle_large_chunk(self, message: wire.ProcessingRequest) -> Step:
        """Like `handle`, for a response's chunk that would hold up other streams if read at once."""
        try:
            await self._response.read_ahead(message.response_body.body)
        except Exception as error:
            return self._stop(error)
        return self.handle(message)

    def on_replied(self) -> bool:
        """Any large reply has gone out. Says whether to close, which in full duplex would lose data."""
        if self._request.is_done_with_large_body:
            self._request.release()
        if self._answered or not self._response.finished:
            return self._answered
        watch = self._exchange.watch
        dropping = watch is not None and watch.failure is DEADLINE_EXCEEDED
        if dropping or DUPLEX in (self._modes.request, self._modes.response):
            self.settle()
            return False
        return True

    def expire(self) -> Replies:
        if self._response.finished and self._modes.response == DUPLEX:
            return []
        return self._response.interrupt() or self._stop(DEADLINE_EXCEEDED)

    def settle(self) -> None:
        self._request.release()
        self._exchange.settle()

    def _handle_rare(self, kind: str | None, message: wire.ProcessingRequest) -> Step:
        request = self._request
        if message.HasField("metadata_context") and (subset := messages.read_subset(message)) is not None:
            request.subset = subset
        if kind == "response_headers":
            head = message.response_headers
            served_by = messages.read_served_endpoint(message)
            return self._response.on_headers(messages.read_headers(head), head.end_of_stream, served_by)
        if kind == "response_trailers":
            return self._response.on_trailers()
        if kind == "request_headers":
            headers, self._headers = self._headers, {}
            return request.on_headers(headers, message.request_headers.end_of_stream)
        if not self._exchange.request.method:  # Envoy is set to skip the headers
            self._exchange.identify({})
        if kind == "request_body":
            return request.on_body(message.request_body.body, message.request_body.end_of_stream)
        return request.on_trailers() if kind == "request_trailers" else []

    async def _guard(self, waiting: Awaitable[Replies]) -> Replies:
        try:
            return await waiting
        except Exception as error:
            return self._stop(error)

    def _stop(self, error: Exception) -> Replies:
        """Answers the client directly. Once its response has begun, Envoy resets it instead."""
        exchange = self._exchange
        self._answered = True
        if isinstance(error, Answered):
            return [messages.immediate(200, exchange.reply_headers(), error.body, "answered")]
        if not isinstance(error, Refusal):
            self._gateway.faults.report("stream")
            if exchange.watch is not None or not exchange.steering:
                return []  # a closed stream makes Envoy carry on without us
            error = _INTERNAL_ERROR
        body = exchange.refuse(error)
        return [messages.immediate(error.status, exchange.reply_headers() | error.headers, body, error.code)]
