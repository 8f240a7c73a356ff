"""How Envoy sends each body, as the stream's first message tells us."""

from msgspec import Struct

from extproc.envoy.wire import ext_proc_pb2 as wire

NONE = wire.NONE
STREAMED = wire.STREAMED
BUFFERED = wire.BUFFERED
PARTIAL = wire.BUFFERED_PARTIAL
DUPLEX = wire.FULL_DUPLEX_STREAMED


class BodyModes(Struct, frozen=True):
    request: int
    response: int


def read_body_modes(first: wire.ProcessingRequest, assume_full_duplex: bool) -> BodyModes:
    if first.observability_mode:
        return BodyModes(STREAMED, STREAMED)
    if first.HasField("protocol_config"):
        told = first.protocol_config
        return BodyModes(told.request_body_mode, told.response_body_mode)
    # The proxy does not say. The picker protocol prescribes full duplex, and the chart's policies the other.
    return BodyModes(DUPLEX, DUPLEX) if assume_full_duplex else BodyModes(BUFFERED, STREAMED)
