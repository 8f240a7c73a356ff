"""A recorded exchange as its reader sees it. Entries never change, so this may run on a thread."""

import json
from typing import Any

from extproc.formats.excerpts import without_credentials, without_media
from extproc.formats.reassembly import reassemble
from extproc.usage.recorder import Entry, Excerpt

Record = dict[str, Any]
BODY_FIELDS = ("request", "response", "error")


def to_record(entry: Entry, with_bodies: bool) -> Record:
    request, outcome = entry.request, entry.outcome
    record: Record = {
        "id": request.id,
        "client_request_id": request.client_request_id,
        "model": entry.model,
        "requested_model": request.model,
        "method": request.method,
        "url": request.path,
        "timestamp": int(request.received_at),
        "user_agent": request.user_agent,
        "tenant": request.tenant,
        "key_name": request.key_name,
        "stream": request.stream,
        "batch": request.batch,
        "parameters": request.parameters,
        "request_bytes": request.body_bytes,
        "outcome": outcome.result if outcome else "open",
        "status_code": outcome and outcome.status,
        "error_type": outcome and outcome.error_type,
        "error_code": outcome and outcome.error_code,
        "pool": outcome and outcome.pool,
        "endpoint": outcome and outcome.endpoint,
        "pick": outcome and outcome.pick,
        "usage": outcome and outcome.usage,
        "cost_nanos": outcome and outcome.cost,
        "finish_reasons": outcome and outcome.finish_reasons,
        "timings": {
            "received_at": request.received_at,
            "queued_seconds": outcome and outcome.queued,
            "first_token_seconds": outcome and outcome.first_token,
            "duration_seconds": outcome and outcome.duration,
        },
    }
    if with_bodies and entry.prompt:
        record["request"], record["request_truncated"] = _show(entry.prompt, entry.prompt.data)
    if with_bodies and entry.reply and outcome:
        data = entry.reply.data
        if entry.reply.is_event_stream and (whole := reassemble(data, request.dialect, outcome.usage)):
            # A tool call's arguments came in pieces, and only now have keys to be known by.
            data = without_credentials(
                json.dumps(whole, ensure_ascii=False).encode(errors="backslashreplace")
            )
        text, record["response_truncated"] = _show(entry.reply, data)
        record |= {"error" if outcome.status >= 400 else "response": text, "response_bytes": entry.reply.size}
    return record


def _show(body: Excerpt, data: bytes) -> tuple[str, bool]:
    """The text, and whether any of it is missing."""
    shown = without_media(data, len(data))
    return shown.decode(errors="replace"), body.is_cut or len(shown) < len(data)
