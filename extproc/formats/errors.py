"""Errors of our own making, in the shape that OpenAI's SDKs expect."""

from typing import Any

from extproc.domain.values import Refusal

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_type(status: int) -> str:
    return "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kind = refusal.openai_type or error_type(refusal.status)
    return {"error": {"message": refusal.message, "type": kind, "code": refusal.code, "param": None}}


def error_for_any_sdk(refusal: Refusal) -> dict[str, Any]:
    """For when Envoy answered before we saw the path. Both OpenAI's and Anthropic's SDKs can read it."""
    return {"type": "error", **openai_error(refusal)}
