"""The admission queue, on a fake clock."""

from collections import Counter

import pytest

from testkit.routing import Rig, outcome, text


def one_slot(names="a", **admission):
    """A rig whose pods each take one request and have one, and those requests' leases."""
    rig = Rig(names, admission={"maxRequestsPerEndpoint": 1, **admission})
    return rig, [rig.submit(on=name).lease for name in names]


def order_served(lease, tickets):
    """Ends each request in turn. `tickets` is a list of (name, ticket)."""
    order, waiting = [], list(tickets)
    while waiting:
        lease.release(outcome())
        [(name, ticket)] = [each for each in waiting if each[1].lease]
        waiting.remove((name, ticket))
        order.append(name)
        lease = ticket.lease
    return order


def test_nothing_waits_while_any_pod_has_room():
    rig = Rig("ab")
    rig.report("a", waiting=5)
    rig.report("b", running=200)
    assert all(rig.submit().lease for _ in range(500))


def test_requests_wait_while_every_engine_queues_and_take_each_place_that_frees():
    rig = Rig("a")
    running = [rig.submit().lease for _ in range(5)]
    rig.report("a", running=3, waiting=2)
    tickets, woken = [rig.submit() for _ in range(3)], []
    tickets[0].on_decided = lambda: woken.append(True)
    assert (rig.admission.queued, rig.status("a").full) == (3, True)
    running.pop().release(outcome())
    assert rig.admission.queued == 3  # the engine still has one waiting
    running.pop().release(outcome())
    assert ([bool(ticket.lease) for ticket in tickets], woken) == ([True, False, False], [True])


def test_a_first_token_shows_that_the_engines_queue_has_moved():
    rig = Rig("a")
    behind_a_prefill = rig.submit().lease
    rig.report("a", waiting=1)
    ticket = rig.submit()
    assert not ticket.lease
    behind_a_prefill.first_token()
    assert ticket.lease


def test_when_the_engine_stops_queueing_our_queue_drains_in_growing_steps():
    rig = Rig("a")
    rig.report("a", waiting=1)
    for _ in range(500):
        rig.submit()
    depths = []
    for _ in range(5):
        rig.report("a")
        for _ in range(40):
            rig.wait(0.001)
        depths.append(rig.admission.queued)
    assert depths[0] > 490
    assert depths[-1] == 0


def test_a_stale_reading_holds_nothing_back():
    rig = Rig("a")
    rig.report("a", waiting=9)
    ticket = rig.submit()
    assert not ticket.lease
    rig.wait(5)
    assert ticket.lease
    assert not rig.admission.overflows


def test_higher_priority_goes_first_and_batch_lines_last():
    rig, [lease] = one_slot()
    kinds = {
        "batch": {"batch": True, "priority": 9},
        "low": {"priority": -1},
        "usual": {},
        "high": {"priority": 5},
    }
    tickets = [(name, rig.submit(**fields)) for name, fields in kinds.items()]
    assert order_served(lease, tickets) == ["high", "usual", "low", "batch"]


def test_tenants_share_by_tokens_however_many_requests_they_queue():
    rig, [lease] = one_slot()
    sizes = {"flood": 4000, "small": 1000}
    tickets = [
        (tenant, rig.submit(tenant=tenant, prompt_tokens=size, max_output_tokens=0))
        for tenant, size in sizes.items()
        for _ in range(40)
    ]
    assert Counter(order_served(lease, tickets)[:25]) == {"flood": 5, "small": 20}


def test_a_tenant_that_arrives_late_neither_waits_for_the_backlog_nor_shuts_others_out():
    rig, [lease] = one_slot()
    early = [("early", rig.submit(tenant="early")) for _ in range(20)]
    for _, ticket in early[:10]:
        lease.release(outcome())
        lease = ticket.lease
    late = [("late", rig.submit(tenant="late")) for _ in range(10)]
    assert Counter(order_served(lease, early[10:] + late)[:6]) == {"early": 3, "late": 3}


def test_a_full_model_holds_up_no_other():
    rig, [_, on_b] = one_slot("ab")
    blocked, other = rig.submit(on="a", model="x", priority=9), rig.submit(on="b", model="y")
    on_b.release(outcome())
    assert other.lease
    assert not blocked.lease


def test_what_takes_no_engine_slot_never_waits_and_fills_nothing():
    rig, [lease] = one_slot()
    assert rig.submit(generates=False).lease
    lease.release(outcome())
    assert rig.submit().lease


@pytest.mark.parametrize(
    ("bound", "settings"),
    [("count", {"maxQueued": 0}), ("bytes", {"maxQueuedBytes": 99}), ("time", {"maxWaitSeconds": 2})],
)
@pytest.mark.parametrize(
    ("priority", "overflow", "action"),
    [(0, "send", "sent"), (-1, "send", "rejected"), (3, "reject", "rejected")],
)
def test_past_a_bound_a_request_is_sent_anyway_or_refused(bound, settings, priority, overflow, action):
    rig, _ = one_slot(overflow=overflow, **settings)
    ticket = rig.submit(text("body", 100), priority=priority)
    if bound == "time":
        rig.wait(1.9)
        assert rig.admission.queued_bytes == 100
        rig.wait(0.2)
    assert rig.admission.overflows == {(bound, action): 1}
    assert (rig.admission.queued, rig.admission.queued_bytes) == (0, 0)
    assert bool(ticket.lease) == (action == "sent")
    if action == "rejected":
        assert (ticket.refusal.status, ticket.refusal.headers) == (429, {"retry-after": "5"})


def test_a_full_queue_refuses_its_last_in_line_and_not_a_better_newcomer():
    rig, _ = one_slot(maxQueued=1, overflow="reject")
    low, high = rig.submit(), rig.submit(priority=1)
    assert (low.refusal.status, high.refusal, rig.admission.queued) == (429, None, 1)


def test_a_client_that_leaves_frees_its_place():
    rig, [lease] = one_slot(maxQueued=1)
    gone = rig.submit(text("body", 100))
    rig.admission.cancel(gone)
    rig.admission.cancel(gone)
    assert (rig.admission.queued, rig.admission.queued_bytes) == (0, 0)
    stayed = rig.submit()
    lease.release(outcome())
    assert (gone.lease, bool(stayed.lease), rig.admission.overflows) == (None, True, {})


def test_batch_lines_are_not_counted_never_overflow_and_avoid_a_full_pod():
    rig, prompt = Rig("ab", admission={"maxQueued": 0, "maxWaitSeconds": 1}), text("long", 400_000)
    rig.serve(prompt, on="a")
    for name in "ab":
        rig.report(name, waiting=1)
    line = rig.submit(prompt, batch=True, priority=-1)
    rig.wait(2)
    assert (line.lease, line.refusal, rig.admission.queued, rig.admission.queued_bytes) == (None, None, 0, 0)
    rig.report("b")
    assert line.lease.pick.endpoint == "b"
    assert rig.status("b").batch_requests == 1


def test_waiting_requests_follow_the_fleet():
    rig, _ = one_slot()
    first, second = rig.submit(), rig.submit()
    rig.set_pods("ab")
    rig.wait(0.1)
    assert first.lease.pick.endpoint == "b"
    rig.set_pods("")
    rig.wait(0.1)
    assert second.refusal.code == "no_ready_endpoint"
