"""Finds the servers that fail or are slow, by comparing each with its peers.

A client can make a healthy server fail: llama.cpp answers 500 to some bad input. So failures alone eject
nobody. They send that tenant's next requests elsewhere, and a server is ejected only if its peers do
better with the same models than chance explains. watchdog.py has the rules for hangs and resets.
"""

import math
import statistics
from collections import defaultdict

import structlog

from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.routing.health import (
    FIRST_EJECTION_SECONDS,
    RAMP_SECONDS,
    SLOW_RATIO,
    Breaks,
    Health,
    Problem,
    Streak,
)
from extproc.routing.open_request import OpenRequest
from extproc.routing.prefix_index import PrefixIndex
from extproc.routing.verdict import BREAKS, FAILURES, Verdict

MIN_STRIKES = 5
MAX_STRIKES_WEIGHED = 50
MAX_CHANCE = 1e-5
MAX_EJECTION_SECONDS = 300
MAX_NAMES = 64  # of tenants, and of models, in one streak
MAX_SLOWNESS = 10
MIN_REFUSED_PROBES = 2

_TURNING_AWAY = (Verdict.BUSY, Verdict.UNAVAILABLE, Verdict.PASSED_OVER)
_ERROR_REPLIES = (Verdict.FAILED, Verdict.BUSY, Verdict.UNAVAILABLE)

log = structlog.get_logger()


