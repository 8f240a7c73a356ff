"""Hands each request, when it begins and when it has settled, to those that only watch."""

import asyncio
from collections.abc import Callable

from extproc.domain.values import OpenState, Outcome, Request
from extproc.telemetry import Faults

# Outcomes are read in small groups, after their requests: the same code run in a row costs half the CPU.
FLUSH_SECONDS = 0.1
FLUSH_AT_COUNT = 24

# Takes the request, and its body if that was read and `recordBodies` is on.
ArrivalReader = Callable[[Request, bytes | None], None]
OutcomeReader = Callable[[Outcome], None]


class OutcomeBus:
    """Feeds metrics, ledger, recorder, log and traces. Each reader runs once for every request."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._open: dict[str, Callable[[], OpenState]] = {}  # by the request's id
        self._arrival_readers: list[ArrivalReader] = []
        self._outcome_readers: list[OutcomeReader] = []
        self._unread: list[Outcome] = []

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def subscribe(self, reader: OutcomeReader) -> None:
        self._outcome_readers.append(reader)

    def subscribe_to_arrivals(self, reader: ArrivalReader) -> None:
        self._arrival_readers.append(reader)

    def expect(self, request_id: str, read_state: Callable[[], OpenState]) -> None:
        """Counts a request as open, until its outcome is published."""
        self._open[request_id] = read_state

    def state_of(self, request_id: str) -> OpenState | None:
        """None unless the request is open."""
        read_state = self._open.get(request_id)
        return read_state() if read_state else None

    def announce(self, request: Request, body: bytes | None) -> None:
        for reader in self._arrival_readers:
            self._faults.contain(reader, request, body)

    def publish(self, outcome: Outcome) -> None:
        del self._open[outcome.request.id]
        self._unread.append(outcome)
        if len(self._unread) == 1:
            asyncio.get_running_loop().call_later(FLUSH_SECONDS, self.flush)
        elif len(self._unread) >= FLUSH_AT_COUNT:
            self.flush()

    def flush(self) -> None:
        """Brings every reader up to date."""
        outcomes = self._unread
        self._unread = []
        for reader in self._outcome_readers:
            for outcome in outcomes:
                try:  # as `Faults.contain` does, without a call for each
                    reader(outcome)
                except Exception:
                    self._faults.report("watcher")
