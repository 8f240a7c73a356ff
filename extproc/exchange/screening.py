"""Decides what becomes of the engine controls that a request carries."""

from collections import Counter
from collections.abc import Collection, Sequence

from msgspec import Struct

from extproc.formats.engine_controls import SentControl

MAX_PRIORITY = 10**6
# Added to a batch line's priority, which puts it behind every live request.
BATCH_PRIORITY_OFFSET = -3 * MAX_PRIORITY


class Screening(Struct, frozen=True):
    """What must not reach the server, and the priority that it gets from us, if any. Higher goes first."""

    dropped_headers: tuple[str, ...] = ()
    dropped_fields: tuple[tuple[str, ...], ...] = ()
    priority: int | None = None


def screen(
    sent: Sequence[SentControl], allowed: Collection[str], priority: int, tally: Counter[tuple[str, str]]
) -> Screening:
    """Raises Refusal for the first control that can be neither let through nor dropped."""
    if not sent:
        return Screening(priority=priority)
    barred = [control for control in sent if not control.is_among(allowed)]
    for control in barred:
        if control.action == "refused":
            tally[control.name, control.action] += 1
            raise control.refusal()
    tally.update((control.name, control.action) for control in barred)
    has_own_priority = any(control.is_priority and control.is_among(allowed) for control in sent)
    return Screening(
        dropped_headers=tuple(control.path[0] for control in barred if control.place == "header"),
        dropped_fields=tuple(control.path for control in barred if control.place == "field"),
        priority=None if has_own_priority else priority,
    )


def engine_priority(tenant_priority: int, is_batch_line: bool) -> int:
    priority = max(-MAX_PRIORITY, min(tenant_priority, MAX_PRIORITY))
    return priority + BATCH_PRIORITY_OFFSET if is_batch_line else priority
