"""Replicas that exchange routing's events over a wire that the test controls."""

import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.fleet.endpoint import EngineLoad
from extproc.routing import stored_responses
from extproc.routing.replication import outbox
from extproc.routing.replication.events import Event, RequestClosed
from extproc.routing.stored_responses import ResponseOwner
from extproc.routing.verdict import Verdict
from testkit.routing import Rig, Wire, outcome, text

HISTORY = text("history", 40_000)
OWNER = ResponseOwner("acme", "pool/a/a", "pool")


def test_a_replica_sees_anothers_load_cache_and_responses_and_no_prompt_text_travels():
    wire = Wire()
    one, other = wire.join(), wire.join()
    lease = one.place(HISTORY, on="b")
    one.router.responses.remember("resp_1", OWNER)
    wire.run()
    assert other.status("b") == one.status("b")
    assert (other.status("b").requests, other.status("b").pending_tokens) == (1, 10_000)
    assert other.router.responses.find("resp_1") == OWNER
    assert sum(other.router.inflight().values()) == 0
    lease.first_token()
    wire.run()
    assert other.status("b").pending_tokens == 0
    assert other.serve(HISTORY).endpoint == "b"
    lease.release(outcome())
    wire.run()
    assert other.status("b").requests == 0
    assert not any(b"history" in message for message in wire.sent)


def test_a_place_freed_on_one_replica_admits_a_request_waiting_on_another():
    wire = Wire()
    one, other = (wire.join("a", admission={"maxRequestsPerEndpoint": 1}) for _ in range(2))
    lease = one.submit().lease
    wire.run()
    ticket = other.submit()
    assert not ticket.lease
    lease.release(outcome())
    wire.run()
    assert ticket.lease


def test_failures_seen_by_one_replica_eject_the_pod_on_all():
    wire = Wire()
    one, other = wire.join(), wire.join()
    for _ in range(10):
        one.serve(on="b")
        one.place(on="a").release(outcome("server_error"))
        wire.run()
    assert other.status("a").health == "ejected"


def test_a_pod_that_turns_one_replicas_request_away_is_full_on_all():
    wire = Wire()
    one, other = wire.join(), wire.join()
    one.place(on="a").release(outcome("client_error", status=429))
    wire.run()
    assert (other.status("a").full, other.status("a").problem) == (True, "turning_away")


def test_a_replica_that_cannot_reach_a_pod_takes_it_from_no_other():
    wire = Wire()
    cut_off, other = wire.join(), wire.join()
    pod = cut_off.fleet.at("a")
    for _ in range(3):
        cut_off.prober.set_load(pod, "", None, is_reachable=False)
        cut_off.outbox.load_read(pod)
    wire.run()
    assert (cut_off.status("a").problem, other.status("a").problem) == ("unreachable", "")


@pytest.mark.parametrize("verdict", Verdict)
def test_every_verdict_travels_beside_one_that_release_1_knows(verdict):
    event = RequestClosed.of(1, verdict, 0, None)
    assert event.basic_verdict in ("succeeded", "failed", "refused", "unknown")
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(event), type=Event).verdict() is verdict


def test_a_new_replica_catches_up_even_before_it_has_found_the_pods():
    wire = Wire()
    departed, old = wire.join(), wire.join()
    departed.serve(HISTORY, on="c")
    for number in range(1200):
        departed.router.responses.remember(f"resp_{number}", OWNER)
    wire.run(2)
    wire.replicas.remove(departed)
    for number in range(100):
        old.place(text(number, 600), on="a").first_token()
    wire.run(100)
    new = wire.join("")
    wire.run(2)
    new.set_pods("abc")
    assert len(new.replicator.peers_in_step) == 1
    assert [new.status(name) for name in "abc"] == [old.status(name) for name in "abc"]
    assert new.serve(HISTORY).endpoint == "c"
    assert all(new.router.responses.find(f"resp_{number}") for number in range(1200))


