"""How a request stands with a limit, and what its client is told."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from extproc.domain.limits import CounterReading, LimitCharge
from extproc.domain.values import LIMIT_OVERRUN, Refusal
from extproc.usage.limits.scopes import LimitScope

# The code of a refusal that no wait can mend.
NEVER_FITS = "request_exceeds_limit"
# Some clients sleep for as long as `Retry-After` says, even for days. Past this, they are told to give up.
LONGEST_RETRY_SECONDS = 60
# OpenAI's error type for a spent budget. Codex ignores `x-should-retry`, and gives up only on this.
QUOTA_SPENT = "insufficient_quota"


class LimitCheck(NamedTuple):
    """How one request stands with one enforced limit."""

    scope: LimitScope
    size: int
    charge: LimitCharge
    reading: CounterReading
    reset_seconds: int  # until the window ends

    @property
    def room(self) -> int:
        return self.size - self.reading.used - self.reading.held

    @property
    def wait_seconds(self) -> float:
        """How long until a retry may succeed: 0 if the request fits now, infinite if it never will."""
        need = self.charge.need
        if not need or need <= self.room:
            return 0
        if need > self.size:
            return math.inf
        # Open requests mostly use less than they hold, so there may be room well before the window ends.
        is_only_held = self.scope.kind != "requests" and self.reading.used + need <= self.size
        return 1 if is_only_held else self.reset_seconds


def rate_limit_headers(checks: Sequence[LimitCheck], *, admitted: bool) -> dict[str, str]:
    """OpenAI's headers, for the limit of each kind that has least room."""
    headers = {}
    for check in sorted(checks, key=lambda each: each.room, reverse=True):
        kind = check.scope.kind
        if kind in ("requests", "tokens"):
            remaining = check.room - check.charge.amount if admitted else check.room
            headers[f"x-ratelimit-limit-{kind}"] = str(check.size)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, remaining))
            headers[f"x-ratelimit-reset-{kind}"] = _duration(check.reset_seconds)
    return headers


def refusal_for(check: LimitCheck, headers: dict[str, str], currency: str) -> Refusal:
    """The 429 for a check that failed."""
    limit = _describe(check.scope, check.size, currency)
    if check.wait_seconds == math.inf:
        need = _amount(check.scope, check.charge.need, currency)
        advice = " Shorten the prompt or lower `max_tokens`." if check.size else ""
        message = f"This request needs {need}, and the whole limit is {limit}.{advice}"
        hints = {"retry-after": str(check.reset_seconds), "x-should-retry": "false"}
        error_type = QUOTA_SPENT if check.reset_seconds > LONGEST_RETRY_SECONDS else ""
        return Refusal(429, NEVER_FITS, message, headers | hints, error_type)
    wait = int(check.wait_seconds)
    message = f"The limit of {limit} leaves no room for this request. Try again in {_duration(wait)}."
    return _with_wait("rate_limit_exceeded", message, headers, wait)


def refusal_for_overrun(scope: LimitScope, size: int, reset_seconds: int, currency: str) -> Refusal:
    """The error that ends an open request."""
    message = (
        f"This request was ended, because the limit of {_describe(scope, size, currency)} was passed. "
        f"Try again in {_duration(reset_seconds)}. With `max_tokens`, room is held for the whole reply."
    )
    return _with_wait(LIMIT_OVERRUN, message, {}, reset_seconds)


def _with_wait(code: str, message: str, headers: dict[str, str], wait: int) -> Refusal:
    hints = {"retry-after": str(wait)}
    if wait > LONGEST_RETRY_SECONDS:
        hints["x-should-retry"] = "false"
        return Refusal(429, code, message, headers | hints, QUOTA_SPENT)
    return Refusal(429, code, message, headers | hints)


def _describe(scope: LimitScope, size: int, currency: str) -> str:
    words = [_amount(scope, size, currency)]
    if scope.per:
        words.append(f"per {scope.per}")
    if scope.model:
        words.append(f"on `{scope.model}`")
    if scope.key:
        words.append("for this key")
    return " ".join(words)


def _amount(scope: LimitScope, amount: int, currency: str) -> str:
    if scope.kind == "spend":
        return f"{scope.in_units(amount):.9f}".rstrip("0").rstrip(".") + f" {currency}"
    return f"{amount} {'concurrent requests' if scope.kind == 'concurrent' else scope.kind}"


def _duration(seconds: int) -> str:
    """A duration as OpenAI writes one: 17s, 6m0s, 3h2m1s."""
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes}m{seconds}s"
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
