"""Puts a request's candidates in order, weighing no more of them than the caller reads."""

from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from random import random
from typing import NamedTuple

# A better rank beats any cost. An engine's own queue closes it only to batch lines: a live request may do
# best to wait where its prefix is.
OPEN, PAST_ITS_RAMP, RESTING, CLOSED, EJECTED = range(5)

_TIE_BREAK = 0.001

Terms = tuple[float, ...]


class Weighed(NamedTuple):
    rank: int
    order: float  # the cost, and a little chance
    at: int  # among the candidates
    terms: Terms


def best_first(
    floors: Sequence[float], rank_of: Callable[[int], int], terms_of: Callable[[int], Terms]
) -> Iterator[Weighed]:
    """No candidate costs less than its floor, so one that is cheaper than every floor left can go next."""
    shaken = [floor + random() * _TIE_BREAK for floor in floors]
    weighed: list[Weighed] = []
    for at in sorted(range(len(floors)), key=shaken.__getitem__):
        while weighed and weighed[0].rank == OPEN and weighed[0].order <= shaken[at]:
            yield heappop(weighed)
        terms = terms_of(at)
        heappush(weighed, Weighed(rank_of(at), sum(terms) - floors[at] + shaken[at], at, terms))
    yield from sorted(weighed)