def test_a_newcomer_whose_source_dies_asks_another():
    wire = Wire()
    source = wire.join()
    source.router.responses.remember("resp_1", OWNER)
    wire.join()
    wire.run(100)
    new = wire.join()
    wire.run(0.05)
    wire.replicas.remove(source)
    wire.run(6)
    assert new.router.responses.find("resp_1") == OWNER


def test_a_dead_replicas_requests_expire_in_seconds_and_a_live_ones_never():
    wire = Wire()
    dying, living, watcher = wire.join(), wire.join(), wire.join()
    for _ in range(200):
        dying.place(HISTORY, on="a")
    living.place(on="b")
    wire.run(60)
    assert watcher.status("a").requests == 200
    wire.replicas.remove(dying)
    wire.run(3.5)
    assert (watcher.status("a").requests, watcher.status("b").requests) == (0, 1)
    assert not watcher.router.index.open_requests_by_block


def test_what_happened_during_an_outage_is_learned_after_it():
    wire = Wire()
    one, other = wire.join(), wire.join()
    one.place(on="a")
    wire.run(10)
    wire.is_lost = lambda *_: True
    one.serve(HISTORY, on="b")
    one.router.responses.remember("resp_1", OWNER)
    wire.run(30)
    assert other.status("a").requests == 0
    wire.is_lost = lambda *_: False
    wire.run(1)
    assert other.status("a").requests == 1
    assert other.router.responses.find("resp_1") == OWNER
    assert other.serve(HISTORY).matched_tokens > 9000


@settings(max_examples=25)
@given(st.integers(), st.sampled_from([0.05, 0.3, 0.9]))
@pytest.mark.slow
def test_whatever_messages_are_lost_replicas_agree_in_the_end(seed, loss):
    wire, draw, leases, stored = Wire(), random.Random(seed), [], []
    replicas = [wire.join() for _ in range(3)]
    wire.is_lost = lambda *_: draw.random() < loss
    for number in range(150):
        replica = draw.choice(replicas)
        leases.append(replica.place(text(number % 7, 2000)))
        stored.append(f"resp_{number}")
        replica.router.responses.remember(stored[-1], OWNER)
        draw.choice(leases).first_token()
        if draw.random() < 0.7:
            leases.pop(draw.randrange(len(leases))).release(outcome())
        wire.run(0.05)
    wire.is_lost = lambda *_: False
    wire.run(3)
    truth = [sum(lease.pick.endpoint == name for lease in leases) for name in "abc"]
    for replica in replicas:
        assert [replica.status(name).requests for name in "abc"] == truth
        assert all(map(replica.router.responses.find, stored))
        assert len(replica.replicator.peers_in_step) == 2


