"""The counters behind limits, as the limiter and the replicas' shared state both see them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(eq=False, slots=True)
class WindowCounter:
    """The requests, tokens or nanos that count against a limit in one window, or its open requests."""

    name: str  # the same on every replica
    expires_at: float  # Unix time
    held: int = 0  # by this replica's open requests
    running: int = 0  # the part of that which they have used so far
    doubted: int = 0  # how much more their prompts could take, that no server has counted yet
    held_elsewhere: int = 0  # by other replicas, as Valkey last said
    running_elsewhere: int = 0
    local_total: int = 0  # settled by this replica; it only grows, so sending it twice counts it once
    local_synced: int = 0  # the part of `local_total` that `cluster_total` includes
    cluster_total: int = 0  # settled by all, as Valkey or the ledger last said
    restored_at: float = 0  # the Unix time at which some replica last raised the total from the ledger

    @property
    def used(self) -> int:
        return self.cluster_total + self.local_total - self.local_synced


class CounterReading(NamedTuple):
    """What a request found on a counter, over all replicas."""

    used: int
    held: int


class LimitCharge(NamedTuple):
    """What a request asks of one counter: to hold `amount`, if `need` more fits under the ceiling."""

    counter: WindowCounter
    amount: int
    need: int
    ceiling: int | None  # None never refuses


# Takes a reading for each charge, or None if the other replicas could not be asked.
Decide = Callable[[Sequence[CounterReading] | None], None]


class SharedCounters(Protocol):
    """Keeps the counters of all replicas in step."""

    @property
    def replicas(self) -> int:
        """How many share each limit."""

    def charge(self, charges: Sequence[LimitCharge], decide: Decide) -> None:
        """Takes all of a request's charges or none, and calls `decide` once, within a deadline.

        If the charges fit, `decide` must add them to `held` before it returns.
        """

    def publish(self, counters: Iterable[WindowCounter]) -> None:
        """Tells the other replicas, soon, that these have changed."""
