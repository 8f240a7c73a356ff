"""One client's connection: bytes go through libnghttp2, and its events to the calls."""

import asyncio
from collections.abc import Callable
from typing import Any

import ngh2
import structlog

from extproc.config.tuning import MIB
from extproc.envoy.nghttp2.call import Nghttp2Call
from extproc.envoy.nghttp2.line import Line, wake

# A client that has been silent this long gets a ping, and as long again to answer.
KEEP_ALIVE_SECONDS = 30
STREAM_WINDOW_BYTES = 1 * MIB
MAX_STREAMS = 65536
WRITE_BYTES = 256 * 1024
# A read of this size has a hundred tokens, and more may lie behind it.
BACKLOG_BYTES = 32 * 1024

_MAX_WINDOW_BYTES = 2**31 - 1
_SETTINGS = {
    ngh2.Setting.INITIAL_WINDOW_SIZE: STREAM_WINDOW_BYTES,
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
}
# Envoy resets the stream of every client that leaves, which the default limits take for an attack.
_UNLIMITED_RATE = (2**40, 2**40)
_OPTIONS = ngh2.Configuration(
    auto_window_update=False, stream_reset_rate_limit=_UNLIMITED_RATE, glitch_rate_limit=_UNLIMITED_RATE
)
_NOT_GRPC = b"This port serves only gRPC, to Envoy's ext_proc filter and to health checks.\n"

log = structlog.get_logger()


class Connection(asyncio.Protocol):
    """Gives each new call, with its path, to `on_call`. It is in `connections` for as long as it is open."""

    def __init__(
        self, on_call: Callable[[bytes, Nghttp2Call], None], connections: set["Connection"], line: Line
    ) -> None:
        self._on_call = on_call
        self._connections = connections
        self._line = line
        self._loop = asyncio.get_running_loop()
        self._session = ngh2.Connection(ngh2.Role.SERVER, _OPTIONS)
        self._calls: dict[int, Nghttp2Call] = {}
        self._waiting_writers: list[asyncio.Future[None]] = []
        self._is_open = True
        self._is_paused = False
        self._is_flush_due = False
        self._has_said_go_away = False
        self._silent_checks = 0

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._keep_alive = self._loop.call_later(KEEP_ALIVE_SECONDS, self._check_alive)
        self._connections.add(self)
        self._session.initiate_connection(_SETTINGS)
        # Each stream has its own bound, and one that waits must not hold up the others.
        self._session.set_local_window_size(_MAX_WINDOW_BYTES)
        self._flush()

    def data_received(self, data: bytes) -> None:
        """All the replies to one read go out in one write."""
        self._silent_checks = 0
        if len(data) >= BACKLOG_BYTES:
            self._line.note_backlog()
        try:
            self._session.receive_data(data)
        except ngh2.NGH2Error as error:
            log.warning("closed a gRPC connection that does not speak HTTP/2 as expected", error=str(error))
            self.abort()
            return
        self._handle(self._session.events())
        self._flush()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self.flush_soon()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_open = False
        self._connections.discard(self)
        self._keep_alive.cancel()
        for call in self._calls.values():
            call.on_closed()
        self._calls.clear()
        self._wake_writers()

    def flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def after_next_flush(self) -> asyncio.Future[None]:
        """Done when more output may have left, or the connection is lost."""
        self._waiting_writers.append(self._loop.create_future())
        return self._waiting_writers[-1]

    def go_away(self) -> None:
        """This GOAWAY names no last stream, so the calls that are already on their way are still served."""
        if self._is_open and not self._has_said_go_away:
            self._has_said_go_away = True
            self._session.send_shutdown_notice()
            self._flush()

    def close(self) -> None:
        """Ends the connection once what has been written has left."""
        self._flush()
        self._is_open = False
        self._transport.close()

    def abort(self) -> None:
        self._is_open = False
        self._transport.abort()

    def _handle(self, events: list[ngh2.Event]) -> None:
        for event in events:
            if type(event) is ngh2.DataReceived:
                self._calls[event.stream_id].on_data(event.data, event.end_stream)
            elif type(event) is ngh2.RequestReceived:
                self._begin_call(event)
            elif type(event) is ngh2.TrailersReceived:
                self._calls[event.stream_id].on_data(b"", end=True)
            elif type(event) is ngh2.StreamClosed and (call := self._calls.pop(event.stream_id, None)):
                call.on_closed()
            elif type(event) is ngh2.ConnectionClosed:
                self._is_open = False
                self._transport.close()

    def _begin_call(self, request: ngh2.RequestReceived) -> None:
        call = self._calls[request.stream_id] = Nghttp2Call(
            self._session, request.stream_id, self, self._line
        )
        headers = dict(request.headers)
        if headers.get(b":method") == b"POST" and headers.get(b"content-type", b"").startswith(
            b"application/grpc"
        ):
            self._on_call(headers.get(b":path", b""), call)
        else:
            call.refuse_as_http(b"415", _NOT_GRPC)
        if request.end_stream:
            call.on_data(b"", end=True)

    def _wake_writers(self) -> None:
        for waiter in self._waiting_writers:
            wake(waiter)
        self._waiting_writers.clear()

    def _flush(self) -> None:
        self._is_flush_due = False
        session = self._session
        while self._is_open and not self._is_paused:
            data = session.data_to_send(WRITE_BYTES)
            if data:
                self._transport.write(data)
            self._handle(session.events())
            if len(data) < WRITE_BYTES:
                break
        if self._waiting_writers:
            self._wake_writers()

    def _check_alive(self) -> None:
        """Finds an Envoy that vanished without closing, whose requests would otherwise stay in flight."""
        self._silent_checks += 1
        if self._silent_checks > 2 or not self._is_open:
            self.abort()
            return
        if self._silent_checks == 2:
            self._session.ping()
            self._flush()
        self._keep_alive = self._loop.call_later(KEEP_ALIVE_SECONDS, self._check_alive)
