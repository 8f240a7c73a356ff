"""Puts a request's candidates in order, scoring no more of them than the caller reads."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from heapq import heappop, heappush
from random import random

from msgspec import Struct

from extproc.routing.policies import Policy, Terms

_TIE_BREAK = 0.001


class Standing(IntEnum):
    """How fit an endpoint is for a request. A better standing beats any cost."""

    OPEN = 0
    OVER_RAMP_SHARE = 1
    NO_CACHE_ROOM = 2  # this conversation would evict others
    BACKING_OFF = 3
    # An engine's own queue makes it full only to batch lines: a live request may do best to wait where its
    # prefix is.
    FULL = 4
    OUT = 5


# For code that runs for every candidate: an enum's member is slow to look up.
OPEN = Standing.OPEN
OUT = Standing.OUT


class Scored(Struct, frozen=True, order=True, gc=False):
    """One candidate's place in the order."""

    standing: Standing
    order: float  # the cost, and a little chance
    at: int  # among the candidates
    terms: Terms


def best_first(policy: Policy, standing_of: Callable[[int], Standing]) -> Iterator[Scored]:
    """Yields the candidates by standing, then by cost, with ties broken at random.

    None costs less than its lower bound, so one that is cheaper than every bound left can go next.
    """
    bounds = policy.lower_bounds()
    jittered = [bound + random() * _TIE_BREAK for bound in bounds]
    scored: list[Scored] = []
    for at in sorted(range(len(bounds)), key=jittered.__getitem__):
        while scored and scored[0].order <= jittered[at] and scored[0].standing is OPEN:
            yield heappop(scored)
        terms = policy.terms(at)
        heappush(scored, Scored(standing_of(at), sum(terms) - bounds[at] + jittered[at], at, terms))
    yield from sorted(scored)
