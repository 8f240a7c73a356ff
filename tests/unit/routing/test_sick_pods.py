"""Pods that refuse, hang, reset, sleep or die, among clients that hang up, in virtual time."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from string import ascii_letters

import pytest

from extproc.fleet.canary import TIMEOUT_SECONDS
from extproc.fleet.endpoint import EngineLoad
from extproc.fleet.probes import Prober
from extproc.routing.replication.interface import NO_REPLICATION
from extproc.routing.steering import SteeringWatch
from testkit.routing import Rig, outcome, text

STEP_SECONDS = 0.05


@dataclass
class Server:
    """A modelled pod. It reads prompts one after another, and reads on when their clients leave."""

    status: int = 200
    hangs: bool = False
    resets: bool = False
    prefill_tokens_per_second: float = 20_000
    free_at: float = 0


class Traffic(Rig):
    """Clients, Envoy's retries and the canaries, around a router."""

    def __init__(self, names="ab", **config):
        super().__init__(names, **config)
        self.servers = {name: Server() for name in names}
        self.prober = Prober(self.config, self.fleet, None, self.router, NO_REPLICATION)
        self.failed_at = []  # when each failed request was sent, in seconds from the start
        self.picks = Counter()
        self.canaries = Counter()
        self.went_elsewhere = 0
        self._began = self.clock.now
        self._timers = []
        self._order = itertools.count()

    @property
    def ejections(self):
        return sum(self.status(name).ejections for name in self.servers)

    def run(self, seconds, rate=10, send=None):
        for step in range(round(seconds / STEP_SECONDS)):
            self.clock.now += STEP_SECONDS
            while self._timers and self._timers[0][0] <= self.clock.now:
                heapq.heappop(self._timers)[2]()
            for _ in range(int((step + 1) * rate * STEP_SECONDS) - int(step * rate * STEP_SECONDS)):
                (send or self.send)()
            for endpoint, _ in self.router.watchdog.due():
                self._send_canary(endpoint)
            self.admission.tick()

    def send(self, prompt=b"", patience=3, decode_seconds=0.5, **fields):
        sent_at = self.clock.now - self._began
        lease = self.place(prompt, **fields)
        self.picks[lease.pick.endpoint] += 1
        tried = (lease.pick.endpoint, *lease.pick.fallbacks)
        name = next((each for each in tried if self.servers[each].status not in (429, 503)), tried[-1])
        if name != tried[0]:
            lease.served_by(self.fleet.at(name), tried.index(name) + 1)
        server = self.servers[name]

        def end(result, **fields):
            if result != "ok":
                self.failed_at.append(sent_at)
            lease.release(outcome(result, **fields))

        if server.status != 200:
            result = "server_error" if server.status >= 500 else "client_error"
            self._after(0.01, partial(end, result, status=server.status))
            return
        first_token = self._prefill(server, len(prompt) // 4)
        done = first_token + (0.1 if server.resets else decode_seconds)
        if first_token < patience and fields.get("stream", True):
            self._after(first_token, lease.first_token)
        self._after(
            min(done, patience), partial(end, "aborted" if server.resets or done > patience else "ok")
        )

    def send_or_fall_back(self, tenant="", **fields):
        if self.router.is_available(self.pods(), tenant):
            self.send(tenant=tenant, **fields)
        else:
            self.went_elsewhere += 1

    def probe(self, name, is_reachable=True, **load):
        reading = EngineLoad(read_at=self.clock.now, waiting=0, **load) if is_reachable else None
        self.prober.set_load(self.fleet.at(name), "vllm", reading, is_reachable)

    def _send_canary(self, endpoint):
        self.canaries[endpoint.address] += 1
        server = self.servers[endpoint.address]
        watchdog = self.router.watchdog
        seconds = self._prefill(server, 10) + 0.2
        if seconds > TIMEOUT_SECONDS:
            self._after(TIMEOUT_SECONDS, partial(watchdog.timed_out, endpoint))
        else:
            self._after(seconds, partial(watchdog.broke if server.resets else watchdog.answered, endpoint))

    def _prefill(self, server, tokens):
        if server.hangs:
            return math.inf
        server.free_at = max(server.free_at, self.clock.now) + tokens / server.prefill_tokens_per_second
        return server.free_at - self.clock.now + 0.02

    def _after(self, seconds, action):
        heapq.heappush(self._timers, (self.clock.now + seconds, next(self._order), action))


def fail(rig, name, times=1, status=500, **fields):
    for _ in range(times):
        lease = rig.place(on=name, **fields)
        rig.wait(0.01)
        lease.release(outcome("server_error" if status >= 500 else "client_error", status=status))


@pytest.mark.parametrize("status", [429, 503])
def test_a_pod_that_turns_every_request_away_gets_a_trial_a_second_and_fails_none(status):
    rig = Traffic()
    rig.servers["a"].status = status
    rig.run(3, rate=40)
    assert (rig.status("a").full, rig.status("a").problem) == (True, "turning_away")
    rig.run(27, rate=40)
    assert rig.failed_at == []
    assert rig.status("a").turned_away == rig.picks["a"] < 30
    rig.servers["a"].status = 200
    rig.run(60, rate=40)
    assert (rig.status("a").health, rig.status("a").problem) == ("healthy", "")
    assert rig.picks["a"] > 300


@pytest.mark.parametrize(
    "ending",
    [
        outcome("client_error", status=429),
        outcome("server_error", status=503),
        outcome("server_error", status=200, error_code="503"),
    ],
    ids=["429", "503", "503 as an event"],
)
def test_an_engine_that_is_at_work_and_refuses_more_is_full_until_a_request_ends(ending):
    rig = Rig("ab")
    running = rig.place(on="a")
    running.first_token()
    for _ in range(30):
        rig.serve(on="b")
        lease = rig.place(on="a")
        rig.wait(0.01)
        lease.release(ending)
    assert (rig.status("a").full, rig.status("a").health, rig.status("a").ejections) == (True, "healthy", 0)
    waiting = rig.submit(on="a")
    assert not waiting.lease
    running.release(outcome())
    assert waiting.lease


def test_nothing_waits_for_a_pod_that_runs_nothing_and_answers_503():
    rig = Rig("a")
    fail(rig, "a", 5, status=503)
    assert (rig.status("a").full, rig.status("a").problem) == (False, "errors")


def test_envoys_own_429_says_nothing_of_the_pod():
    rig = Rig("a")
    rig.place().release(outcome("rejected", status=429))
    assert not rig.status("a").full


@pytest.mark.parametrize("rate", [1, 20])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("fault", "problem"), [("hangs", "silent"), ("resets", "resetting")])
def test_a_pod_that_hangs_or_resets_fails_none_after_15_seconds_and_comes_back(fault, problem, stream, rate):
    rig = Traffic()
    send = partial(rig.send, stream=stream)
    setattr(rig.servers["a"], fault, True)
    rig.run(60, rate, send)
    assert 0 < max(rig.failed_at) < 15
    assert (rig.status("a").health, rig.status("a").problem, rig.ejections) == ("ejected", problem, 1)
    assert "a" not in rig.serve().fallbacks
    setattr(rig.servers["a"], fault, False)
    rig.picks.clear()
    rig.run(40, rate, send)
    assert (rig.status("a").health, rig.status("a").problem) == ("healthy", "")
    assert rig.picks["a"] > 0
    assert max(rig.failed_at) < 15


