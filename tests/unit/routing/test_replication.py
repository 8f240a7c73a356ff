"""Replicas that exchange routing's news over a wire that the test controls."""

import random

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.fleet.endpoint import EngineLoad
from extproc.fleet.probes import Prober
from extproc.routing import sharing, stored_responses
from extproc.routing.stored_responses import ResponseOwner
from testkit.routing import Clock, Rig, outcome, text

HISTORY = text("history", 40_000)
HOME = ResponseOwner("acme", "pool/a/a", "pool")


class Wire:
    def __init__(self):
        self.clock, self.replicas, self.sent = Clock(), [], []
        self.is_lost = lambda sender, receiver: False

    def join(self, names="abc", **config):
        rig = Rig(names, self.clock, **config)
        rig.prober = Prober(rig.config, rig.fleet, None, rig.router.is_busy, rig.router.observe)
        rig.sharing = sharing.Sharing(
            f"replica-{len(self.sent)}-{len(self.replicas)}", rig.fleet, rig.router, rig.prober
        )
        self.replicas.append(rig)
        return rig

    def run(self, seconds=0.1):
        for _ in range(round(seconds / 0.05)):
            self.clock.now += 0.05
            for sender in self.replicas:
                self.sent.append(sender.sharing.next_message())
                for receiver in self.replicas:
                    if not self.is_lost(sender, receiver):
                        receiver.sharing.receive(self.sent[-1])


def test_a_replica_sees_anothers_load_cache_and_responses_and_no_prompt_text_travels():
    wire = Wire()
    one, other = wire.join(), wire.join()
    lease = one.place(HISTORY, on="b")
    one.router.responses.remember("resp_1", HOME)
    wire.run()
    assert other.status("b") == one.status("b")
    assert (other.status("b").requests, other.status("b").pending_tokens) == (1, 10_000)
    assert other.router.responses.find("resp_1") == HOME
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


def test_a_new_replica_catches_up_even_before_it_has_found_the_pods():
    wire = Wire()
    departed, old = wire.join(), wire.join()
    departed.serve(HISTORY, on="c")
    for number in range(1200):
        departed.router.responses.remember(f"resp_{number}", HOME)
    wire.run(2)
    wire.replicas.remove(departed)
    for number in range(100):
        old.place(text(number, 600), on="a").first_token()
    wire.run(100)
    new = wire.join("")
    wire.run(2)
    new.set_pods("abc")
    assert len(new.sharing.peers_in_step) == 1
    assert [new.status(name) for name in "abc"] == [old.status(name) for name in "abc"]
    assert new.serve(HISTORY).endpoint == "c"
    assert all(new.router.responses.find(f"resp_{number}") for number in range(1200))


def test_a_newcomer_whose_source_dies_asks_another():
    wire = Wire()
    source = wire.join()
    source.router.responses.remember("resp_1", HOME)
    wire.join()
    wire.run(100)
    new = wire.join()
    wire.run(0.05)
    wire.replicas.remove(source)
    wire.run(6)
    assert new.router.responses.find("resp_1") == HOME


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
    assert not watcher.router.books.sharers


def test_what_happened_during_an_outage_is_learned_after_it():
    wire = Wire()
    one, other = wire.join(), wire.join()
    one.place(on="a")
    wire.run(10)
    wire.is_lost = lambda *_: True
    one.serve(HISTORY, on="b")
    one.router.responses.remember("resp_1", HOME)
    wire.run(30)
    assert other.status("a").requests == 0
    wire.is_lost = lambda *_: False
    wire.run(1)
    assert other.status("a").requests == 1
    assert other.router.responses.find("resp_1") == HOME
    assert other.serve(HISTORY).matched_tokens > 9000


@settings(max_examples=25)
@given(st.integers(), st.sampled_from([0.05, 0.3, 0.9]))
def test_whatever_messages_are_lost_the_books_agree_in_the_end(seed, loss):
    wire, draw, leases, stored = Wire(), random.Random(seed), [], []
    replicas = [wire.join() for _ in range(3)]
    wire.is_lost = lambda *_: draw.random() < loss
    for number in range(150):
        replica = draw.choice(replicas)
        leases.append(replica.place(text(number % 7, 2000)))
        stored.append(f"resp_{number}")
        replica.router.responses.remember(stored[-1], HOME)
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
        assert len(replica.sharing.peers_in_step) == 2


def test_an_outbox_that_overflows_is_dropped_and_made_up_for(monkeypatch):
    monkeypatch.setattr(sharing, "MAX_OUTBOX_EVENTS", 10)
    wire = Wire()
    one, other = wire.join(), wire.join()
    wire.run()
    for _ in range(25):
        one.place(on="a")
    wire.run(1)
    assert (one.sharing.problems, other.sharing.problems) == ({"overflow": 2}, {"gap": 1})
    assert other.status("a").requests == 25


def test_an_unreadable_message_is_counted_and_does_no_harm():
    replica = Wire().join()
    for message in (b"", b"text", msgspec.msgpack.encode(["peer", 0, 0, {}, [["Unheard of"]], []])):
        replica.sharing.receive(message)
    assert (replica.sharing.problems, replica.sharing.peers_in_step) == ({"unreadable": 3}, set())


def test_each_pod_has_one_prober_whose_readings_reach_the_others():
    wire, names = Wire(), [f"pod{number}" for number in range(30)]
    replicas = [wire.join(names) for _ in range(3)]
    wire.run()
    shares = [{name for name in names if each.prober.is_ours(each.fleet.at(name))} for each in replicas]
    assert all(shares)
    assert sorted(name for share in shares for name in share) == sorted(names)

    prober, pod = replicas[0].prober, replicas[0].fleet.at("pod0")
    prober.set_load(pod, "vllm", EngineLoad(read_at=wire.clock.now - 1, waiting=3))
    prober.share_load(pod)
    prober.share_models(pod, {"m": {"id": "m", "created": 2**70}})
    wire.run()
    heard = replicas[1].fleet.at("pod0")
    assert (heard.engine, list(heard.models), replicas[1].status("pod0").full) == ("vllm", ["m"], True)
    assert 1 <= wire.clock.now - heard.load.read_at < 1.2


def test_the_table_of_responses_is_bounded_and_the_first_claim_stands(monkeypatch):
    monkeypatch.setattr(stored_responses, "MAX_RESPONSES", 2)
    homes = stored_responses.StoredResponses()
    for response_id in "xyz":
        homes.remember(response_id, HOME)
    homes.remember("z", ResponseOwner("other", "", ""))
    assert [homes.find(response_id) for response_id in "xyz"] == [None, HOME, HOME]
