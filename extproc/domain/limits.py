"""How a request meets its tenant's limits."""

from collections.abc import Mapping
from typing import Protocol

from extproc.domain.values import Outcome, Request, Usage


class Reservation(Protocol):
    @property
    def headers(self) -> Mapping[str, str]:
        """For the client's reply."""

    def settle(self, outcome: Outcome) -> None:
        """Called exactly once. Replaces what was reserved with what was used, without waiting for I/O."""


class Limiter(Protocol):
    async def reserve(self, request: Request, estimate: Usage, estimated_cost: int) -> Reservation:
        """Raises Refusal if a limit is reached. If it raises or is cancelled, nothing stays reserved."""