@pytest.mark.parametrize("stream", [True, False])
def test_a_hung_pod_is_avoided_though_its_clients_never_leave(stream):
    rig = Traffic()
    rig.servers["a"].hangs = True
    send = partial(rig.send, patience=600, decode_seconds=5, stream=stream)
    rig.run(15, send=send)
    before = rig.picks["a"]
    rig.run(60, rate=50, send=send)
    assert (rig.picks["a"], rig.status("a").problem) == (before, "silent")


@pytest.mark.parametrize("fault", ["hangs", "resets"])
def test_a_sick_pod_that_has_all_the_traffic_for_its_cache_is_found_too(fault):
    rig = Traffic()
    prompt = text("system", 8000)
    rig.serve(prompt, on="a")
    setattr(rig.servers["a"], fault, True)
    rig.run(60, rate=0.5, send=partial(rig.send, prompt))
    assert 0 < max(rig.failed_at) < 15


@pytest.mark.parametrize("tokens_per_second", [1000, 10_000, 50_000])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_long_prompts_and_clients_that_hang_up_eject_no_healthy_pod(seed, tokens_per_second):
    rig = Traffic("abc")
    draw = random.Random(seed)
    for server in rig.servers.values():
        server.prefill_tokens_per_second = tokens_per_second

    def send():
        prompt = text(draw.random(), 400_000 if draw.random() < 0.5 else 200)
        patience = draw.uniform(0, 2) if draw.random() < 1 / 3 else 3600
        rig.send(prompt, patience, decode_seconds=3, stream=draw.random() < 0.7)

    rig.run(200, rate=tokens_per_second / 25_000 + 0.1, send=send)
    assert rig.canaries
    assert rig.ejections == 0


