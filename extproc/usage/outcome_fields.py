"""The JSON fields that a request's log line and its record share, so that a new one shows in both."""

from typing import Any

from extproc.domain.values import Outcome, Request


def common_fields(request: Request, outcome: Outcome | None) -> dict[str, Any]:
    """Without an outcome, the request is still open, and what only its end can tell is null."""
    return {
        "client_request_id": request.client_request_id,
        "method": request.method,
        "tenant": request.tenant,
        "key_name": request.key_name,
        "requested_model": request.model,
        "model": outcome.model if outcome else request.served_model,
        "fallback_reason": request.fallback_reason,
        "wait_reason": outcome and outcome.wait_reason,
        "stream": request.stream,
        "batch": request.batch,
        "parameters": request.parameters,
        "outcome": outcome.result if outcome else "open",
        "error_code": outcome and outcome.error_code,
        "pool": outcome and outcome.pool,
        "endpoint": outcome and outcome.endpoint,
        "finish_reasons": outcome and outcome.finish_reasons,
        "usage": outcome and outcome.usage,
        "cost_nanos": outcome and outcome.cost,
    }
