"""What the end of a request says about its server."""

from enum import Enum

from extproc.domain.values import Outcome


class Verdict(Enum):
    """The values travel between replicas."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"  # it answered with a server error
    BROKE = "broke"  # it could not be reached, or cut its reply short
    TIMED_OUT = "timed_out"  # it was silent for longer than the config allows
    ABORTED = "aborted"  # it reset the stream or the client left, which Envoy shows alike
    BUSY = "busy"  # it answered 429
    UNAVAILABLE = "unavailable"  # it answered 503, as engines do both when full and when broken
    PASSED_OVER = "passed_over"  # Envoy retried elsewhere, and does not say why
    SKIPPED = "skipped"  # Envoy never tried it
    REFUSED = "refused"  # an error that says nothing against it
    UNKNOWN = "unknown"


FAILURES = frozenset(
    (Verdict.FAILED, Verdict.BROKE, Verdict.TIMED_OUT, Verdict.BUSY, Verdict.UNAVAILABLE, Verdict.PASSED_OVER)
)
# The client got no whole reply, of any status.
BREAKS = frozenset((Verdict.BROKE, Verdict.TIMED_OUT, Verdict.ABORTED))
# Unless a first token shows otherwise, the server has not cached the prompt.
PROMPT_UNREAD = FAILURES - {Verdict.TIMED_OUT} | {Verdict.SKIPPED, Verdict.REFUSED}

_BY_GATEWAY_ERROR = {
    "stream_truncated": Verdict.BROKE,
    "upstream_unavailable": Verdict.BROKE,
    "first_token_timeout": Verdict.TIMED_OUT,
    "deadline_exceeded": Verdict.ABORTED,
    "wrong_endpoint": Verdict.UNKNOWN,
    "no_ready_prefiller": Verdict.REFUSED,
    "prefill_expired": Verdict.REFUSED,
    "internal_error": Verdict.UNKNOWN,
    "unusable_body_mode": Verdict.UNKNOWN,
}


def verdict_of(outcome: Outcome) -> Verdict:
    if outcome.result == "ok":
        return Verdict.SUCCEEDED
    if outcome.result == "aborted":
        return Verdict.ABORTED
    if outcome.result == "rejected":  # by us or by Envoy
        return Verdict.REFUSED
    if outcome.error_code in _BY_GATEWAY_ERROR:
        return _BY_GATEWAY_ERROR[outcome.error_code]
    # A stream that has begun can give the status only as the code of an error event.
    status = outcome.error_code if outcome.status < 400 else str(outcome.status)
    if status == "429":
        return Verdict.BUSY
    if status == "503":
        return Verdict.UNAVAILABLE
    return Verdict.FAILED if outcome.result == "server_error" else Verdict.REFUSED


def without_blame(verdict: Verdict) -> Verdict:
    """The verdict for a request that no other server could have taken, so that none can be compared."""
    if verdict not in FAILURES:
        return verdict
    return Verdict.ABORTED if verdict in BREAKS else Verdict.REFUSED
