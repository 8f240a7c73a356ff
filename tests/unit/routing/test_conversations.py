"""Conversations that outgrow the fleet's cache: where they go, and with `protectCache` how they wait."""

import json
from functools import partial

import pytest

from extproc.config import Config
from extproc.config.tuning import AdmissionSettings
from extproc.formats.request import read_request
from testkit.routing import Rig, Wire, outcome, text, where
from testkit.simulation.agent_workloads import RUN_SECONDS, Score, coding_agents
from testkit.simulation.playback import Simulation
from testkit.simulation.policies import POLICIES, Production

CACHE_TOKENS = 100_000
PROTECTED = {"protectCache": True, "maxCacheWaitSeconds": 20}


def turn(name, number, system=b""):
    """A prompt of about 20,000 tokens, so that three fill a pod."""
    return system + text(name, 80_000 + 5000 * number)


def sized(rig):
    for endpoint in rig.pods():
        rig.report(endpoint.address, cache_tokens=CACHE_TOKENS)
    return rig


def fill(rig, pods, system=b""):
    """Puts three conversations on each pod, and gives the leases of their second turns."""
    leases = []
    for pod in pods:
        for name in (f"{pod}0", f"{pod}1", f"{pod}2"):
            rig.serve(turn(name, 0, system), on=pod)
            leases.append(rig.place(turn(name, 1, system), on=pod))
            leases[-1].first_token()
    return leases


def short_of_cache(pods="abc", rig=None, **admission):
    """Full pods, which have evicted the first turns of the conversations `cold0` to `cold5`."""
    rig = sized(rig or Rig(pods, admission=admission))
    for number in range(6):
        rig.serve(turn(f"cold{number}", 0), on=pods[0])
    for number in range(5):
        rig.serve(turn(f"one-shot{number}", 0), on=pods[0])
    return rig, fill(rig, pods)


def live_tokens(rig, pod="a"):
    return rig.router.load.conversations.live_tokens(rig.fleet.at(pod).server)


def test_one_shot_requests_about_one_document_are_no_conversation():
    rig = sized(Rig("a"))
    for size in range(100, 9000, 700):
        rig.place(text("document", 80_000) + text(f"question{size}", size))
    rig.place(text("document", 80_000) + text("question100", 100))
    assert live_tokens(rig) == 0


def test_claude_codes_turns_are_one_conversation_on_one_pod():
    rig = sized(Rig("abcd"))
    history = []
    picks = []
    for number in range(8):
        block = {"type": "text", "text": text(f"result{number}", 6000).decode()}
        marked = {"role": "user", "content": [block | {"cache_control": {"type": "ephemeral"}}]}
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={number:05};"}]
        body = json.dumps({"system": system, "messages": [*history, marked]}).encode()
        picks.append(rig.serve(*read_request(body).prompt))
        history += [{"role": "user", "content": [block]}, {"role": "assistant", "content": "Next."}]
    assert len({pick.endpoint for pick in picks}) == 1
    assert live_tokens(rig, picks[0].endpoint) == picks[-1].prompt_tokens


def test_a_shared_system_prompt_counts_once_and_idle_conversations_lapse():
    rig = sized(Rig("a"))
    leases = fill(rig, "a", system=text("system", 40_000))
    assert live_tokens(rig) == pytest.approx(10_000 + 3 * 21_250, rel=0.02)
    for lease in leases[1:]:
        lease.release(outcome())
    rig.wait(31)
    assert live_tokens(rig) == 31_250
    leases[0].release(outcome())
    rig.wait(31)
    assert live_tokens(rig) == 0


def test_a_turn_that_the_server_rejects_holds_no_room():
    rig = sized(Rig("a"))
    rig.serve(turn("long", 0))
    lease = rig.place(turn("long", 100))
    assert live_tokens(rig) > CACHE_TOKENS
    lease.release(outcome("client_error"))
    assert live_tokens(rig) == 0


