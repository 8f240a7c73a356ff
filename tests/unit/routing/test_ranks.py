"""Pods with several data-parallel engines behind one port."""

import pytest
from aiohttp import ClientSession

from extproc.fleet.endpoint import Member, RankLoad
from extproc.fleet.probes import Prober, _Schedule
from extproc.routing.replication.interface import NO_REPLICATION
from testkit.chat import ENFORCING, KEY, chat
from testkit.pods import Pod, json_reply
from testkit.routing import Clock, Replica, Rig, outcome, text
from testkit.stream import POD, running

RANK = "x-data-parallel-rank"
RANKED = {"ranked_engines": ("",)}


def with_ranks(rig, **counts):
    for name, count in counts.items():
        rig.report(name, ranks=count * (RankLoad(0, cache_tokens=100_000),))
    return rig


def test_requests_spread_over_ranks_and_each_prompt_returns_to_its_own():
    rig = with_ranks(Rig("a"), a=4)
    prompts = [text(number, 20_000) for number in range(4)]
    leases = [rig.place(prompt, **RANKED) for prompt in prompts]
    assert sorted(lease.pick.rank for lease in leases) == [0, 1, 2, 3]
    assert rig.status("a").requests == 4
    for lease in leases:
        lease.release(outcome())
    assert [rig.serve(prompt, **RANKED).rank for prompt in prompts] == [lease.pick.rank for lease in leases]
    assert (rig.status("a").requests, rig.status("a").pending_tokens) == (0, 0)


@pytest.mark.parametrize(("queues", "is_full"), [((3, 0), False), ((3, 1), True)])
def test_a_pod_is_full_only_when_every_rank_queues(queues, is_full):
    rig = Rig("a")
    rig.report("a", waiting=sum(queues), ranks=tuple(map(RankLoad, queues)))
    assert rig.status("a").full == is_full
    assert rig.place(b"x", **RANKED).pick.rank == 1


def test_health_and_the_cap_are_the_pods():
    rig = with_ranks(Rig("ab", admission={"maxRequestsPerEndpoint": 2}), a=4, b=4)
    prompt = text("warm", 20_000)
    rig.place(prompt, on="a", **RANKED)
    rig.place(b"x", on="a", **RANKED)
    assert rig.serve(prompt, **RANKED).endpoint == "b"

    rig = with_ranks(Rig("ab"), a=4, b=4)
    rig.serve(prompt, on="a", **RANKED)
    rig.place(prompt, on="a", **RANKED).release(outcome("server_error"))
    assert rig.router.outliers.health[rig.fleet.at("a").server].streak.failures == 1
    rig.router.outliers.eject_until_answered(rig.fleet.at("a").server, "silent", rig.clock())
    assert rig.status("a").cached_tokens == 0
    assert {rig.place(b"x", **RANKED).pick.endpoint for _ in range(9)} == {"b"}


def test_envoy_retries_only_on_other_pods_that_have_the_rank():
    rig = with_ranks(Rig("abc"), a=4, b=4, c=2)
    picks = [rig.place(text(number, 4000), **RANKED).pick for number in range(10)]
    fallbacks = {(pick.endpoint, pick.rank): sorted(pick.fallbacks) for pick in picks}
    assert (fallbacks["a", 1], fallbacks["a", 3]) == (["b", "c"], ["b"])


def test_a_ranks_cache_outlasts_the_time_for_which_an_absent_server_is_kept():
    rig = with_ranks(Rig("a"), a=4)
    rig.serve(text("warm", 20_000), **RANKED)
    for _ in range(3):
        rig.wait(61)
    assert rig.serve(text("warm", 20_000), **RANKED).matched_tokens > 4000


def test_another_replica_learns_the_ranks_and_what_each_holds():
    clock = Clock()
    one, other = (Replica(name, "a", clock) for name in ("one", "other"))
    with_ranks(one, a=8)
    one.outbox.load_read(one.fleet.at("a"))
    rank = one.serve(text("warm", 20_000), **RANKED).rank
    other.replicator.receive(one.replicator.next_message())
    pick = other.serve(text("warm", 20_000), **RANKED)
    assert (pick.rank, pick.matched_tokens > 4000) == (rank, True)


@pytest.mark.parametrize(
    ("config", "path", "sent", "expected"),
    [
        ({}, "/v1/chat/completions", {}, ("0", "1")),
        ({}, "/v1/responses", {}, (None,)),  # vLLM does not read the header there
        ({}, "/v1/chat/completions", {RANK: "7"}, ("7",)),
        (ENFORCING, "/v1/chat/completions", {RANK: "7", **KEY}, ("0", "1")),
    ],
)
async def test_the_rank_goes_in_a_header_unless_the_client_may_name_its_own(config, path, sent, expected):
    async with running(config) as rig:
        rig.set_ranks(POD, 2)
        envoy = rig.open()
        await envoy.request(chat(), sent, path=path)
        assert (envoy.destination, envoy.upstream.headers.get(RANK) in expected) == (POD, True)


@pytest.mark.parametrize(("settings", "ranks"), [({"dp_size": 2}, 2), ({"dp_size": 4}, 0), ({}, 0)])
async def test_sglangs_ranks_are_picked_only_if_its_metrics_show_them_all(settings, ranks):
    pod = Pod()
    pod.pages["/metrics"] = json_reply(
        b'sglang:num_queue_reqs{dp_rank="0"} 0\nsglang:num_queue_reqs{dp_rank="1"} 0\n'
    )
    pod.script = json_reply(settings)
    rig = Rig("")
    rig.fleet.set_members("pool", [Member("a", pod.address, "a")])
    [endpoint] = rig.fleet.endpoints
    async with ClientSession() as http:
        await Prober(rig.config, rig.fleet, http, rig.router, NO_REPLICATION)._probe_load(
            endpoint, _Schedule("/metrics")
        )
    pod.close()
    assert (endpoint.load.waiting, len(endpoint.ranks)) == (0, ranks)
    assert rig.fleet.engines_with_ranks == ({"sglang"} if ranks else set())
