"""One log line for each request."""

from typing import Any

import structlog

from extproc.config import LiveConfig
from extproc.domain.values import Outcome
from extproc.formats.excerpts import without_credentials

log = structlog.get_logger()


def log_request(config: LiveConfig, outcome: Outcome) -> None:
    settings, request = config.current.log, outcome.request
    if not settings.requests:
        return
    line: dict[str, Any] = {
        "request_id": request.id,
        "client_request_id": request.client_request_id,
        "method": request.method,
        "path": request.path,
        "operation": request.operation,
        "tenant": request.tenant,
        "key_name": request.key_name,
        "requested_model": request.model,
        "model": outcome.model,
        "stream": request.stream,
        "batch": request.batch,
        "parameters": request.parameters,
        "pool": outcome.pool,
        "endpoint": outcome.endpoint,
        "status": outcome.status,
        "outcome": outcome.result,
        "error_code": outcome.error_code,
        "response_id": outcome.response_id,
        "finish_reasons": outcome.finish_reasons,
        "usage": outcome.usage,
        "cost_nanos": outcome.cost,
        "queued_seconds": round(outcome.queued, 4),
        "first_token_seconds": outcome.first_token and round(outcome.first_token, 4),
        "duration_seconds": round(outcome.duration, 4),
    }
    if settings.text:
        for name, body in (("request_body", outcome.prompt), ("response_body", outcome.reply)):
            line[name] = body and without_credentials(body.data).decode("utf-8", "replace")
    log.info("request", **line)