class OutlierDetector:
    """Owns every server's Health."""

    def __init__(self, fleet: Fleet, index: PrefixIndex) -> None:
        self.health: defaultdict[str, Health] = defaultdict(Health)  # by server
        self._fleet = fleet
        self._index = index
        self._streaks: dict[str, Streak] = {}  # so that a result is weighed against these servers alone

    def record_open(self, opened: OpenRequest) -> None:
        silence = self.health[opened.server].silence
        if not silence.requests:
            silence.since = opened.placed_at
            silence.model = opened.request.model
        silence.requests += 1

    def record_answer(self, opened: OpenRequest) -> None:
        """Takes a first token or a success, which show that the server takes requests and works on them."""
        health = self.health[opened.server]
        health.silence.requests = 0
        health.skips = 0
        health.turned_away_at = -math.inf
        if opened.placed_at > health.latest_answered:
            health.latest_answered = opened.placed_at
        if opened.placed_at > health.unreachable_since:
            health.is_unreachable = False  # to Envoy, whatever our probes meet
        if health.wait and not health.breaks.count:
            health.wait = None

    def record_end(self, opened: OpenRequest, verdict: Verdict, is_at_work: bool, now: float) -> None:
        """`is_at_work` says whether the server is running other requests."""
        health = self.health[opened.server]
        if verdict is Verdict.SUCCEEDED:
            self._record_success(opened, now)
            return
        if verdict in BREAKS:
            _add_break(health.breaks, opened, now)
        elif verdict in _ERROR_REPLIES:
            health.silence.requests = 0
        elif health.silence.requests and opened.placed_at >= health.silence.since:
            health.silence.requests -= 1  # it was never the engine's to answer
        if verdict is Verdict.SKIPPED:
            health.skips += 1
            health.skipped_at = now
        if verdict not in FAILURES:
            return
        # A 503 from a server that runs nothing is no sign of a full queue.
        if verdict in _TURNING_AWAY and (is_at_work or verdict is not Verdict.UNAVAILABLE):
            health.turned_away += 1
            health.turned_away_at = now
        else:
            health.turned_away_at = -math.inf
        # Being full is no fault, nor is a long prefill.
        is_excused = verdict is Verdict.TIMED_OUT or (verdict in _TURNING_AWAY and is_at_work)
        self._record_failure(opened, is_excused, now)

    def record_speed(self, server: str, seconds_per_token: float, now: float) -> None:
        self.health[server].speed.add(seconds_per_token, now)

    def record_whole_reply(self, server: str, now: float) -> None:
        """Ends all doubt that a server finishes replies, and any ejection that came of it."""
        health = self.health[server]
        health.silence.requests = 0
        health.wait = None
        if health.breaks.count:
            health.breaks = Breaks()
        if health.ejected_for:
            self._readmit(server, now)

    def record_probe(self, endpoint: Endpoint, now: float) -> None:
        health = self.health[endpoint.server]
        if endpoint.is_reachable is False:
            health.refused_probes += 1
            if health.refused_probes == MIN_REFUSED_PROBES:
                health.is_unreachable = True
                health.unreachable_since = now
                self._index.clear(endpoint.server)
        elif endpoint.is_reachable and health.refused_probes:
            # It has restarted, so what it did before is not held against it.
            health.refused_probes = 0
            health.is_unreachable = False
            health.turned_away_at = -math.inf
            self.record_whole_reply(endpoint.server, now)
            self._readmit(endpoint.server, now)

    def eject_until_answered(self, server: str, problem: Problem, now: float) -> None:
        """Ejects a server until it finishes a reply, which will be a canary's."""
        health = self.health[server]
        if not health.ejected_for:
            self._eject(server, problem, math.inf, now)
        health.ejected_for = problem

    def start_ramp(self, server: str, at: float) -> None:
        self.health[server].ramp_until = at + RAMP_SECONDS

    def compare_speeds(self, now: float) -> None:
        """Sets each server's slowness against the median of those in its pool that serve the same model."""
        groups = defaultdict(list)
        for endpoint in self._fleet.endpoints:
            base_model = next(iter(endpoint.models), "")
            groups[endpoint.pool, base_model].append(self.health[endpoint.server])
        for group in groups.values():
            speeds = {health: health.speed.seconds_per_token(now) for health in group}
            known = [seconds for seconds in speeds.values() if seconds]
            typical = statistics.median_low(known) if known else 0
            for health, seconds in speeds.items():
                health.slowness = min(MAX_SLOWNESS, max(1, seconds / typical / SLOW_RATIO)) if seconds else 1

    def forget(self, server: str) -> None:
        self.health.pop(server, None)
        self._streaks.pop(server, None)

    def _count_as_peer(self, opened: OpenRequest, failed: bool) -> None:
        """Adds a result to the evidence of each other server that was failing this model when it was sent."""
        for server, streak in self._streaks.items():
            is_comparable = opened.request.model in streak.models and opened.placed_at >= streak.began_at
            if is_comparable and server != opened.server:
                streak.peers_failed += failed
                streak.peers_succeeded += not failed

    def _record_success(self, opened: OpenRequest, now: float) -> None:
        health = self.health[opened.server]
        self._count_as_peer(opened, failed=False)
        self.record_answer(opened)
        self.record_whole_reply(opened.server, now)
        if health.streak:
            is_trial = health.streak.was_ejected and opened.placed_at > health.streak.struck_at
            if is_trial:
                self._readmit(opened.server, now)
            self._end_streak(opened.server)
        if now > health.ejected_until + MAX_EJECTION_SECONDS:
            health.next_ejection_seconds = FIRST_EJECTION_SECONDS

    def _record_failure(self, opened: OpenRequest, is_excused: bool, now: float) -> None:
        """An excused failure can move traffic to an alias's other targets, but never ejects."""
        health = self.health[opened.server]
        streak = self._streaks.setdefault(opened.server, Streak(now))
        health.streak = streak
        streak.failures += 1
        streak.failed_at = now
        _add_name(streak.tenants, opened.request.tenant)
        _add_name(streak.models, opened.request.model)
        if is_excused:
            return
        self._count_as_peer(opened, failed=True)
        if opened.placed_at < streak.struck_at or now < health.ejected_until:
            return
        streak.strikes += 1
        streak.struck_at = now
        if _is_beyond_chance(streak) and self._has_peer_in_service(opened.server, now):
            seconds = health.next_ejection_seconds
            health.next_ejection_seconds = min(2 * seconds, MAX_EJECTION_SECONDS)
            streak.was_ejected = True
            self._eject(opened.server, health.problem(now), seconds, now)

    def _end_streak(self, server: str) -> None:
        self.health[server].streak = None
        self._streaks.pop(server, None)

    def _has_peer_in_service(self, server: str, now: float) -> bool:
        pools = {endpoint.pool for endpoint in self._fleet.endpoints if endpoint.server == server}
        return any(
            peer.pool in pools and peer.server != server and not self.health[peer.server].is_out(now)
            for peer in self._fleet.endpoints
        )

    def _eject(self, server: str, problem: Problem, seconds: float, now: float) -> None:
        health = self.health[server]
        health.ejections += 1
        health.ejected_until = now + seconds
        self.start_ramp(server, health.ejected_until)
        self._index.clear(server)  # it will most likely come back from a restart
        address = server.rpartition("/")[2]
        length = {"seconds": seconds} if seconds < math.inf else {}
        log.warning("ejected a failing endpoint", endpoint=address, problem=problem, **length)

    def _readmit(self, server: str, now: float) -> None:
        health = self.health[server]
        health.ejected_for = ""
        self._end_streak(server)
        if now < health.ejected_until:
            health.ejected_until = now
            self.start_ramp(server, now)


def _is_beyond_chance(streak: Streak) -> bool:
    """Whether so many strikes are too unlikely for a server that fails as often as its peers.

    The chance is by the rule of succession, so a few results from the peers prove little.
    """
    failed = streak.peers_failed + 1
    tried = streak.peers_failed + streak.peers_succeeded + 2
    chance = math.prod((failed + n) / (tried + n) for n in range(min(streak.strikes, MAX_STRIKES_WEIGHED)))
    return streak.strikes >= MIN_STRIKES and chance < MAX_CHANCE


def _add_break(breaks: Breaks, opened: OpenRequest, now: float) -> None:
    if not breaks.count:
        breaks.first_at = now
    breaks.count += 1
    breaks.last_at = now
    if not opened.has_started:
        breaks.prompt_tokens += opened.request.prompt_tokens


def _add_name(names: set[str], name: str) -> None:
    if len(names) < MAX_NAMES:
        names.add(name)
