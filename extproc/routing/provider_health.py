"""Whether a provider's model is failing. A provider has no probes, so only requests can tell."""

from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from extproc.domain.values import Outcome

FAILURES_TO_SKIP = 3
FIRST_SKIP_SECONDS = 5
MAX_SKIP_SECONDS = 30
# A client can make a server fail, so one tenant's failures turn only that tenant away.
TENANTS_TO_CONCERN_ALL = 2
_OUR_OWN_ERRORS = ("deadline_exceeded", "internal_error")

log = structlog.get_logger()


@dataclass
class _Outage:
    """The failures since the last success."""

    failures: int = 0
    tenants: set[str] = field(default_factory=set)
    skip_seconds: float = 0
    skip_until: float = 0


class ProviderHealth:
    """A circuit breaker for each PROVIDER/MODEL. Each replica judges by its own requests."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._outages: dict[str, _Outage] = {}

    def is_failing(self, model: str) -> bool:
        outage = self._outages.get(model)
        return outage is not None and outage.failures >= FAILURES_TO_SKIP

    def is_available(self, model: str, tenant: str) -> bool:
        """False while it is failing, except when it is time to try it again."""
        outage = self._outages.get(model)
        if outage is None or self._clock() >= outage.skip_until:
            return True
        return tenant not in outage.tenants and len(outage.tenants) < TENANTS_TO_CONCERN_ALL

    def note_sent(self, model: str) -> None:
        """A request to a failing model is its trial, and the others keep away until that has ended."""
        outage = self._outages.get(model)
        if outage and outage.skip_seconds and self._clock() >= outage.skip_until:
            outage.skip_seconds = min(2 * outage.skip_seconds, MAX_SKIP_SECONDS)
            outage.skip_until = self._clock() + outage.skip_seconds

    def note_outcome(self, model: str, outcome: Outcome) -> None:
        if outcome.result == "ok":
            self._outages.pop(model, None)
        elif _is_providers_fault(outcome):
            self._note_failure(model, outcome)

    def _note_failure(self, model: str, outcome: Outcome) -> None:
        outage = self._outages.setdefault(model, _Outage())
        outage.failures += 1
        if len(outage.tenants) < TENANTS_TO_CONCERN_ALL:
            outage.tenants.add(outcome.request.tenant)
        if outage.failures == FAILURES_TO_SKIP:
            outage.skip_seconds = FIRST_SKIP_SECONDS
            outage.skip_until = self._clock() + FIRST_SKIP_SECONDS
            log.warning("a provider is failing", model=model, status=outcome.status, code=outcome.error_code)


def _is_providers_fault(outcome: Outcome) -> bool:
    if outcome.result == "client_error":
        return outcome.status == 429
    return outcome.result == "server_error" and outcome.error_code not in _OUR_OWN_ERRORS
