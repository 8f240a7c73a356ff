"""Reads Envoy's messages and builds our replies, which leave here already serialised."""

from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, Literal

from extproc.domain.values import Usage
from extproc.envoy.wire import ext_proc_pb2 as wire
from extproc.exchange.headers import DESTINATION, OWNED, POOL

Direction = Literal["request", "response"]
Part = Literal["headers", "body"]
Metadata = Mapping[str, Mapping[str, Any]]

LB_NAMESPACE = "envoy.lb"
USAGE_NAMESPACE = "llm"
DUPLEX_CHUNK_BYTES = 64 * 1024  # as Envoy advises

_MAX_TOKEN_CHUNK_BYTES = 2048
_SUBSET_NAMESPACE = "envoy.lb.subset_hint"
_ATTRIBUTES = "envoy.filters.http.ext_proc"
# protobuf copies a body three times to serialise it. One over this size is joined to its reply instead.
_SPLICED_BODY_BYTES = 64 * 1024
_BODY_FIELD_NUMBERS = (  # from the inside out
    wire.BodyMutation.BODY_FIELD_NUMBER,
    wire.CommonResponse.BODY_MUTATION_FIELD_NUMBER,
    wire.BodyResponse.RESPONSE_FIELD_NUMBER,  # which HeadersResponse shares
)
_LENGTH_DELIMITED = 2
_OVERWRITE = wire.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD


def read_headers(message: wire.HttpHeaders) -> dict[str, str]:
    headers: dict[str, str] = {}
    for header in message.headers.headers:
        name = header.key.lower()
        value = (header.raw_value or header.value).decode("utf-8", "replace")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


def is_response(message: wire.ProcessingRequest) -> bool:
    return message.WhichOneof("request") in ("response_headers", "response_body", "response_trailers")


def read_subset(message: wire.ProcessingRequest) -> frozenset[str] | None:
    """The addresses outside which the picker protocol forbids us to pick. None if it names none."""
    namespaces = message.metadata_context.filter_metadata
    key = f"{DESTINATION}-subset"
    if _SUBSET_NAMESPACE not in namespaces or key not in namespaces[_SUBSET_NAMESPACE].fields:
        return None
    hint = namespaces[_SUBSET_NAMESPACE].fields[key]
    entries = [entry.string_value for entry in hint.list_value.values] or hint.string_value.split(",")
    return frozenset(entry.strip() for entry in entries)


def read_served_endpoint(message: wire.ProcessingRequest) -> str:
    """From the picker protocol's metadata, or else from the attribute that Envoy Gateway can send."""
    for source, namespace, key in (
        (message.metadata_context.filter_metadata, LB_NAMESPACE, f"{DESTINATION}-served"),
        (message.attributes, _ATTRIBUTES, "upstream.address"),
    ):
        if namespace in source and key in source[namespace].fields:
            return str(source[namespace].fields[key].string_value)
    return ""


def read_attempts(message: wire.ProcessingRequest) -> int | None:
    """How many servers Envoy has tried, if it was set to say."""
    key = "upstream.request_attempt_count"
    if _ATTRIBUTES in message.attributes and key in message.attributes[_ATTRIBUTES].fields:
        return int(message.attributes[_ATTRIBUTES].fields[key].number_value) or None
    return None


def reply(
    direction: Direction,
    part: Part,
    *,
    setting: Mapping[str, str] | None = None,
    removing: Iterable[str] = (),
    body: bytes | None = None,
    metadata: Metadata | None = None,
    reroute: bool = False,
) -> bytes:
    """A body in a reply to headers replaces the whole body."""
    message = wire.ProcessingResponse()
    common = getattr(message, f"{direction}_{part}").response
    common.SetInParent()
    if setting:
        _set_headers(common.header_mutation, setting)
    if removing:
        common.header_mutation.remove_headers.extend(removing)
    if reroute:
        common.clear_route_cache = True
    if body is None:
        return _serialise(message, metadata)
    if part == "headers":
        common.status = wire.CommonResponse.CONTINUE_AND_REPLACE
    if len(body) > _SPLICED_BODY_BYTES:
        return b"".join((_serialise(message, metadata), _body_field_prefix(message, len(body)), body))
    common.body_mutation.body = body
    return _serialise(message, metadata)


