"""How Envoy sends each body, as the stream's first message tells us."""

from typing import NamedTuple

from extproc.envoy.wire import ext_proc_pb2 as wire

NONE = wire.NONE
STREAMED = wire.STREAMED
BUFFERED = wire.BUFFERED
PARTIAL = wire.BUFFERED_PARTIAL
DUPLEX = wire.FULL_DUPLEX_STREAMED


class Modes(NamedTuple):
    request: int
    response: int
    observing: bool = False  # Envoy sends copies and reads no reply

    @property
    def shows_whole_response(self) -> bool:
        return self.response in (STREAMED, BUFFERED, DUPLEX)


def read_modes(first: wire.ProcessingRequest) -> Modes:
    if first.observability_mode:
        return Modes(STREAMED, STREAMED, observing=True)
    if first.HasField("protocol_config"):
        return Modes(first.protocol_config.request_body_mode, first.protocol_config.response_body_mode)
    return Modes(BUFFERED, STREAMED)  # a proxy too old to say: assume what we ship
