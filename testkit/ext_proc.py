"""Speaks ext_proc to a sidecar directly, for what a real Envoy cannot be made to send."""

import grpc

from extproc.envoy.call import SERVICE
from extproc.envoy.wire import ext_proc_pb2 as wire


def message(**fields):
    return wire.ProcessingRequest(**fields).SerializeToString()


def headers(values):
    return {"headers": {"headers": [{"key": key, "raw_value": value} for key, value in values.items()]}}


CHAT_HEADERS = message(request_headers=headers({":method": b"POST", ":path": b"/v1/chat/completions"}))


def replies_to(sidecar, *messages):
    with grpc.insecure_channel(sidecar.grpc_address) as channel:
        process = channel.stream_stream(
            f"/{SERVICE}/Process", response_deserializer=wire.ProcessingResponse.FromString
        )
        return list(process(iter(messages)))
