"""gRPC's health service."""

import asyncio

from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from extproc.envoy.nghttp2.call import Nghttp2Call
from extproc.envoy.nghttp2.framing import Status

_SERVING = HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString()
_NOT_SERVING = HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING).SerializeToString()
_UNKNOWN = HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN).SerializeToString()
WATCH_SECONDS = 0.1


class HealthService:
    def __init__(self) -> None:
        self._replies: dict[str, bytes] = {}

    def set(self, service: str, is_serving: bool) -> None:
        self._replies[service] = _SERVING if is_serving else _NOT_SERVING

    async def check(self, call: Nghttp2Call) -> None:
        service = await _read_service(call)
        if service in self._replies:
            await call.close([self._replies[service]])
        else:
            call.end(Status.NOT_FOUND, "No such service.")

    async def watch(self, call: Nghttp2Call) -> None:
        service = await _read_service(call)
        last = None
        while service is not None and call.is_sending:
            if (reply := self._replies.get(service, _UNKNOWN)) != last:
                await call.write([reply])
                last = reply
            await asyncio.sleep(WATCH_SECONDS)


async def _read_service(call: Nghttp2Call) -> str | None:
    """None, having ended the call, if its message is no health check."""
    try:
        return HealthCheckRequest.FromString(await call.read() or b"").service
    except DecodeError:
        call.end(Status.INTERNAL, "The message is not a HealthCheckRequest.")
        return None
