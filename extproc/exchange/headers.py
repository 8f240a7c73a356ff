"""The header names in the contract."""

from collections.abc import Mapping
from urllib.parse import quote

DESTINATION = "x-gateway-destination-endpoint"
POOL = "x-extproc-pool"
TENANT = "x-extproc-tenant"
# Ours to set: a client's own copy never survives.
OWNED = (DESTINATION, POOL, TENANT)
PREFILLER = "x-prefiller-host-port"  # for llm-d's helper
RANK = "x-data-parallel-rank"
CREDENTIALS = ("authorization", "x-api-key", "api-key")

REQUEST_ID = "x-request-id"
ANTHROPIC_REQUEST_ID = "request-id"
# Envoy replaces a client's `x-request-id`, so it is told to copy it here first. OpenAI's API has this too.
CLIENT_REQUEST_ID = "x-client-request-id"
MODEL = "x-extproc-model"
FALLBACK = "x-extproc-fallback"
ENDPOINT = "x-extproc-endpoint"
WENT_INTO_RESPONSE_HEADERS = "x-went-into-resp-headers"

_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


def header_text(value: str) -> str:
    """Percent-encodes all but printable ASCII, so that a name cannot break or add a header."""
    return value if value.isascii() and value.isprintable() else quote(value, safe=_PRINTABLE)


def content_length(headers: Mapping[str, str]) -> int | None:
    length = headers.get("content-length", "")
    return int(length) if length.isdecimal() and len(length) < 20 else None
