"""Envoy's own errors, which reach us as ordinary responses."""

from collections.abc import Mapping

from extproc.config.schema import Config
from extproc.domain.values import Refusal
from extproc.envoy.body_budget import too_large

_REFUSALS = {
    408: Refusal(408, "request_timeout", "The request took too long to arrive."),
    429: Refusal(429, "rate_limit_exceeded", "The gateway's rate limit is reached."),
    502: Refusal(502, "upstream_error", "The model server's reply was not valid HTTP."),
    503: Refusal(503, "upstream_unavailable", "The model server could not be reached, or hung up."),
    504: Refusal(504, "upstream_timeout", "The model server did not answer in time."),
}


def is_envoys_error(status: int, headers: Mapping[str, str], served_by: str) -> bool:
    """Servers name themselves or date their responses. Envoy does both only after its filters have run."""
    if status < 400 or "server" in headers or "date" in headers:
        return False
    return headers.get("content-type", "text/plain") == "text/plain" and (
        status in _REFUSALS or not served_by
    )


def as_refusal(status: int, config: Config) -> Refusal | None:
    """None for a status that Envoy gives only where the operator has set it to, such as 401."""
    return too_large(config) if status == 413 else _REFUSALS.get(status)