def test_a_cold_turn_goes_to_the_pod_with_room_however_busy():
    rig, _ = short_of_cache("ab")
    rig.set_pods("abc")
    sized(rig).wait(11)
    for number in range(10):
        rig.place(text(number, 40_000), on="c")
    assert rig.place(turn("cold0", 1)).endpoint.address == "c"
    assert not rig.router.cache_room.shortages


def test_with_no_room_cold_turns_share_one_pod_without_waiting_and_the_rest_stay_warm():
    rig, _ = short_of_cache()
    (overflow,) = where(rig.submit(turn(f"cold{number}", 1)).lease for number in range(6))
    assert rig.router.cache_room.shortages == {("pool", "confined"): 6}
    for pod in set("abc") - {overflow}:
        assert rig.serve(turn(f"{pod}0", 2)).endpoint == pod
    assert rig.serve(turn("another one-shot", 0)).endpoint != overflow


def test_cold_turns_are_not_confined_to_a_pod_that_is_out():
    rig, _ = short_of_cache()
    overflow = rig.place(turn("cold0", 1)).endpoint
    rig.router.load.states[overflow.server].health.is_unreachable = True
    assert rig.place(turn("cold1", 1)).endpoint is not overflow


def test_a_cache_of_unknown_size_is_never_taken_to_be_full():
    rig = Rig("a", admission=PROTECTED)
    rig.serve(turn("cold", 0))
    for number in range(40):
        rig.serve(turn(number, 0))
        rig.place(turn(number, 1))
    assert rig.submit(turn("cold", 1)).lease


def test_in_the_queue_for_full_pods_a_warm_turn_passes_a_cold_one():
    rig, leases = short_of_cache("a", maxRequestsPerEndpoint=3)
    cold = rig.submit(turn("cold0", 1))
    warm = rig.submit(turn("a0", 2))
    leases[0].release(outcome())
    assert (bool(warm.lease), bool(cold.lease)) == (True, False)
    rig.wait(31)
    assert cold.lease


def test_a_cold_turn_waits_for_room_and_holds_up_nothing_else():
    rig, leases = short_of_cache(**PROTECTED)
    cold = rig.submit(turn("cold0", 1), priority=5)
    assert rig.submit(turn("a0", 2)).lease
    assert rig.submit(turn("another one-shot", 0)).lease
    leases[-1].release(outcome())
    rig.wait(1)
    assert not (cold.lease or cold.refusal)
    assert rig.admission.why_waiting(cold) == "cache_room"
    rig.wait(14)
    assert cold.lease.endpoint.address == "c"


def test_room_goes_by_priority_and_then_fairly_between_tenants():
    rig, leases = short_of_cache(**PROTECTED | {"maxCacheWaitSeconds": 300})
    senders = [("busy", 0), ("busy", 0), ("quiet", 0), ("urgent", 1)]
    tickets = [
        rig.submit(turn(f"cold{number}", 1), tenant=tenant, priority=priority)
        for number, (tenant, priority) in enumerate(senders)
    ]
    admitted = []
    for lease in leases[:4]:
        lease.release(outcome())
        rig.wait(31)
        admitted += [at for at, ticket in enumerate(tickets) if ticket.lease and at not in admitted]
    assert admitted == [3, 0, 2, 1]


def refuse_twice(rig, *names, priority=0):
    for _ in range(2):
        tickets = [rig.submit(turn(name, 1), priority=priority) for name in names]
        rig.wait(19)
        assert not any(each.lease or each.refusal for each in tickets)
        rig.wait(2)
        assert all(
            (each.refusal.status, each.refusal.headers) == (429, {"retry-after": "5"}) for each in tickets
        )


@pytest.mark.parametrize(("priority", "is_sent_at_last"), [(0, True), (-1, False)])
def test_a_turn_that_waits_in_vain_gets_429_twice_and_is_then_sent(priority, is_sent_at_last):
    rig, _ = short_of_cache(**PROTECTED)
    refuse_twice(rig, "cold0", priority=priority)
    assert bool(rig.submit(turn("cold0", 1), priority=priority).lease) == is_sent_at_last