def test_long_unstreamed_replies_beside_a_quick_peer_are_no_hang():
    rig = Traffic()
    for _ in range(4):
        rig.send(on="a", stream=False, decode_seconds=100, patience=600)
    rig.run(90, send=partial(rig.send, on="b"))
    assert (rig.canaries, rig.status("a").health) == ({"a": 1}, "healthy")


def test_an_engine_that_counts_its_steps_needs_no_canary():
    rig = Traffic()
    for _ in range(4):
        rig.send(on="a", stream=False, decode_seconds=100, patience=600)
    for steps in range(30):
        rig.probe("a", steps=steps)
        rig.run(1, send=partial(rig.send, on="b"))
    assert not rig.canaries


def test_a_pod_whose_only_slot_has_a_long_reply_is_avoided_but_not_ejected():
    rig = Traffic()
    for _ in range(2):
        rig.send(on="a", stream=False, decode_seconds=100, patience=600)
    rig.servers["a"].free_at = rig.clock.now + 100
    rig.run(90)
    assert rig.status("a").is_out
    rig.run(30)
    assert (rig.status("a").is_out, rig.ejections) == (False, 0)


def test_a_tenant_that_always_hangs_up_on_one_pod_ejects_nothing():
    rig = Traffic()

    def send():
        rig.send(on="a", tenant="impatient", patience=0.2)
        rig.send(on="b")

    rig.run(60, send=send)
    assert (rig.status("a").health, rig.ejections) == ("healthy", 0)
    assert rig.router.is_available(rig.pods("a"), "other")


def test_healthy_pods_and_a_lone_one_get_no_canary():
    busy = Traffic()
    busy.run(30)
    alone = Traffic("a")
    alone.run(30, send=partial(alone.send, patience=0.1))
    assert busy.canaries == alone.canaries == {}


def test_timing_out_on_the_first_token_ejects_nothing_but_frees_an_alias_to_move():
    rig = Rig("ab")
    for _ in range(20):
        rig.serve(on="b")
        lease = rig.place(on="a")
        rig.wait(0.01)
        lease.release(outcome("server_error", status=504, error_code="first_token_timeout"))
    assert rig.status("a").ejections == 0
    assert not rig.router.is_available(rig.pods("a"), "")


@pytest.mark.parametrize("status", [500, 503])
def test_a_follow_up_that_keeps_failing_is_not_held_against_its_pod(status):
    rig = Rig("ab")
    for _ in range(50):
        rig.serve(on="b")
        fail(rig, "a", status=status, pinned_to=rig.fleet.at("a"))
    assert (rig.status("a").health, rig.status("a").problem) == ("healthy", "")
    assert rig.router.is_available(rig.pods("a"), "")


def test_a_pod_that_envoy_does_not_know_is_not_blamed_and_the_cause_shows():
    rig = Rig("ab")
    steering = SteeringWatch()
    skipped = 0
    for _ in range(300):
        lease = rig.place()
        if lease.pick.endpoint == "a":
            skipped += 1
            lease.served_by(rig.fleet.at("b"), attempts=1)
        rig.wait(0.1)
        lease.release(outcome())
        steering.record(outcome(pick=lease.pick, endpoint="b"))
    status = rig.status("a")
    assert (status.health, status.problem, status.full) == ("healthy", "unknown_to_envoy", False)
    assert 10 < steering.ignored == skipped < 35
    rig.serve(on="a")
    assert rig.status("a").problem == ""


@pytest.mark.parametrize(("attempts", "blamed"), [(None, 1), (1, 0), (2, 0), (3, 1)])
def test_a_pick_is_blamed_only_if_envoy_must_have_tried_it(attempts, blamed):
    rig = Rig("abc")
    lease = rig.place()
    lease.served_by(rig.fleet.at(lease.pick.fallbacks[1]), attempts)
    assert rig.status(lease.pick.endpoint).turned_away == blamed


