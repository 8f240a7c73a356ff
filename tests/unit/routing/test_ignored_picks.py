"""Telling an Envoy that ignores the pick from one that retries."""

import pytest

from extproc.domain.values import Candidate, Pick
from extproc.routing.steering import SteeringWatch
from testkit.routing import outcome


@pytest.mark.parametrize(
    ("picked", "served", "ignored"),
    [
        ("ab", "ab", 0),
        ("ab", "bb", 0),  # a is down
        ("aab", "abb", 0),  # a refuses every other request
        ("aabb", "abab", 60),
        ("abab", "abac", 30),  # c was never named
    ],
)
def test_retries_are_not_taken_for_ignored_picks(picked, served, ignored):
    watch = SteeringWatch()
    for number in range(120):
        first, endpoint = picked[number % len(picked)], served[number % len(served)]
        pick = Pick("pool", first, "", tuple({"a", "b"} - {first}), candidates=(Candidate(first, 0),))
        watch.record(outcome(pick=pick, endpoint=endpoint))
    assert watch.ignored == ignored