def test_an_outbox_that_overflows_is_dropped_and_made_up_for(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_EVENTS", 10)
    wire = Wire()
    one, other = wire.join(), wire.join()
    wire.run()
    for _ in range(25):
        one.place(on="a")
    wire.run(1)
    assert (one.replicator.losses, other.replicator.losses) == ({"overflow": 2}, {"gap": 1})
    assert other.status("a").requests == 25


def test_an_unreadable_message_is_counted_and_does_no_harm():
    replica = Wire().join()
    for message in (b"", b"text", msgspec.msgpack.encode(["peer", 0, 0, {}, [["Unheard of"]], []])):
        replica.replicator.receive(message)
    assert (replica.replicator.losses, replica.replicator.peers_in_step) == ({"unreadable": 3}, set())


def test_each_pod_has_one_prober_whose_readings_reach_the_others():
    wire, names = Wire(), [f"pod{number}" for number in range(30)]
    replicas = [wire.join(names) for _ in range(3)]
    wire.run()
    parts = [{pod.name for pod in each.pods() if each.outbox.is_ours_to_probe(pod)} for each in replicas]
    assert all(parts)
    assert sorted(name for part in parts for name in part) == sorted(names)

    prober, pod = replicas[0].prober, replicas[0].fleet.at("pod0")
    prober.set_load(pod, "vllm", EngineLoad(read_at=wire.clock.now - 1, waiting=3), True)
    replicas[0].outbox.load_read(pod)
    replicas[0].outbox.models_read(pod, {"m": {"id": "m", "created": 2**70}})
    wire.run()
    heard = replicas[1].fleet.at("pod0")
    assert (heard.engine, list(heard.models), replicas[1].status("pod0").full) == ("vllm", ["m"], True)
    assert 1 <= wire.clock.now - heard.load.read_at < 1.2


def test_the_table_of_responses_is_bounded_and_the_first_owner_stands(monkeypatch):
    monkeypatch.setattr(stored_responses, "MAX_RESPONSES", 2)
    responses = Rig().router.responses
    for response_id in "xyz":
        responses.remember(response_id, OWNER)
    responses.remember("z", ResponseOwner("other", "", ""))
    assert [responses.find(response_id) for response_id in "xyz"] == [None, OWNER, OWNER]


def test_a_replica_is_in_step_once_it_has_heard_every_live_peer_in_full():
    wire = Wire()
    old = wire.join()
    wire.run(5)
    new = wire.join()
    wire.is_lost = lambda sender, receiver: sender is old
    wire.run()
    assert not new.replicator.is_in_step
    wire.is_lost = lambda *_: False
    wire.run(1)
    assert new.replicator.is_in_step


def test_a_replica_without_peers_probes_every_pod_and_waits_for_no_response():
    wire = Wire()
    one, other = wire.join("abcdefgh"), wire.join("abcdefgh")
    wire.run()
    assert one.router.responses.may_be_replicating("resp_1", "acme")
    wire.replicas.remove(other)
    wire.run()
    assert not one.router.responses.may_be_replicating("resp_1", "acme")
    assert all(map(one.outbox.is_ours_to_probe, one.pods()))


# Every event as release 1 encodes it.
RELEASE_1_EVENTS = [
    ["Placed", 7, "pool/a/a", [[11, 12], 0.25], 300, "m", "acme", False, True, False],
    ["Started", 7],
    ["Finished", 7, "failed", 0.5],
    ["Stored", {"resp_1": ["acme", "pool/a/a", "pool"]}],
    ["LoadRead", "pool/a/a", "vllm", {"read_at": -1.0, "waiting": 2.0, "adapters": ["sql"]}],
    ["ModelsRead", "pool/a/a", b"null"],
    ["SnapshotBegins", [7], 3.0],
    ["Cached", "pool/a/a", 1000, {11: 64}],
    ["SnapshotEnds"],
]


@pytest.mark.parametrize("old", RELEASE_1_EVENTS, ids=lambda event: event[0])
def test_events_keep_the_tags_and_the_order_of_fields_of_release_1(old):
    def begins_with(ours, theirs):
        if isinstance(theirs, list):
            return len(ours) >= len(theirs) and all(map(begins_with, ours, theirs))
        if isinstance(theirs, dict):
            return all(begins_with(ours[key], value) for key, value in theirs.items())
        return ours == theirs

    event = msgspec.msgpack.decode(msgspec.msgpack.encode(old), type=Event)
    assert begins_with(msgspec.msgpack.decode(msgspec.msgpack.encode(event)), old)


def test_the_events_of_release_1_mean_what_they_did():
    replica = Wire().join()
    placed, started, finished, stored, load, *_ = RELEASE_1_EVENTS
    replica.replicator.receive(msgspec.msgpack.encode(["old", 0, 0.0, {}, [placed, stored, load], []]))
    status = replica.status("a")
    assert (status.requests, status.batch_requests, status.pending_tokens, status.full) == (1, 0, 300, True)
    assert replica.router.responses.find("resp_1") == OWNER
    replica.replicator.receive(msgspec.msgpack.encode(["old", 1, 0.0, {}, [started, finished], []]))
    assert (replica.status("a").requests, replica.status("a").cached_tokens) == (0, 128)
    streak = replica.router.outliers.health["a/a"].streak
    assert (streak.tenants, streak.models) == ({"acme"}, {"m"})
