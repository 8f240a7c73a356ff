"""The default transport: grpcio's server."""

import os
import time
from typing import TYPE_CHECKING, Any

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc.config.tuning import MIB, Tls
from extproc.domain.address import join_address
from extproc.envoy.call import SERVICE, Serve
from extproc.envoy.grpcio_call import PublicCall

if TYPE_CHECKING:
    from extproc.envoy.grpcio_batched_call import Acceptor

# The versions whose internals `grpcio_batched_call` has been tested against.
TESTED_GRPCIO = ("1.86.",)
MAX_AGE_JITTER = 1.1  # grpcio gives each connection up to a tenth more

GRPC_OPTIONS = (
    # Envoy's buffer bounds a message. A lower limit here would turn our 413 into its 500.
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),
    # A burst of new streams must queue, not be cancelled.
    ("grpc.server.max_pending_requests", 65536),
    ("grpc.server.max_pending_requests_hard_limit", 65536),
    # A long prompt in few frames and few reads, inside a window that needs no probing.
    ("grpc.http2.max_frame_size", 4 * MIB),
    ("grpc.http2.lookahead_bytes", 1 * MIB),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.experimental.tcp_read_chunk_size", MIB // 4),
    ("grpc.experimental.tcp_min_read_chunk_size", MIB // 4),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds an Envoy that vanished without closing, whose requests would otherwise stay in flight.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.enable_channelz", 0),
)

log = structlog.get_logger()


class GrpcioServer:
    def __init__(self, serve: Serve, tls: Tls, max_connection_age_seconds: float | None) -> None:
        self._serve = serve
        self._tls = tls
        self._max_connection_age_seconds = max_connection_age_seconds
        self._server = grpc.aio.server(options=(*GRPC_OPTIONS, _stack_option(max_connection_age_seconds)))
        self._health = health.aio.HealthServicer()
        process: Any = grpc.stream_stream_rpc_method_handler(self._process)
        self._server.add_registered_method_handlers(SERVICE, {"Process": process})
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._acceptor = _build_acceptor(self._server, serve)

    async def start(self, host: str, port: int) -> int:
        address = join_address(host, port)
        try:
            if self._tls.enabled:
                port = self._server.add_secure_port(address, _credentials(self._tls))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(
                f"cannot listen for gRPC on {address}: it is in use, or not this machine's"
            ) from None
        await self._server.start()
        if self._acceptor:
            self._acceptor.start()
        return port

    async def set_health(self, service: str, is_serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        await self._health.set(service, status.SERVING if is_serving else status.NOT_SERVING)

    async def measure_wait(self) -> float:
        started_at = time.monotonic()
        if self._acceptor:
            await self._acceptor.wait_in_line()
        return time.monotonic() - started_at

    def hand_over(self) -> float:
        """grpcio sends GOAWAY on demand only as it stops taking calls. Connections move on as they age."""
        return (self._max_connection_age_seconds or 0) * MAX_AGE_JITTER

    async def stop(self) -> None:
        if self._acceptor:
            self._acceptor.stop_accepting()
        await self._server.stop(grace=0.2)
        if self._acceptor:
            self._acceptor.cancel_calls()

    async def _process(self, _requests: object, context: Any) -> None:
        await self._serve(PublicCall(context))


def _stack_option(max_connection_age_seconds: float | None) -> tuple[str, int]:
    """The minimal stack is the cheaper, and lacks the filter that ages connections."""
    if max_connection_age_seconds is None:
        return "grpc.minimal_stack", 1
    return "grpc.max_connection_age_ms", round(max_connection_age_seconds * 1000)


def _build_acceptor(server: grpc.aio.Server, serve: Serve) -> "Acceptor | None":
    """None, which leaves every call to the public API, on an untested grpcio or with EXTPROC_PLAIN_GRPC."""
    if os.environ.get("EXTPROC_PLAIN_GRPC") == "1" or not grpc.__version__.startswith(TESTED_GRPCIO):
        return None
    try:
        from extproc.envoy.grpcio_batched_call import Acceptor
    except ImportError as error:
        log.warning("grpcio's internals have changed, so its slower public API is used", error=str(error))
        return None
    return Acceptor(server, serve)


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    from extproc.envoy.tls import Certificate  # cryptography is slow to import

    certificate = Certificate(tls)

    def before_each_handshake() -> grpc.ServerCertificateConfiguration | None:
        return grpc.ssl_server_certificate_configuration([certificate.pair]) if certificate.reload() else None

    initial = grpc.ssl_server_certificate_configuration([certificate.pair])
    return grpc.dynamic_ssl_server_credentials(initial, before_each_handshake)  # type: ignore[arg-type]
