"""One log line for each request."""

from typing import Any

import structlog

from extproc.config import LiveConfig
from extproc.domain.values import Outcome
from extproc.formats.excerpts import without_credentials
from extproc.usage.outcome_fields import common_fields

log = structlog.get_logger()


def log_request(config: LiveConfig, outcome: Outcome) -> None:
    settings = config.current.log
    request = outcome.request
    if not settings.requests:
        return
    line: dict[str, Any] = {
        "request_id": request.id,
        **common_fields(request, outcome),
        "path": request.path,
        "operation": request.operation,
        "status": outcome.status,
        "response_id": outcome.response_id,
        "queued_seconds": round(outcome.queued, 4),
        "first_token_seconds": outcome.first_token and round(outcome.first_token, 4),
        "duration_seconds": round(outcome.duration, 4),
    }
    if settings.text:
        for name, body in (("request_body", outcome.prompt), ("response_body", outcome.reply)):
            line[name] = body and without_credentials(body.data).decode("utf-8", "replace")
    log.info("request", **line)