def test_a_sleeping_pod_takes_no_requests_until_it_says_that_it_is_awake():
    rig = Traffic()
    changes = []
    rig.fleet.subscribe(lambda: changes.append(rig.fleet.at("a").takes_requests))
    rig.probe("a", asleep=True)
    rig.probe("a", is_reachable=None)
    assert (rig.status("a").health, rig.status("a").problem) == ("asleep", "asleep")
    assert not rig.router.is_available(rig.pods("a"), "")
    rig.probe("a")
    assert changes == [False, True]


def test_a_dead_idle_pod_is_out_and_a_slow_probe_is_not_death():
    rig = Traffic()
    rig.fleet.at("a").models = {"m": {}}
    for _ in range(2):
        rig.probe("a", is_reachable=False)
        rig.probe("b", is_reachable=None)
    assert [(rig.status(name).health, rig.status(name).problem) for name in "ab"] == [
        ("failing", "unreachable"),
        ("healthy", ""),
    ]
    assert {(pick.endpoint, pick.fallbacks) for pick in map(rig.serve, [b""] * 20)} == {("b", ())}
    assert not rig.router.is_available(rig.pods("a"), "")
    rig.probe("a")
    assert rig.status("a").health == "healthy"


def test_pods_that_only_our_probes_cannot_reach_stay_in_use():
    rig = Traffic("a")
    for _ in range(2):
        rig.probe("a", is_reachable=False)
    rig.run(2, send=rig.send_or_fall_back)
    for _ in range(5):
        rig.probe("a", is_reachable=False)
    assert (rig.went_elsewhere, rig.status("a").health) == (0, "healthy")


def test_a_restart_ends_an_ejection():
    rig = Traffic()
    rig.servers["a"].status = 500
    rig.run(100)
    assert (rig.status("a").health, rig.status("a").problem) == ("ejected", "errors")
    rig.probe("a", is_reachable=False)
    rig.probe("a")
    assert (rig.status("a").is_out, rig.status("a").problem) == (False, "")


def test_a_pod_is_not_called_failing_for_ever_for_want_of_traffic():
    rig = Rig("ab")
    fail(rig, "a", 3)
    assert rig.status("a").health == "failing"
    rig.wait(16)
    assert rig.status("a").health == "healthy"


@pytest.mark.parametrize("rate", [5, 100])
@pytest.mark.parametrize("pods", ["a", "ab", ascii_letters[:30]], ids=len)
@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.slow
def test_when_all_pods_fail_under_2_percent_of_1000_requests_do_and_traffic_returns(status, pods, rate):
    rig = Traffic(pods)
    for server in rig.servers.values():
        server.status = status
    rig.run(1000 / rate, rate, rig.send_or_fall_back)
    assert len(rig.failed_at) < 20
    for server in rig.servers.values():
        server.status = 200
    rig.run(45, 5, rig.send_or_fall_back)
    before = rig.went_elsewhere
    rig.run(5, 5, rig.send_or_fall_back)
    assert rig.went_elsewhere == before


@pytest.mark.parametrize("fault", ["hangs", "resets"])
def test_a_lone_pod_that_hangs_or_resets_is_left_for_a_fallback_until_it_mends(fault):
    rig = Traffic("a")
    setattr(rig.servers["a"], fault, True)
    rig.run(100, send=rig.send_or_fall_back)
    assert 0 < max(rig.failed_at) < 8
    setattr(rig.servers["a"], fault, False)
    rig.run(25, send=rig.send_or_fall_back)
    assert rig.router.is_available(rig.pods(), "")


def test_one_tenants_bad_requests_move_only_its_own_traffic():
    rig = Rig("ab")
    for name in "ab" * 20:
        fail(rig, name, tenant="careless")
    assert not rig.router.is_available(rig.pods(), "careless")
    assert rig.router.is_available(rig.pods(), "other")


def test_a_few_failing_pods_do_not_condemn_a_large_pool():
    rig = Traffic(ascii_letters[:12])
    for name in "abcdefg":
        rig.servers[name].status = 500
    rig.run(30, 5, rig.send_or_fall_back)
    assert rig.went_elsewhere == 0


def test_no_candidates_are_not_available():
    assert not Rig().router.is_available([], "")
