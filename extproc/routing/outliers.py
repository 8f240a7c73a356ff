"""Finds the servers that fail or are slow, by comparing each with its peers.

A client can make a healthy server fail: llama.cpp answers 500 to some bad input. So failures alone eject
nobody. They send that tenant's next requests elsewhere, and a server is ejected only if its peers do
better with the same models than chance explains.
"""

import math
import statistics
from collections import defaultdict

import structlog

from extproc.fleet.registry import Fleet
from extproc.routing.health import FIRST_EJECTION_SECONDS, RAMP_SECONDS, SLOW_RATIO, Health, Streak
from extproc.routing.open_request import Ending, OpenRequest
from extproc.routing.prefix_index import PrefixIndex

MIN_STRIKES = 5
MAX_STRIKES_WEIGHED = 50
MAX_CHANCE = 1e-5
MAX_EJECTION_SECONDS = 300
MAX_NAMES = 64  # of tenants, and of models, in one streak
MAX_SLOWNESS = 10

log = structlog.get_logger()


class OutlierDetector:
    """Owns every server's Health."""

    def __init__(self, fleet: Fleet, index: PrefixIndex) -> None:
        self.health: defaultdict[str, Health] = defaultdict(Health)  # by server
        self._fleet = fleet
        self._index = index
        self._streaks: dict[str, Streak] = {}  # so that a result is weighed against these servers alone

    def record_end(self, opened: OpenRequest, ending: Ending, seconds_per_token: float, now: float) -> None:
        if seconds_per_token > 0:
            self.health[opened.server].speed.add(seconds_per_token, now)
        if ending is Ending.SUCCEEDED:
            self._count_as_peer(opened, failed=False)
            self._record_success(opened.server, now)
        elif ending is Ending.FAILED:
            self._count_as_peer(opened, failed=True)
            self._record_failure(opened, now)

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

    def _record_success(self, server: str, now: float) -> None:
        health = self.health[server]
        health.streak = None
        self._streaks.pop(server, None)
        if now > health.ejected_until + MAX_EJECTION_SECONDS:
            health.next_ejection_seconds = FIRST_EJECTION_SECONDS

    def _record_failure(self, opened: OpenRequest, now: float) -> None:
        health = self.health[opened.server]
        streak = self._streaks.setdefault(opened.server, Streak(now))
        health.streak = streak
        _add_name(streak.tenants, opened.request.tenant)
        _add_name(streak.models, opened.request.model)
        if opened.placed_at < streak.struck_at or now < health.ejected_until:
            return
        streak.strikes += 1
        streak.struck_at = now
        if _is_beyond_chance(streak) and self._has_peer_in_service(opened.server, now):
            self._eject(opened.server, streak, now)

    def _has_peer_in_service(self, server: str, now: float) -> bool:
        pools = {endpoint.pool for endpoint in self._fleet.endpoints if endpoint.server == server}
        return any(
            peer.pool in pools and peer.server != server and self.health[peer.server].ejected_until <= now
            for peer in self._fleet.endpoints
        )

    def _eject(self, server: str, streak: Streak, now: float) -> None:
        health = self.health[server]
        seconds = health.next_ejection_seconds
        health.next_ejection_seconds = min(2 * seconds, MAX_EJECTION_SECONDS)
        health.ejections += 1
        health.ejected_until = now + seconds
        streak.was_ejected = True
        self.start_ramp(server, health.ejected_until)
        self._index.caches[server].clear()  # it will most likely come back from a restart
        address = next(endpoint.address for endpoint in self._fleet.endpoints if endpoint.server == server)
        log.warning("ejected a failing endpoint", endpoint=address, seconds=seconds)


def _is_beyond_chance(streak: Streak) -> bool:
    """Whether so many strikes are too unlikely for a server that fails as often as its peers.

    The chance is by the rule of succession, so a few results from the peers prove little.
    """
    failed = streak.peers_failed + 1
    tried = streak.peers_failed + streak.peers_succeeded + 2
    chance = math.prod((failed + n) / (tried + n) for n in range(min(streak.strikes, MAX_STRIKES_WEIGHED)))
    return streak.strikes >= MIN_STRIKES and chance < MAX_CHANCE


def _add_name(names: set[str], name: str) -> None:
    if len(names) < MAX_NAMES:
        names.add(name)