def test_overdue_turns_go_one_by_one_so_that_no_queue_forms_ahead_of_a_warm_turn():
    rig, _ = short_of_cache(**PROTECTED)
    names = ("cold0", "cold1", "cold2")
    refuse_twice(rig, *names)
    tickets = [rig.submit(turn(name, 1)) for name in names]
    assert [bool(each.lease) for each in tickets] == [True, False, False]
    tickets[0].lease.first_token()
    assert [bool(each.lease) for each in tickets] == [True, True, False]
    rig.wait(11)  # a pod that is never done reading starves nobody
    assert tickets[2].lease


def test_a_turn_that_ran_for_long_is_still_warm_though_others_have_passed_through_the_cache():
    rig, leases = short_of_cache("a", **PROTECTED)
    leases[2].release(outcome())
    leases[2] = rig.place(turn("a2", 8))
    for number in range(5):
        rig.serve(text(f"passing{number}", 40_000))
    leases[0].release(outcome())
    rig.serve(text("one more", 40_000))
    assert rig.submit(turn("a0", 2)).lease.pick.matched_tokens > 18_000


def test_a_retry_keeps_its_place_in_the_queue():
    rig, leases = short_of_cache(**PROTECTED)
    first = rig.submit(turn("cold0", 1))
    rig.wait(18)
    later = rig.submit(turn("cold1", 1))
    rig.wait(3)
    assert first.refusal
    retry = rig.submit(turn("cold0", 1))
    leases[0].release(outcome())
    rig.wait(15)
    assert (bool(retry.lease), bool(later.lease)) == (True, False)


def test_a_full_queue_refuses_a_cold_turn_before_it_sends_or_refuses_any_other():
    rig, _ = short_of_cache("a", **PROTECTED, maxQueued=1, maxRequestsPerEndpoint=3)
    cold = rig.submit(turn("cold0", 1), priority=1)
    warm = rig.submit(turn("a0", 2))
    assert (cold.refusal.status, warm.lease, warm.refusal) == (429, None, None)


def test_replicas_agree_on_what_is_live_on_who_waits_and_on_where_cold_turns_go():
    wire = Wire()
    one, other = wire.join(), sized(wire.join())
    protected = sized(wire.join(admission=PROTECTED))
    short_of_cache(rig=one)
    wire.run(0.5)
    assert (
        [live_tokens(other, pod) for pod in "abc"] == [live_tokens(one, pod) for pod in "abc"] == [63_750] * 3
    )
    assert other.place(turn("cold0", 1)).pick.endpoint == one.place(turn("cold1", 1)).pick.endpoint
    assert not protected.submit(turn("cold2", 1)).lease


def test_while_conversations_fit_protection_changes_nothing_and_no_shortage_is_counted():
    rig = sized(Rig("ab", admission=PROTECTED))
    plain = Rig("ab")  # it does not know the caches' size, so none of the rules applies
    for number in range(4):
        for name, pod in zip("wxyz", "aabb", strict=True):
            on = None if number else pod
            leases = [each.submit(turn(name, number), on=on).lease for each in (rig, plain)]
            assert leases[0].pick == leases[1].pick
            for lease in leases:
                lease.release(outcome())
    assert live_tokens(rig) == 47_500
    assert not rig.router.cache_room.shortages


def simulate(policy):
    simulation = Simulation(coding_agents(seed=1, times_the_cache=1.5), policy, 1)
    simulation.run(RUN_SECONDS)
    return Score.of(simulation.flights)


@pytest.mark.parametrize("protect_cache", [False, True])
@pytest.mark.slow
def test_past_the_cache_agents_finish_twice_a_rivals_turns_and_warm_ones_do_not_queue(protect_cache):
    settings = Config(admission=AdmissionSettings(protect_cache=protect_cache))
    ours = simulate(partial(Production, settings=settings))
    assert ours.turns_per_second > 2 * simulate(POLICIES["LMetric"]).turns_per_second
    assert ours.warm_wait < 5 < 60 < ours.cold_wait  # a long prompt takes up to 5 s to read
    assert ours.displaced < 0.05
