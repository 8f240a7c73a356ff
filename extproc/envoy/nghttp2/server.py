"""Listens, and runs a task for each call."""

import asyncio
import ssl
import tempfile
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from extproc.config.tuning import Tls
from extproc.domain.address import join_address
from extproc.envoy.call import SERVICE, Serve
from extproc.envoy.nghttp2.call import Nghttp2Call
from extproc.envoy.nghttp2.connection import Connection
from extproc.envoy.nghttp2.framing import Status
from extproc.envoy.nghttp2.health import HealthService
from extproc.envoy.nghttp2.line import Line

if TYPE_CHECKING:
    from extproc.envoy.tls import KeyAndChain

# A client that reconnects may reach this replica again, until its Service has dropped it.
GO_AWAY_AGAIN_SECONDS = 1

Method = Callable[[Nghttp2Call], Awaitable[None]]


class Nghttp2Server:
    def __init__(self, serve: Serve, tls: Tls) -> None:
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._health = HealthService()
        self._line = Line()
        self._methods: dict[bytes, Method] = {
            f"/{SERVICE}/Process".encode(): serve,
            b"/grpc.health.v1.Health/Check": self._health.check,
            b"/grpc.health.v1.Health/Watch": self._health.watch,
        }
        self._listener: asyncio.Server | None = None
        self._connections: set[Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, host: str, port: int) -> int:
        context = _reloading_context(self._tls) if self._tls.enabled else None
        # No host is every address of both families; asyncio would make `::` IPv6 alone.
        bound = None if host == "::" and port else host
        try:
            self._listener = await self._loop.create_server(self.connect, bound, port, ssl=context)
        except OSError as error:
            address = join_address(host, port)
            raise OSError(f"cannot listen for gRPC on {address}: {error.strerror or error}") from None
        return int(self._listener.sockets[0].getsockname()[1])

    def connect(self) -> Connection:
        return Connection(self._begin_call, self._connections, self._line)

    async def set_health(self, service: str, is_serving: bool) -> None:
        self._health.set(service, is_serving)

    async def measure_wait(self) -> float:
        return self._line.longest_wait()

    def hand_over(self) -> float:
        for connection in list(self._connections):
            connection.go_away()
        self._loop.call_later(GO_AWAY_AGAIN_SECONDS, self.hand_over)
        return 0

    async def stop(self) -> None:
        if self._listener:
            self._listener.close()
        for connection in list(self._connections):
            connection.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _begin_call(self, path: bytes, call: Nghttp2Call) -> None:
        if method := self._methods.get(path):
            self._tasks.add(self._loop.create_task(self._run(method, call)))
        else:
            call.end(Status.UNIMPLEMENTED, "This port serves only ext_proc and health checks.")

    async def _run(self, method: Method, call: Nghttp2Call) -> None:
        try:
            await method(call)
        finally:
            self._tasks.discard(asyncio.current_task())
            call.end(Status.INTERNAL)  # unless the method has ended it


def _reloading_context(tls: Tls) -> ssl.SSLContext:
    """Looks for a new certificate in each handshake, whether or not the client names a server."""
    from extproc.envoy.tls import Certificate  # cryptography is slow to import

    certificate = Certificate(tls)
    current = _context_for(certificate.pair)

    def use_current(connection: ssl.SSLObject, _name: str | None, _context: ssl.SSLContext) -> None:
        nonlocal current
        if certificate.reload():
            current = _context_for(certificate.pair)
        connection.context = current

    listening = _context_for(certificate.pair)
    listening.sni_callback = use_current
    return listening


def _context_for(pair: "KeyAndChain") -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2"])
    with tempfile.NamedTemporaryFile(buffering=0) as pem:  # ssl reads only files; only we can read this one
        pem.write(b"\n".join(pair))
        context.load_cert_chain(pem.name)
    return context
