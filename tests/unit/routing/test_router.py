"""The cost rule and the prefix index, on a fake clock."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.routing import prefix_index
from extproc.routing.policies import POLICIES, Choice
from extproc.routing.prefix import Prefix, hash_prompt
from extproc.routing.prefix_index import PrefixIndex
from extproc.routing.verdict import Verdict
from testkit.routing import Rig, outcome, routing_request, text, where

SYSTEM = text("system", 8192)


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
def test_scoring_only_the_leaders_picks_what_scoring_all_would(policy, seed):
    rig, draw, leases = Rig("abcdefghijkl", routing={"policy": policy}), random.Random(seed), []
    for _ in range(150):
        rig.report(draw.choice("abcdefghijkl"), running=draw.randrange(9), waiting=draw.randrange(8) // 7)
        parts = text(draw.randrange(3), draw.choice((0, 600, 9000))), text(draw.randrange(9), 3000)
        fields = {"is_adapter": draw.random() < 0.2, "stream": draw.random() < 0.5}
        request = routing_request(*parts, **fields)
        choice = Choice(request, rig.pods(), rig.router.load.states, rig.router.index, rig.clock.now)
        prices = POLICIES[policy](choice)
        cheapest = sorted(sum(prices.terms(at)) for at in range(len(rig.pods())))[:3]
        leases.append(rig.place(*parts, **fields))
        assert [each.cost for each in leases[-1].pick.candidates] == pytest.approx(cheapest, abs=0.002)
        if draw.random() < 0.7:
            leases.pop(draw.randrange(len(leases))).release(outcome())


@given(st.lists(st.integers(0, 12), max_size=8))
def test_matching_every_cache_at_once_finds_what_each_holds(held):
    prefix = hash_prompt([memoryview(random.Random(0).randbytes(6144))], 1536, "m", b"")
    index = PrefixIndex()
    servers = [str(number) for number in range(len(held))]
    for server, count in zip(servers, held, strict=True):
        index.open(Prefix(prefix.blocks[:count], 0.25), server)
    assert index.match_all(prefix, servers) == held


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
    monkeypatch.setattr(prefix_index, "MAX_INDEX_BLOCKS", 300)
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
    caches = rig.router.index.caches.values()
    assert 0 < sum(len(cache.blocks) for cache in caches) <= 300
    assert all(cache.tokens == sum(cache.blocks.values()) for cache in caches)
    for state in rig.router.load.states.values():
        assert state.requests == state.started_streams == state.held_tokens == 0
        assert state.prefill.pending_tokens(1000) == 0
    assert not (rig.router.index.open_requests_by_block or rig.router.load.local_leases)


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
    assert set(rig.router.load.states) == set(rig.router.outliers.health) == {"b/b"}
    assert "a/a" not in rig.router.index.caches


def test_a_request_may_hold_two_endpoints_and_free_each_by_itself():
    rig = Rig("abcd")
    request = routing_request(SYSTEM)
    first = rig.router.place(request, rig.pods("ab"))
    second = rig.router.place(request, rig.pods("cd"))

    def held():
        return [rig.router.status(lease.endpoint).requests for lease in (first, second)]

    assert held() == [1, 1]
    first.end(Verdict.SUCCEEDED)
    assert held() == [0, 1]
    for lease in (first, second):
        lease.release(outcome(endpoint=second.endpoint.address))
    assert held() == [0, 0]
    assert rig.router.status(first.endpoint).cached_tokens == 2048
    assert not rig.router.index.open_requests_by_block


def test_a_pod_in_two_pools_has_one_load_and_one_cache():
    rig = Rig("a", admission={"maxRequestsPerEndpoint": 1})
    rig.set_pods("a", pool="other")
    one, other = rig.pods()
    rig.router.place(routing_request(SYSTEM), [one])
    assert not rig.router.has_room([other])
    assert rig.router.place(routing_request(SYSTEM), [other]).pick.matched_tokens == 2048


def test_every_subscriber_hears_of_freed_capacity():
    rig, heard = Rig(), []
    for name in "xy":
        rig.router.on_capacity_freed(lambda name=name: heard.append(name))
    rig.serve()
    assert heard == ["x", "y"]


def test_placing_lets_go_of_the_prompt():
    rig, body = Rig(), bytearray(SYSTEM)
    wanted = routing_request(body)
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
    pick = rig.serve(SYSTEM)
    assert [(each.endpoint, each.matched_tokens) for each in pick.candidates] == [("b", 0), ("a", 2048)]
