"""Remembers the cold turns that were refused, so that a client's retry does not begin its wait afresh."""

from dataclasses import dataclass

from extproc.routing.fair_queue import Ticket

MAX_REMEMBERED = 4096
# The OpenAI and Anthropic SDKs try three times by default.
WAITS_UNTIL_OVERDUE = 2


@dataclass(slots=True)
class _Refused:
    virtual_finish: int
    full_waits: int = 0


class RefusedTurns:
    """A turn is known by its tenant and its prompt. Each replica knows only of its own refusals."""

    def __init__(self) -> None:
        self._turns: dict[tuple[str, int], _Refused] = {}  # the oldest first

    def former_place(self, ticket: Ticket) -> int | None:
        """The virtual finish that this turn had in the queue, if it was refused."""
        refused = self._turns.get(_key(ticket))
        return refused.virtual_finish if refused else None

    def is_overdue(self, ticket: Ticket) -> bool:
        refused = self._turns.get(_key(ticket))
        return refused is not None and refused.full_waits >= WAITS_UNTIL_OVERDUE

    def add(self, ticket: Ticket, has_waited_in_full: bool) -> None:
        refused = self._turns.setdefault(_key(ticket), _Refused(ticket.order[1]))
        refused.full_waits += has_waited_in_full
        if len(self._turns) > MAX_REMEMBERED:
            del self._turns[next(iter(self._turns))]

    def forget(self, ticket: Ticket) -> None:
        self._turns.pop(_key(ticket), None)


def _key(ticket: Ticket) -> tuple[str, int]:
    return ticket.request.tenant, ticket.request.prefix().blocks[-1]
