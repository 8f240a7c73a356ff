"""Failing, ramping and slow pods, on a fake clock."""

import itertools
import random
from collections import Counter

import pytest

from testkit.routing import Rig, outcome, text, where

SYSTEM = text("system", 8192)


def drive(rig, fails, count=2000, clients=16, seconds=0.01, tenants=("t",), prompt=SYSTEM):
    """Closed-loop traffic. A failure comes back at once, and `fails(pod, number)` says which do."""
    picks, running = [], []
    for number in range(count):
        lease = rig.place(prompt, text(number, 300), tenant=tenants[number % len(tenants)])
        picks.append(lease.pick.endpoint)
        rig.wait(seconds)
        if fails(lease.pick.endpoint, number):
            lease.release(outcome("server_error"))
        else:
            lease.first_token()
            running.append(lease)
        if len(running) > clients:
            running.pop(0).release(outcome())
    for lease in running:
        lease.release(outcome())
    return Counter(picks)


def ejections(rig):
    return sum(rig.router.status(pod).ejections for pod in rig.pods())


@pytest.mark.parametrize("tenants", [["t"], [f"t{number}" for number in range(50)]])
def test_a_pod_that_only_fails_is_ejected_and_is_no_fallback(tenants):
    rig = Rig("abcd")
    assert drive(rig, lambda pod, _: pod == "a", tenants=tenants)["a"] < 40
    assert ejections(rig) == rig.status("a").ejections > 0
    while rig.status("a").health != "ejected":
        drive(rig, lambda pod, _: pod == "a", count=20)
    assert "a" not in rig.serve().fallbacks


def test_ejections_grow_and_a_mended_pod_comes_back():
    rig, tries = Rig("ab"), []

    def fails(pod, _number):
        tries.extend([rig.clock.now] * (pod == "a"))
        return pod == "a"

    drive(rig, fails, count=900, seconds=0.1, prompt=b"")
    gaps = [int(after - before) for before, after in itertools.pairwise(tries)]
    assert gaps[-4:] == [5, 10, 20, 40]
    rig.wait(80)
    assert drive(rig, lambda *_: False, count=300, seconds=0.1, prompt=b"")["a"] > 100
    assert rig.status("a").health == "healthy"


@pytest.mark.parametrize("pods", ["ab", "abcd"])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9, 1])
@pytest.mark.slow
def test_input_that_fails_on_any_pod_ejects_none(pods, share):
    rig, draw = Rig(pods), random.Random(2)
    drive(rig, lambda *_: draw.random() < share)
    assert ejections(rig) == 0


def test_a_burst_of_bad_input_on_one_pod_is_one_strike_and_moves_no_other_tenant():
    rig = Rig()
    rig.serve(SYSTEM, on="a")
    bad = [rig.place(SYSTEM, on="a", tenant="careless") for _ in range(50)]
    rig.wait(0.01)
    for lease in bad:
        rig.serve(on="b")
        lease.release(outcome("server_error"))
    assert rig.status("a").health == "healthy"
    assert rig.place(SYSTEM, tenant="careless").pick.endpoint != "a"
    assert rig.place(SYSTEM, tenant="other").pick.matched_tokens > 0


@pytest.mark.parametrize(
    ("ending", "ejected"),
    [
        (outcome("client_error"), False),
        (outcome("aborted"), False),
        (outcome("server_error", error_code="deadline_exceeded"), False),
        (outcome("server_error", error_code="upstream_unavailable"), True),
        ("retried", True),
    ],
)
def test_only_the_pods_own_faults_count(ending, ejected):
    rig = Rig("ab")
    for _ in range(10):
        rig.serve(on="b")
        lease = rig.place(on="a")
        rig.wait(0.01)
        if ending == "retried":
            lease.served_by(rig.fleet.at("b"))
        lease.release(outcome() if ending == "retried" else ending)
    assert (rig.status("a").health == "ejected") == ejected


def test_a_model_that_fails_everywhere_is_not_held_against_its_pods():
    rig = Rig("abc")
    for _ in range(50):
        rig.serve(on="c")
        rig.place(on="ab", model="broken").release(outcome("server_error"))
        rig.wait(0.1)
    assert ejections(rig) == 0


def test_the_last_pod_is_never_ejected_and_an_ejected_one_serves_if_nothing_else_can():
    rig = Rig("ab")
    drive(rig, lambda pod, _: pod == "a", count=600)
    assert rig.status("a").health == "ejected"
    drive(rig, lambda *_: True, count=100, seconds=0.001)
    assert rig.status("b").health == "failing"
    assert rig.submit(on="a").lease.pick.endpoint == "a"


def test_a_new_pods_share_ramps_up():
    rig = Rig()
    for _ in range(120):
        rig.place()
    rig.set_pods("abcd")
    assert rig.status("d").health == "ramping"
    assert 1 <= where(rig.place() for _ in range(30))["d"] <= 6
    rig.wait(5)
    for _ in range(30):
        rig.place()
    assert 20 < rig.status("d").requests < 32
    rig.wait(5)
    assert where(rig.place() for _ in range(20)) == {"d": 20}


def test_a_new_pod_is_not_held_back_while_the_others_are_queueing():
    rig = Rig("a")
    for _ in range(40):
        rig.place()
    rig.report("a", running=30, waiting=10)
    rig.set_pods("ab")
    assert where(rig.place() for _ in range(20)) == {"b": 20}


def test_pods_that_start_together_or_join_an_idle_pool_need_no_ramp():
    rig = Rig("ab")
    rig.set_pods("abc")
    assert {rig.status(name).health for name in "abc"} == {"healthy"}


def test_a_much_slower_pod_gets_less_and_is_tried_again_later():
    rig = Rig()
    for name, seconds in [("a", 5), ("b", 1), ("c", 1.1)] * 5:
        rig.place(on=name).release(outcome(output=100, duration=seconds))
    rig.wait(1)
    assert [rig.status(name).health for name in "abc"] == ["slow", "healthy", "healthy"]
    counts = where(rig.place(text(number, 400)) for number in range(90))
    assert 0 < counts["a"] < counts["b"] / 2
    rig.wait(61)
    assert rig.status("a").health == "healthy"
