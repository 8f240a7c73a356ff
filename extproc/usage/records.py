"""A recorded exchange as its reader sees it. Entries never change, so this may run on a thread."""

import json
import time
from typing import Any

from extproc.domain.values import OpenState, Outcome
from extproc.formats.apis import DIALECTS
from extproc.formats.excerpts import without_credentials, without_media
from extproc.formats.reassembly import reassemble
from extproc.usage.outcome_fields import common_fields
from extproc.usage.recorder import Excerpt, RecordedExchange

Record = dict[str, Any]
BODY_FIELDS = ("request", "response", "error")
_WHEREABOUTS = ("pick", "pool", "endpoint", "wait_reason")


def to_record(entry: RecordedExchange, with_bodies: bool, state: OpenState | None = None) -> Record:
    """`state` is for a request that is still open."""
    request = state.request if state else entry.request
    outcome = entry.outcome
    record: Record = {
        "id": request.id,
        **common_fields(request, outcome),
        "url": request.path,
        "timestamp": int(request.received_at),
        "user_agent": request.user_agent,
        "request_bytes": request.body_bytes,
        "status_code": outcome and outcome.status,
        "error_type": outcome and outcome.error_type,
        **_whereabouts(outcome or state),
        "timings": {
            "received_at": request.received_at,
            "open_seconds": None if outcome else time.time() - request.received_at,
            "queued_seconds": outcome and outcome.queued,
            "first_token_seconds": outcome and outcome.first_token,
            "duration_seconds": outcome and outcome.duration,
        },
    }
    if with_bodies and entry.prompt:
        record["request"], record["request_truncated"] = _show(entry.prompt, entry.prompt.data)
    if with_bodies and entry.reply and outcome:
        data = entry.reply.data
        if entry.reply.is_event_stream and (
            whole := reassemble(data, DIALECTS[request.dialect], outcome.usage)
        ):
            # A tool call's arguments came in pieces, and only now have keys to be known by.
            data = without_credentials(
                json.dumps(whole, ensure_ascii=False).encode(errors="backslashreplace")
            )
        text, record["response_truncated"] = _show(entry.reply, data)
        record |= {"error" if outcome.status >= 400 else "response": text, "response_bytes": entry.reply.size}
    return record


def _whereabouts(known: Outcome | OpenState | None) -> Record:
    fields = {name: known and getattr(known, name) for name in _WHEREABOUTS}
    return fields | {"pod_names": known and _pod_names(known)}


def _pod_names(known: Outcome | OpenState) -> dict[str, str]:
    """Of the endpoints that the record shows."""
    addresses = [known.endpoint]
    if pick := known.pick:
        addresses += [candidate.endpoint for candidate in pick.candidates]
        addresses += [pick.split.prefiller] if pick.split else []
    return {address: known.pod_names[address] for address in addresses if address in known.pod_names}


def _show(body: Excerpt, data: bytes) -> tuple[str, bool]:
    """The text, and whether any of it is missing."""
    shown = without_media(data, len(data))
    return shown.decode(errors="replace"), body.is_cut or len(shown) < len(data)
