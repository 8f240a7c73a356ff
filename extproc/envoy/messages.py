"""Reads Envoy's messages and builds our replies, which leave here already serialised.

A reader merges messages that follow one another. So a reply is joined from up to three: its headers, its
metadata and its body.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, Literal

from extproc.domain.values import Usage
from extproc.envoy.wire import ext_proc_pb2 as wire
from extproc.exchange.headers import DESTINATION, OWNED, POOL

Direction = Literal["request", "response"]
Part = Literal["headers", "body"]

LB_NAMESPACE = "envoy.lb"
USAGE_NAMESPACE = "llm"
DUPLEX_CHUNK_BYTES = 64 * 1024  # as Envoy advises

_SUBSET_NAMESPACE = "envoy.lb.subset_hint"
_ATTRIBUTES = "envoy.filters.http.ext_proc"
_SERVED = f"{DESTINATION}-served"
_BODY_FIELD_NUMBERS = (  # from the inside out
    wire.BodyMutation.BODY_FIELD_NUMBER,
    wire.CommonResponse.BODY_MUTATION_FIELD_NUMBER,
    wire.BodyResponse.RESPONSE_FIELD_NUMBER,  # which HeadersResponse shares
)
_LENGTH_DELIMITED = 2
_OVERWRITE = wire.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD
_USES_OF_A_BLANK = 100

# A message, and the parts of it that are filled in.
_Fillable = tuple[wire.ProcessingResponse, list[Any]]


class _Blank:
    """A message to fill in and serialise, since building one costs far more than refilling it.

    protobuf frees a string that has been replaced only with its message. So it is built anew now and then.
    """

    def __init__(self, build: Callable[[], _Fillable]) -> None:
        self._build = build
        self._fillable = build()
        self._uses = 0

    def take(self) -> _Fillable:
        self._uses += 1
        if self._uses % _USES_OF_A_BLANK == 0:
            self._fillable = self._build()
        return self._fillable


def read_headers(message: wire.HttpHeaders) -> dict[str, str]:
    """By lower-case name, with repeated ones joined by commas."""
    pairs = [
        (header.key.lower(), (header.raw_value or header.value).decode("utf-8", "replace"))
        for header in message.headers.headers[:]  # a slice is quicker than protobuf's iterator
    ]
    headers = dict(pairs)
    if len(headers) < len(pairs):
        headers = {}
        for name, value in pairs:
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


def read_upstream(message: wire.ProcessingRequest) -> tuple[str, int | None]:
    """The server that answered, and how many Envoy tried, each only if Envoy was set to say.

    The server is in the picker protocol's metadata, or else in an attribute that Envoy Gateway can send.
    """
    served_by = ""
    attempts = None
    if attributes := message.attributes.get(_ATTRIBUTES):
        fields = attributes.fields
        if address := fields.get("upstream.address"):
            served_by = address.string_value
        if count := fields.get("upstream.request_attempt_count"):
            attempts = int(count.number_value) or None
    if message.HasField("metadata_context"):
        balancer = message.metadata_context.filter_metadata.get(LB_NAMESPACE)
        if balancer and (address := balancer.fields.get(_SERVED)):
            served_by = address.string_value
    return served_by, attempts


def reply(
    direction: Direction,
    part: Part,
    *,
    setting: Mapping[str, str] = {},
    removing: tuple[str, ...] = (),
    body: bytes | None = None,
    metadata: bytes = b"",
    reroute: bool = False,
) -> bytes:
    """A body in a reply to headers replaces the whole body."""
    replaces = body is not None and part == "headers"
    message, headers = _blank_reply(direction, part, tuple(setting), removing, reroute, replaces).take()
    for header, value in zip(headers, setting.values(), strict=True):
        header.raw_value = value.encode()
    start: bytes = message.SerializeToString() + metadata
    return start if body is None else _with_body(start, direction, part, body)


def _with_body(start: bytes, direction: Direction, part: Part, body: bytes) -> bytes:
    return b"".join((start, _before_body(direction, part, len(body)), body))


@lru_cache(256)
def _blank_reply(*shape: Any) -> _Blank:
    return _Blank(partial(_build_reply, *shape))


def _build_reply(
    direction: Direction,
    part: Part,
    setting: tuple[str, ...],
    removing: tuple[str, ...],
    reroute: bool,
    replaces: bool,
) -> _Fillable:
    message = wire.ProcessingResponse()
    common = getattr(message, f"{direction}_{part}").response
    common.SetInParent()
    common.clear_route_cache = reroute
    if replaces:
        common.status = wire.CommonResponse.CONTINUE_AND_REPLACE
    if removing:
        common.header_mutation.remove_headers.extend(removing)
    return message, [_add_header(common.header_mutation, name) for name in setting]


@lru_cache(2048)
def _before_body(direction: Direction, part: Part, size: int) -> bytes:
    """Tags and lengths that make what follows a reply's body. protobuf would copy it three times."""
    kind = wire.ProcessingResponse.DESCRIPTOR.fields_by_name[f"{direction}_{part}"]
    prefix = b""
    for number in (*_BODY_FIELD_NUMBERS, kind.number):
        prefix = bytes([number << 3 | _LENGTH_DELIMITED]) + _varint(len(prefix) + size) + prefix
    return prefix


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def replace_chunk(chunk: bytes) -> bytes:
    """The reply that replaces a chunk of the response. An edited stream needs one for every token."""
    return _before_body("response", "body", len(chunk)) + chunk


