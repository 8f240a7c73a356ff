"""The cost rule, the prefix index and health, on a fake clock."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.routing import load
from extproc.routing.cost import POLICIES
from extproc.routing.prefix import Prefix, PrefixCache, hash_prompt, match_all
from testkit.routing import Rig, demand, outcome, text

SYSTEM = text("system", 8192)


def where(leases):
    return Counter(lease.pick.endpoint for lease in leases)


def test_a_conversation_stays_where_its_history_is_and_the_pick_says_why():
    rig, history = Rig("abcd"), text("history", 40_000)
    first = rig.serve(history + b"]")
    rig.place(on=first.endpoint)
    pick = rig.serve(history + text("more", 2000))
    assert (pick.endpoint, pick.reason, pick.considered) == (first.endpoint, "cache-aware", 4)
    assert 9400 < pick.matched_tokens <= 10_000
    winner, *others = pick.candidates
    assert winner.terms["uncached"] == pick.prompt_tokens - pick.matched_tokens
    assert [other.matched_tokens for other in others] == [0, 0]
    assert all(each.cost == pytest.approx(sum(each.terms.values())) for each in pick.candidates)


def test_a_short_prompt_is_matched_too():
    rig = Rig()
    first = rig.serve(text("short", 300))
    assert {rig.serve(text("short", 300), text(turn, 20)).endpoint for turn in range(9)} == {first.endpoint}


@pytest.mark.parametrize("other", [{"model": "other"}, {"cache_salt": b'"salt"'}])
def test_another_model_or_salt_shares_no_cache(other):
    rig = Rig("a")
    rig.serve(SYSTEM)
    assert rig.serve(SYSTEM, **other).matched_tokens == 0
    assert rig.serve(SYSTEM).matched_tokens == 2048


@given(st.integers(0, 20_000), st.integers(0, 20_000))
def test_blocks_depend_on_the_bytes_and_not_on_how_they_are_split(size, cut):
    data = memoryview(random.Random(size).randbytes(size))
    whole, head = hash_prompt([data], 1, "m", b""), hash_prompt([data[:cut]], 1, "m", b"")
    assert hash_prompt([data[:cut], data[cut:]], 1, "m", b"") == whole
    assert whole.blocks[: len(head.blocks)] == head.blocks


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(5))
def test_weighing_only_the_leaders_picks_what_weighing_all_would(policy, seed):
    rig, draw, leases = Rig("abcdefghijkl", routing={"policy": policy}), random.Random(seed), []
    for _ in range(150):
        rig.report(draw.choice("abcdefghijkl"), running=draw.randrange(9), waiting=draw.randrange(8) // 7)
        parts = text(draw.randrange(3), draw.choice((0, 600, 9000))), text(draw.randrange(9), 3000)
        fields = {"is_adapter": draw.random() < 0.2, "stream": draw.random() < 0.5}
        wanted, accounts = (
            demand(*parts, **fields),
            [rig.router.books.accounts[pod.key] for pod in rig.pods()],
        )
        sharers = rig.router.books.sharers_of(wanted.prefix())
        quote = POLICIES[policy](wanted, rig.pods(), accounts, sharers, rig.clock.now)
        cheapest = sorted(sum(quote.terms(at)) for at in range(len(accounts)))[:3]
        leases.append(rig.place(*parts, **fields))
        assert [each.cost for each in leases[-1].pick.candidates] == pytest.approx(cheapest, abs=0.002)
        if draw.random() < 0.7:
            leases.pop(draw.randrange(len(leases))).release(outcome())


@given(st.lists(st.integers(0, 12), max_size=8))
def test_matching_every_cache_at_once_finds_what_each_holds(held):
    prefix = hash_prompt([memoryview(random.Random(0).randbytes(6144))], 1536, "m", b"")
    caches = [PrefixCache() for _ in held]
    for cache, count in zip(caches, held, strict=True):
        cache.add(Prefix(prefix.blocks[:count], 0.25))
    assert match_all(prefix, caches) == held


def test_a_burst_between_two_readings_does_not_herd():
    rig = Rig()
    for name, running in zip("abc", (0, 1, 1), strict=True):
        rig.report(name, running=running)
    counts = where(rig.place(text(number, 400)) for number in range(90))
    assert max(counts.values()) - min(counts.values()) <= 2


def test_ties_break_at_random():
    rig = Rig()
    assert {rig.serve().endpoint for _ in range(30)} == set("abc")


def test_one_system_prompt_does_not_pin_everyone_to_one_pod():
    rig, leases = Rig("abcd"), []
    for number in range(100):
        leases.append(rig.place(SYSTEM, text(number, 200)))
        leases[-1].first_token()
    assert len(where(leases)) == 4
    assert max(where(leases).values()) <= 30


def test_a_long_prefill_repels_until_its_first_token():
    rig = Rig("ab")
    for _ in range(3):
        rig.place(on="b").first_token()
    rig.serve(SYSTEM, on="a")
    long = rig.place(text("long", 200_000), on="a")
    assert rig.serve(text("other", 100)).endpoint == "b"
    rig.wait(60)
    assert rig.status("a").pending_tokens == 50_000
    long.first_token()
    assert rig.status("a").pending_tokens == 0


def test_an_unstreamed_prefill_is_released_by_estimate_at_the_measured_rate():
    rig = Rig("ab")
    for number in range(40):  # b reads 1,000 tokens a second
        lease = rig.place(text(number, 16_000), on="b")
        rig.wait(4)
        lease.first_token()
    for name in "ab":
        rig.place(text("long", 40_000), on=name, stream=False)
    assert rig.status("a").pending_tokens == 10_000
    rig.wait(1)
    assert rig.status("a").pending_tokens == 0
    assert rig.status("b").pending_tokens > 7000


def test_load_from_the_engines_other_clients_counts_while_it_is_fresh():
    rig = Rig("ab")
    rig.report("a", running=20)
    assert {rig.serve().endpoint for _ in range(20)} == {"b"}
    rig.wait(6)
    assert {rig.serve().endpoint for _ in range(20)} == {"a", "b"}


def test_the_index_is_sized_to_the_engines_cache_and_evicts_tails_first():
    rig, old = Rig("a"), text("old", 32_000)
    rig.report("a", cache_tokens=10_000)
    rig.serve(old)
    rig.serve(text("new", 24_000))
    assert rig.status("a").cached_tokens <= 10_000
    assert 3000 < rig.serve(old).matched_tokens < 4500


def test_images_take_the_room_of_their_tokens_not_of_their_bytes():
    rig = Rig("a")
    rig.serve(text("base64", 1_000_000), prompt_tokens=1000)
    assert rig.status("a").cached_tokens <= 1000


def test_a_refused_prompt_is_not_indexed_and_evicts_nothing():
    rig, huge = Rig("a"), text("too long", 400_000)
    rig.report("a", cache_tokens=10_000)
    rig.serve(SYSTEM)
    rig.place(huge).release(outcome("client_error"))
    assert rig.place(SYSTEM).pick.matched_tokens == 2048
    assert rig.place(huge).pick.matched_tokens == 0


def test_tables_stay_bounded_and_every_count_returns_to_zero(monkeypatch):
    monkeypatch.setattr(load, "MAX_INDEX_BLOCKS", 300)
    rig, draw, leases = Rig(), random.Random(1), []
    for number in range(2000):
        leases.append(rig.place(SYSTEM[: draw.randrange(3000)], text(number, 900), stream=number % 2 == 0))
        if draw.random() < 0.5:
            draw.choice(leases).first_token()
        if draw.random() < 0.05:
            draw.choice(leases).served_by(draw.choice(rig.pods()))
        while len(leases) > (20 if number < 1999 else 0):
            result = draw.choice(["ok", "aborted", "client_error", "server_error"])
            leases.pop(draw.randrange(len(leases))).release(outcome(result))
    accounts = rig.router.books.accounts.values()
    assert 0 < sum(len(account.cache.blocks) for account in accounts) <= 300
    assert all(account.cache.tokens == sum(account.cache.blocks.values()) for account in accounts)
    assert {(each.requests, each.held_tokens, each.pending_tokens(1000)) for each in accounts} == {(0, 0, 0)}
    assert not (rig.router.books.sharers or rig.router.leases.claims or rig.router.leases.counts)


def test_a_count_survives_a_long_stream_and_a_pod_that_leaves_and_returns():
    rig = Rig("ab")
    lease = rig.place(SYSTEM, on="a")
    rig.set_pods("b")
    for _ in range(6):
        rig.wait(60)
    rig.set_pods("ab")
    assert rig.status("a").requests == 1
    lease.release(outcome())
    assert rig.status("a").requests == sum(rig.router.inflight().values()) == 0
    rig.set_pods("b")
    rig.wait(1)
    rig.wait(61)
    assert len(rig.router.books.accounts) == 1


def test_placing_lets_go_of_the_prompt():
    rig, body = Rig(), bytearray(SYSTEM)
    wanted = demand(body)
    lease = rig.router.place(wanted, rig.pods())
    body.clear()  # raises BufferError while any view of it is alive
    assert lease.pick.prompt_tokens == wanted.prompt_tokens == 2048


def test_an_adapter_goes_where_it_is_loaded_or_else_where_a_slot_is_free():
    rig = Rig()
    rig.report("a", adapters=frozenset("xy"), max_adapters=2)
    rig.report("b", adapters=frozenset("w"), max_adapters=2)
    rig.report("c", adapters=frozenset("vw"), max_adapters=2)
    rig.place(on="a")
    rig.place(on="b")
    assert rig.serve(model="x", is_adapter=True).endpoint == "a"
    assert rig.serve(model="z", is_adapter=True).endpoint == "b"


def test_an_idle_adapter_is_remembered_from_picks_and_spreads_under_load():
    rig = Rig()
    assert len({rig.serve(model="x", is_adapter=True).endpoint for _ in range(20)}) == 1
    assert len(where(rig.place(model="x", is_adapter=True) for _ in range(150))) == 3


def test_a_stored_response_outweighs_any_load():
    rig = Rig()
    for _ in range(50):
        rig.place(on="a")
    pick = rig.serve(pinned_to=rig.fleet.at("a"))
    assert (pick.endpoint, pick.fallbacks, pick.reason) == ("a", (), "stored response")


def test_fallbacks_are_in_the_picks_pool():
    rig = Rig("ab", routing={"fallbacks": 3})
    rig.set_pods("cd", pool="other")
    assert {"".join(sorted((pick.endpoint, *pick.fallbacks))) for pick in map(rig.serve, [b""] * 30)} == {
        "ab",
        "cd",
    }


def test_round_robin_takes_turns_whatever_the_load_or_cache():
    rig = Rig(routing={"policy": "round-robin"})
    order = [(rig.place(SYSTEM).pick if number % 3 else rig.serve(SYSTEM)).endpoint for number in range(9)]
    assert order == order[:3] * 3
    assert set(order) == set("abc")


def test_least_requests_ignores_the_cache():
    rig = Rig("ab", routing={"policy": "least-requests"})
    rig.place(SYSTEM, on="a").first_token()
    assert rig.serve(SYSTEM).endpoint == "b"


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
