"""The gRPC server: ext_proc and health."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc.config.schema import MIB, Tls
from extproc.domain.address import join_address, split_address
from extproc.envoy.call import Call
from extproc.envoy.grpcio_call import choose_call_class

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
# The names that the endpoint picker protocol asks for, and the server as a whole.
READINESS_SERVICES = ("", "readiness", SERVICE)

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
    ("grpc.minimal_stack", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds an Envoy that vanished without closing, whose requests would otherwise stay in flight.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.enable_channelz", 0),
)


class ProcessorServer:
    """Hands each of Envoy's calls to `serve`, and reports health."""

    def __init__(self, serve: Callable[[Call], Awaitable[None]]) -> None:
        self.open_streams = 0
        self._serve = serve
        self._call_class = choose_call_class()
        self._server = grpc.aio.server(options=GRPC_OPTIONS)
        self._health = health.aio.HealthServicer()
        process: Any = grpc.stream_stream_rpc_method_handler(self._process)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, {"Process": process})]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    async def start(self, address: str, tls: Tls) -> str:
        """Gives the address that was bound. Raises OSError if it cannot be."""
        host, port = split_address(address)
        try:
            if tls.self_signed or tls.cert_file:
                from extproc.envoy.tls import server_credentials  # cryptography is slow to import

                port = self._server.add_secure_port(join_address(host, port), server_credentials(tls))
            else:
                port = self._server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise OSError(
                f"cannot listen for gRPC on {address}: it is in use, or not this machine's"
            ) from None
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self._server.start()
        return join_address(host, port)

    async def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for service in READINESS_SERVICES:
            await self._health.set(service, status.SERVING if ready else status.NOT_SERVING)

    async def stop(self) -> None:
        """Cancels the streams that are left, and waits until each has settled."""
        await self._server.stop(grace=0.2)
        while self.open_streams:
            await asyncio.sleep(0.01)

    async def _process(self, _requests: object, context: Any) -> None:
        self.open_streams += 1
        try:
            await self._serve(self._call_class(context))
        finally:
            self.open_streams -= 1
