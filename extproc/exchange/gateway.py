"""What all exchanges share."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import structlog

from extproc.config import LiveConfig
from extproc.domain.values import Outcome, Request
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.router import Router
from extproc.usage.limits import Limiter

# Outcomes are read in small batches, after their requests: the same code run in a row costs half the CPU.
PUBLISH_SECONDS = 0.1
PUBLISH_AT_MOST = 24

log = structlog.get_logger()


@dataclass
class Gateway:
    config: LiveConfig
    fleet: Fleet
    catalog: Catalog
    router: Router
    admission: Admission
    limiter: Limiter | None = None
    # Each runs once for every request. The body is there if it was read and `recordBodies` is on.
    on_start: list[Callable[[Request, bytes | None], None]] = field(default_factory=list)
    on_settled: list[Callable[[Outcome], None]] = field(default_factory=list)

    open_exchanges: int = 0
    buffered_bytes: int = 0  # large request bodies on their way in, or waiting
    parse_failures: Counter[str] = field(default_factory=Counter)  # by reason
    faults: Counter[str] = field(default_factory=Counter)  # our own bugs, by stage
    _unpublished: list[Outcome] = field(default_factory=list)

    def publish(self, outcome: Outcome) -> None:
        self._unpublished.append(outcome)
        if len(self._unpublished) == 1:
            asyncio.get_running_loop().call_later(PUBLISH_SECONDS, self.flush)
        elif len(self._unpublished) >= PUBLISH_AT_MOST:
            self.flush()

    def flush(self) -> None:
        """Brings metrics, ledger, recorder and log up to date."""
        outcomes, self._unpublished = self._unpublished, []
        for watcher in self.on_settled:
            for outcome in outcomes:
                self.notify(watcher, outcome)

    def notify(self, watcher: Callable[..., None], *values: Any) -> None:
        """Watching never harms: a watcher's fault is counted and goes no further."""
        try:
            watcher(*values)
        except Exception:
            self.report_fault("watcher")

    def report_fault(self, stage: str) -> None:
        self.faults[stage] += 1
        # The first few, then ever fewer: a fault on every request must not flood the log.
        if self.faults[stage].bit_count() == 1:
            log.exception("internal fault", stage=stage, count=self.faults[stage])
