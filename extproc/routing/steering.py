"""Notices when Envoy does not follow our picks, as when the route has no endpoint override."""

import structlog

from extproc.domain.values import Outcome
from extproc.telemetry import is_due_for_log

WINDOW = 40
# Left to itself, Envoy misses our pick at least half the time.
MISSED_SHARE = 0.3

log = structlog.get_logger()


class SteeringWatch:
    """Counts the picks that Envoy ignored.

    A request served by a fallback may only have been retried, so those are judged a window at a time.
    """

    def __init__(self) -> None:
        self.ignored = 0
        self._seen = 0
        self._strays = 0  # requests that Envoy is known to have sent elsewhere
        self._bad_windows = 0
        self._passed_over: list[str] = []  # picks for which a fallback answered
        self._working: set[str] = set()

    def record(self, outcome: Outcome) -> None:
        pick = outcome.pick
        if pick is None or not pick.candidates or outcome.request.batch or not outcome.endpoint:
            return
        if outcome.result not in ("ok", "client_error"):
            return
        self._seen += 1
        self._working.add(outcome.endpoint)
        if outcome.endpoint in pick.fallbacks and not pick.was_ignored:
            self._passed_over.append(pick.endpoint)
        elif outcome.endpoint != pick.endpoint:
            self._strays += 1
            self.ignored += 1
        if self._seen == WINDOW:
            self._judge_window()

    def _judge_window(self) -> None:
        # Retries explain passing over an endpoint that is down, or a single flaky one.
        unexplained = [address for address in self._passed_over if address in self._working]
        missed = len(unexplained) if len(set(unexplained)) > 1 else 0
        if missed + self._strays >= MISSED_SHARE * WINDOW:
            self.ignored += missed
            self._bad_windows += 1
            if is_due_for_log(self._bad_windows):
                log.error(
                    "Envoy is ignoring our picks",
                    missed=missed + self._strays,
                    of=WINDOW,
                    fix="the route needs an endpoint override on x-gateway-destination-endpoint, which "
                    "`extproc doctor` checks; or else Envoy's controller has not told it of a pod",
                )
        self._seen = 0
        self._strays = 0
        self._passed_over = []
        self._working = set()
