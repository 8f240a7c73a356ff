"""What one admitted request holds on its counters, from its admission until it settles."""

from collections.abc import Iterator, Mapping

from extproc.domain.limits import LimitCharge, SharedCounters, WindowCounter
from extproc.domain.values import Outcome
from extproc.usage.limits.scopes import LimitScope

# Open requests are ended once they and the ended ones have used this many times a limit.
TOLERANCE = 1.05
# A counter is watched closely from this share of its limit.
NEAR_SHARE = 0.5

Charges = Mapping[LimitScope, LimitCharge]


class LimitReservation:
    """Only the first `settle` or `cancel` has any effect."""

    def __init__(self, charges: Charges, headers: dict[str, str], shared: SharedCounters | None) -> None:
        self.headers = headers  # for the client's reply
        self._charges = dict(charges)
        self._shared = shared
        self._running: Mapping[str, int] = {}  # by kind, as are the doubts
        self._doubts: Mapping[str, int] = {}
        self._settled: list[tuple[str, WindowCounter]] = []
        self.has_usage_limit = False  # on tokens or spend, whose amounts are estimates
        for scope, charge in charges.items():
            charge.counter.held += charge.amount
            self.has_usage_limit |= scope.kind in ("tokens", "spend")

    @property
    def is_near_limit(self) -> bool:
        return any(
            counter.used + counter.held + counter.held_elsewhere > NEAR_SHARE * size
            for _, counter, size in self._enforced()
        )

    def passed_limit(self) -> tuple[LimitScope, int] | None:
        """A limit, and its size, that is clearly passed by what has been used. Holds play no part."""
        for scope, counter, size in self._enforced():
            if counter.used + counter.running + counter.running_elsewhere > TOLERANCE * size:
                return scope, size
        return None

    def is_at_risk(self) -> bool:
        """Whether a limit would be clearly passed, were other open prompts as large as they could be."""
        replicas = self._shared.replicas if self._shared else 1  # each knows only its own doubts
        for _, counter, size in self._enforced():
            at_worst = counter.used + counter.held + counter.held_elsewhere + replicas * counter.doubted
            if counter.doubted and at_worst > TOLERANCE * size:
                return True
        return False

    def set_doubt(self, tokens: int, cost: int) -> None:
        """How much more than its estimate the prompt could take, until a server has counted it."""
        doubts = {"tokens": tokens, "spend": cost}
        for scope, charge in self._charges.items():
            charge.counter.doubted += doubts.get(scope.kind, 0) - self._doubts.get(scope.kind, 0)
        self._doubts = doubts

    def note_running(self, tokens: int, cost: int) -> None:
        """Takes what the request has used so far. Its hold grows to that."""
        running = {"tokens": tokens, "spend": cost}
        for scope, charge in self._charges.items():
            charge.counter.running += running.get(scope.kind, 0) - self._running.get(scope.kind, 0)
        self._running = running
        self.hold_at_least(tokens, cost)

    def hold_at_least(self, tokens: int, cost: int) -> None:
        amounts = {"tokens": tokens, "spend": cost}
        for scope, charge in self._charges.items():
            if (more := amounts.get(scope.kind, 0) - charge.amount) > 0:
                charge.counter.held += more
                self._charges[scope] = charge._replace(amount=charge.amount + more)
        if self._shared:
            self._shared.publish(charge.counter for charge in self._charges.values())

    def settle(self, outcome: Outcome) -> None:
        """Replaces what is held with what was used."""
        used = {
            "requests": int(outcome.counts_as_request),
            "tokens": outcome.usage.total if outcome.usage else 0,
            "spend": outcome.cost,
            "concurrent": 0,
        }
        for scope, charge in self._charges.items():
            if scope.covers(outcome.request.model, outcome.model):
                charge.counter.local_total += used[scope.kind]
                self._settled.append((scope.kind, charge.counter))
        self.cancel()

    def add_to_settled(self, tokens: int, cost: int) -> None:
        """For usage that came to light after `settle`."""
        amounts = {"tokens": tokens, "spend": cost}
        for kind, counter in self._settled:
            counter.local_total += amounts.get(kind, 0)
        if self._shared:
            self._shared.publish(counter for _, counter in self._settled)

    def cancel(self) -> None:
        """Gives back all that is held, as for a request that moves to another target."""
        for scope, charge in self._charges.items():
            charge.counter.held -= charge.amount
            charge.counter.running -= self._running.get(scope.kind, 0)
            charge.counter.doubted -= self._doubts.get(scope.kind, 0)
        if self._shared:
            self._shared.publish(charge.counter for charge in self._charges.values())
        self._charges = {}

    def _enforced(self) -> Iterator[tuple[LimitScope, WindowCounter, int]]:
        for scope, charge in self._charges.items():
            if charge.ceiling is not None and scope.kind in ("tokens", "spend"):
                yield scope, charge.counter, charge.ceiling