def _body_field_prefix(message: wire.ProcessingResponse, size: int) -> bytes:
    """Tags and lengths that make what follows a reply's body, since a reader merges repeated messages."""
    kind = message.DESCRIPTOR.fields_by_name[message.WhichOneof("response") or ""]
    prefix = b""
    for number in (*_BODY_FIELD_NUMBERS, kind.number):
        prefix = bytes([number << 3 | _LENGTH_DELIMITED]) + _varint(len(prefix) + size) + prefix
    return prefix


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def replace_chunk(chunk: bytes) -> bytes:
    """The reply that replaces a chunk of the response. An edited stream needs one for every token."""
    if 0 < len(chunk) <= _MAX_TOKEN_CHUNK_BYTES:
        return _before_chunk(len(chunk)) + chunk
    return reply("response", "body", body=chunk)


@cache
def _before_chunk(length: int) -> bytes:
    """The chunk is that reply's last field, so all before it depends only on its length."""
    return reply("response", "body", body=bytes(length))[:-length]


def steer(
    part: Part, setting: Mapping[str, str], removing: tuple[str, ...], body: bytes | None = None
) -> bytes:
    """The reply that sends a request on, with its pick in the headers and in the load balancer's metadata."""
    build = _steer_without_body if body is None else _steer
    return build(part, tuple(setting.items()), removing, body)


def _steer(
    part: Part, setting: tuple[tuple[str, str], ...], removing: tuple[str, ...], body: bytes | None
) -> bytes:
    headers = dict(setting)
    destination = headers.get(DESTINATION)
    return reply(
        "request",
        part,
        setting=headers,
        removing=removing,
        body=body,
        metadata={LB_NAMESPACE: {DESTINATION: destination}} if destination else None,
        reroute=POOL in headers,  # the pool header selects the route
    )


# With no body, the same few replies go out again and again.
_steer_without_body = lru_cache(1024)(_steer)


def usage_metadata(usage: Usage, model: str, tenant: str) -> Metadata:
    """For Envoy's access log and rate limits."""
    counts = {"input_tokens": usage.input, "output_tokens": usage.output, "total_tokens": usage.total}
    return {USAGE_NAMESPACE: {**counts, "model": model, "tenant": tenant}}


def duplex_body(
    direction: Direction, body: bytes, end: bool, metadata: Metadata | None = None
) -> list[bytes]:
    replies = []
    for start in range(0, len(body) or 1, DUPLEX_CHUNK_BYTES):
        message = wire.ProcessingResponse()
        piece = getattr(message, f"{direction}_body").response.body_mutation.streamed_response
        piece.body = body[start : start + DUPLEX_CHUNK_BYTES]
        piece.end_of_stream = end and start + DUPLEX_CHUNK_BYTES >= len(body)
        replies.append(_serialise(message, None if start else metadata))
    return replies


def immediate(status: int, headers: Mapping[str, str], body: bytes, details: str) -> bytes:
    message = wire.ProcessingResponse()
    response = message.immediate_response
    response.status.code = status
    response.body = body
    response.details = details
    _set_headers(response.headers, {**headers, "content-type": "application/json"})
    return message.SerializeToString()


def _set_headers(mutation: wire.HeaderMutation, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        header = mutation.set_headers.add(append_action=_OVERWRITE).header
        header.key = name
        header.raw_value = value.encode()


def _serialise(message: wire.ProcessingResponse, metadata: Metadata | None) -> bytes:
    for namespace, values in (metadata or {}).items():
        fields = message.dynamic_metadata.fields[namespace].struct_value.fields
        for key, value in values.items():
            if isinstance(value, str):
                fields[key].string_value = value
            else:
                fields[key].number_value = value
    return message.SerializeToString()


STRIP_OWNED_HEADERS = reply("request", "headers", removing=OWNED)
REQUEST_BODY_UNCHANGED = reply("request", "body")
RESPONSE_BODY_UNCHANGED = reply("response", "body")
REQUEST_TRAILERS = wire.ProcessingResponse(request_trailers=wire.TrailersResponse()).SerializeToString()
RESPONSE_TRAILERS = wire.ProcessingResponse(response_trailers=wire.TrailersResponse()).SerializeToString()
