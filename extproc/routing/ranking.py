"""Puts a request's candidates in order, scoring no more of them than the caller reads."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from heapq import heappop, heappush
from random import random
from typing import NamedTuple

from extproc.routing.policies import Policy, Terms

_TIE_BREAK = 0.001


class Rank(IntEnum):
    """How fit an endpoint is for a request. A better rank beats any cost."""

    OPEN = 0
    OVER_RAMP_SHARE = 1
    NO_CACHE_ROOM = 2  # this conversation would evict others
    BACKING_OFF = 3
    # An engine's own queue makes it full only to batch lines: a live request may do best to wait where its
    # prefix is.
    FULL = 4
    OUT = 5


class Scored(NamedTuple):
    """One candidate's place in the order."""

    rank: Rank
    order: float  # the cost, and a little chance
    at: int  # among the candidates
    terms: Terms


def best_first(policy: Policy, rank_of: Callable[[int], Rank]) -> Iterator[Scored]:
    """Yields the candidates by rank, then by cost, with ties broken at random.

    None costs less than its lower bound, so one that is cheaper than every bound left can go next.
    """
    bounds = policy.lower_bounds()
    jittered = [bound + random() * _TIE_BREAK for bound in bounds]
    scored: list[Scored] = []
    for at in sorted(range(len(bounds)), key=jittered.__getitem__):
        while scored and scored[0].order <= jittered[at] and scored[0].rank is Rank.OPEN:
            yield heappop(scored)
        terms = policy.terms(at)
        heappush(scored, Scored(rank_of(at), sum(terms) - bounds[at] + jittered[at], at, terms))
    yield from sorted(scored)
