"""The gRPC port: ext_proc and health, on the transport that the config names."""

import asyncio
from importlib.util import find_spec

from extproc.config.schema import Config
from extproc.domain.address import join_address, split_address
from extproc.envoy.call import SERVICE, Call, Serve, Transport

# The names that the endpoint picker protocol asks for, and the server as a whole.
READINESS_SERVICES = ("", "readiness", SERVICE)


class ProcessorServer:
    """Hands each of Envoy's calls to `serve`, and reports health."""

    def __init__(self, serve: Serve, config: Config) -> None:
        self.open_streams = 0
        self._serve = serve
        self._address = config.grpc_listen
        self._transport = _build_transport(self._process, config)

    async def start(self) -> str:
        """Gives the address that was bound. Raises OSError if it cannot be."""
        host, port = split_address(self._address)
        await self._transport.set_health("liveness", True)
        await self.set_ready(False)
        return join_address(host, await self._transport.start(host, port))

    async def set_ready(self, ready: bool) -> None:
        for service in READINESS_SERVICES:
            await self._transport.set_health(service, ready)

    async def measure_wait(self) -> float:
        return await self._transport.measure_wait()

    async def begin_drain(self) -> float:
        """Gives the seconds that Envoy needs to leave its connections, if it has another replica."""
        await self.set_ready(False)
        return self._transport.hand_over()

    async def stop(self) -> None:
        """Cancels the streams that are left, and waits until each has settled."""
        await self._transport.stop()
        while self.open_streams:
            await asyncio.sleep(0.01)

    async def _process(self, call: Call) -> None:
        self.open_streams += 1
        try:
            await self._serve(call)
        finally:
            self.open_streams -= 1


def require_transport(config: Config) -> None:
    """Raises OSError if the transport's package is not installed."""
    if config.grpc.transport == "nghttp2" and find_spec("ngh2") is None:
        raise OSError("`grpc.transport: nghttp2` needs its extra: pip install 'llm-extproc[nghttp2]'")


def _build_transport(serve: Serve, config: Config) -> Transport:
    """Imports only the one that is used: grpcio alone takes megabytes, and starts threads."""
    require_transport(config)
    if config.grpc.transport == "nghttp2":
        from extproc.envoy.nghttp2.server import Nghttp2Server

        return Nghttp2Server(serve, config.tls)
    from extproc.envoy.grpcio_server import GrpcioServer

    return GrpcioServer(serve, config.tls, config.connection_age_seconds)
