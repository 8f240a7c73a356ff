"""How a request meets its tenant's limits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(eq=False, slots=True)
class Meter:
    """One tenant's requests, tokens or nanos in one window, or its open requests."""

    name: str  # the same on every replica
    expires_at: float  # Unix time
    held: int = 0  # by this replica's open requests
    own: int = 0  # settled by this replica; it only grows, so sending it twice counts it once
    shared: int = 0  # the part of `own` that `base` includes
    base: int = 0  # settled by all, as Valkey or the ledger last said

    @property
    def used(self) -> int:
        return self.base + self.own - self.shared


class Level(NamedTuple):
    """What a request found on a meter."""

    used: int
    held: int


class Claim(NamedTuple):
    """A request takes `amount` if `need` more fits under the ceiling, on every one of its meters."""

    meter: Meter
    amount: int
    need: int
    ceiling: int | None  # None never refuses


# Takes a level for each claim, or None if the other replicas could not be asked.
Decide = Callable[[Sequence[Level] | None], None]


class SharedMeters(Protocol):
    @property
    def replicas(self) -> int:
        """How many share each limit."""

    def claim(self, claims: Sequence[Claim], decide: Decide) -> None:
        """Calls `decide` once, within a deadline. If the claims fit, it must add them to `held` at once."""

    def publish(self, meters: Iterable[Meter]) -> None:
        """Tells the other replicas, soon, that these have changed."""
