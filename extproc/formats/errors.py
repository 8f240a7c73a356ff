"""Errors of our own making, in the shape that the caller's SDK expects."""

from typing import Any

import msgspec

from extproc.domain.values import Dialect, Refusal

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_type(status: int, dialect: Dialect | None = "chat") -> str:
    if status >= 500:
        return "api_error" if dialect == "messages" else "server_error"
    if status in (404, 413) and dialect != "messages":
        return "invalid_request_error"
    return _TYPES.get(status, "invalid_request_error")


def error_object(refusal: Refusal, dialect: Dialect | None = "chat") -> dict[str, Any]:
    """With no dialect, which is when Envoy answered before we saw the path, both SDKs can read it."""
    error = {"message": refusal.message, "type": error_type(refusal.status, dialect), "code": refusal.code}
    if dialect == "messages":
        return {"type": "error", "error": error}
    openai = {"error": {**error, "param": None}}
    return openai if dialect else {"type": "error", **openai}


def error_body(refusal: Refusal, dialect: Dialect | None = "chat") -> bytes:
    return msgspec.json.encode(error_object(refusal, dialect))