def steer(
    part: Part, setting: Mapping[str, str], removing: tuple[str, ...], body: bytes | None = None
) -> bytes:
    """The reply that sends a request on, with its pick in the headers and in the load balancer's metadata.

    Only the reply to a body can have a `body`.
    """
    start = _steering(part, tuple(setting.items()), removing)
    return start if body is None else _with_body(start, "request", part, body)


@lru_cache(1024)
def _steering(part: Part, headers: tuple[tuple[str, str], ...], removing: tuple[str, ...]) -> bytes:
    """In a small fleet, the same few go out again and again."""
    setting = dict(headers)
    metadata = b""
    if destination := setting.get(DESTINATION):
        message, [value] = _BLANK_DESTINATION.take()
        value.string_value = destination
        metadata = message.SerializeToString()
    reroute = POOL in setting  # the pool header selects the route
    return reply("request", part, setting=setting, removing=removing, metadata=metadata, reroute=reroute)


def usage_metadata(usage: Usage, model: str, tenant: str) -> bytes:
    """For Envoy's access log and rate limits."""
    message, [input_value, output_value, total_value, model_value, tenant_value] = _BLANK_USAGE.take()
    input_value.number_value = usage.input
    output_value.number_value = usage.output
    total_value.number_value = usage.input + usage.output
    model_value.string_value = model
    tenant_value.string_value = tenant
    return message.SerializeToString()


def _build_metadata(namespace: str, keys: Iterable[str]) -> _Fillable:
    message = wire.ProcessingResponse()
    fields = message.dynamic_metadata.fields[namespace].struct_value.fields
    return message, [fields[key] for key in keys]


def duplex_body(direction: Direction, body: bytes, end: bool, metadata: bytes = b"") -> list[bytes]:
    replies = []
    for start in range(0, len(body) or 1, DUPLEX_CHUNK_BYTES):
        message = wire.ProcessingResponse()
        piece = getattr(message, f"{direction}_body").response.body_mutation.streamed_response
        piece.body = body[start : start + DUPLEX_CHUNK_BYTES]
        piece.end_of_stream = end and start + DUPLEX_CHUNK_BYTES >= len(body)
        replies.append(message.SerializeToString())
    replies[0] += metadata
    return replies


def immediate(status: int, headers: Mapping[str, str], body: bytes, details: str) -> bytes:
    message = wire.ProcessingResponse()
    response = message.immediate_response
    response.status.code = status
    response.body = body
    response.details = details
    for name, value in {**headers, "content-type": "application/json"}.items():
        _add_header(response.headers, name).raw_value = value.encode()
    return message.SerializeToString()


def _add_header(mutation: wire.HeaderMutation, name: str) -> wire.HeaderValue:
    header = mutation.set_headers.add(append_action=_OVERWRITE).header
    header.key = name
    return header


_USAGE_KEYS = ("input_tokens", "output_tokens", "total_tokens", "model", "tenant")
_BLANK_DESTINATION = _Blank(partial(_build_metadata, LB_NAMESPACE, [DESTINATION]))
_BLANK_USAGE = _Blank(partial(_build_metadata, USAGE_NAMESPACE, _USAGE_KEYS))

STRIP_OWNED_HEADERS = reply("request", "headers", removing=OWNED)
REQUEST_BODY_UNCHANGED = reply("request", "body")
RESPONSE_BODY_UNCHANGED = reply("response", "body")
REQUEST_TRAILERS = wire.ProcessingResponse(request_trailers=wire.TrailersResponse()).SerializeToString()
RESPONSE_TRAILERS = wire.ProcessingResponse(response_trailers=wire.TrailersResponse()).SerializeToString()
