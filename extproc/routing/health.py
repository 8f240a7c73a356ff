"""What is known of one server's health. The rules that compare it with its peers are in outliers.py."""

import math
from dataclasses import dataclass, field
from typing import Literal

State = Literal["healthy", "ramping", "slow", "failing", "ejected", "asleep"]
Problem = Literal[
    "", "asleep", "unreachable", "silent", "resetting", "errors", "turning_away", "unknown_to_envoy"
]

RETRY_SECONDS = 1
TENANTS_TO_CONCERN_ALL = 3
FIRST_EJECTION_SECONDS = 5
MIN_SKIPS = 2
# With no new evidence, a server is no longer called failing, and one that turned a request away not full.
FAILING_LAPSES_SECONDS = 15
TURNING_AWAY_LAPSES_SECONDS = 5

RAMP_SECONDS = 10
FIRST_RAMP_FRACTION = 0.1

MIN_SPEED_SAMPLES = 5
SPEED_SMOOTHING = 0.1
FORGET_SPEED_SECONDS = 60
SLOW_RATIO = 1.25


@dataclass(slots=True)
class Streak:
    """A server's failures since its last success, and how its peers have fared meanwhile."""

    began_at: float
    failures: int = 0
    strikes: int = 0  # those that count towards ejection; requests that were sent together make one
    failed_at: float = -math.inf
    avoided_at: float = -math.inf  # when traffic last went elsewhere because of it
    struck_at: float = -math.inf
    tenants: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    peers_failed: int = 0
    peers_succeeded: int = 0
    was_ejected: bool = False

    def concerns(self, tenant: str) -> bool:
        """Whether a tenant should expect to fail too. One tenant's bad input says nothing to the others."""
        return tenant in self.tenants or len(self.tenants) >= TENANTS_TO_CONCERN_ALL or self.was_ejected


@dataclass(slots=True)
class Silence:
    """The requests sent to a server since it last answered any."""

    requests: int = 0
    since: float = 0
    model: str = ""  # of the first


@dataclass(slots=True)
class Breaks:
    """A server's requests that ended without a whole reply, since it last finished one."""

    count: int = 0
    first_at: float = 0
    last_at: float = 0
    prompt_tokens: int = 0  # which its engine may still be reading


@dataclass(slots=True)
class CanaryWait:
    """How long a doubted server has left our canaries unanswered."""

    since: float
    tokens_ahead: int  # the most that it may have had to read first
    is_overdue: bool = False


class DecodeSpeed:
    """A moving geometric mean of a server's seconds for each output token."""

    def __init__(self) -> None:
        self._log_mean = 0.0
        self._samples = 0
        self._sampled_at = -math.inf

    def add(self, seconds_per_token: float, now: float) -> None:
        if now - self._sampled_at > FORGET_SPEED_SECONDS:
            self._samples = 0
        self._samples += 1
        self._sampled_at = now
        change = math.log(seconds_per_token) - self._log_mean
        if self._samples > MIN_SPEED_SAMPLES:
            change = max(-1, min(1, change))  # one client that reads slowly says little
        self._log_mean += change * max(SPEED_SMOOTHING, 1 / self._samples)

    def seconds_per_token(self, now: float) -> float | None:
        """None without enough recent samples. Old ones lapse, so that a shunned server is tried again."""
        is_known = self._samples >= MIN_SPEED_SAMPLES and now - self._sampled_at < FORGET_SPEED_SECONDS
        return math.exp(self._log_mean) if is_known else None


class Health:
    """One server's record, which the OutlierDetector and the Watchdog keep."""

    def __init__(self) -> None:
        # From the ends of requests.
        self.streak: Streak | None = None
        self.turned_away = 0  # requests, ever
        self.turned_away_at = -math.inf  # unless it has answered since
        self.skips = 0  # picks of it that Envoy did not try, since it last answered
        self.skipped_at = -math.inf
        self.speed = DecodeSpeed()
        self.slowness = 1.0  # what its cost is multiplied by

        # For the Watchdog.
        self.silence = Silence()
        self.breaks = Breaks()
        self.latest_answered = -math.inf  # when the latest request that it has answered was placed
        self.wanted_at = -math.inf  # when a request that had somewhere else to go last considered it
        self.wait: CanaryWait | None = None
        self.canary_is_out = False
        self.canary_ended_at = -math.inf

        # From probes.
        self.refused_probes = 0  # in a row
        self.is_unreachable = False
        self.unreachable_since = math.inf

        # What follows from those.
        self.ejections = 0
        self.ejected_until = -math.inf
        self.ejected_for: Problem = ""  # set if the ejection lasts until a canary is answered
        self.next_ejection_seconds = FIRST_EJECTION_SECONDS
        self.ramp_until = -math.inf

    @property
    def is_unresponsive(self) -> bool:
        return bool(self.ejected_for) or (self.wait is not None and self.wait.is_overdue)

    def is_out(self, now: float) -> bool:
        """Whether it gets only the requests that no other server can take."""
        wait = self.wait
        return now < self.ejected_until or self.is_unreachable or (wait is not None and wait.is_overdue)

    def is_turning_away(self, last_placed_at: float, now: float) -> bool:
        """Whether it counts as full because it said so. It has room for one request a second, as a trial."""
        if now - self.turned_away_at >= TURNING_AWAY_LAPSES_SECONDS:
            return False
        return now - max(self.turned_away_at, last_placed_at) < RETRY_SECONDS

    def is_backing_off(self, tenant: str, last_placed_at: float, now: float) -> bool:
        """After a failure, the tenants that it concerns try it only once a second. After skips, all do."""
        if self.skips >= MIN_SKIPS and now - max(self.skipped_at, last_placed_at) < RETRY_SECONDS:
            return True
        streak = self.streak
        if streak is None:
            return False
        return now - max(streak.struck_at, last_placed_at) < RETRY_SECONDS and streak.concerns(tenant)

    def state(self, now: float) -> State:
        if now < self.ejected_until:
            return "ejected"
        if self.is_out(now) or self._is_failing(now):
            return "failing"
        if now < self.ramp_until:
            return "ramping"
        return "slow" if self.slowness > SLOW_RATIO else "healthy"

    def problem(self, now: float) -> Problem:
        """The main reason that it is out or gets few requests."""
        if self.is_unreachable:
            return "unreachable"
        if self.is_unresponsive:
            return self.ejected_for or "silent"
        if now < self.ejected_until or self._is_failing(now):
            return "errors" if self.turned_away_at == -math.inf else "turning_away"
        if now - self.turned_away_at < TURNING_AWAY_LAPSES_SECONDS:
            return "turning_away"
        if self.skips >= MIN_SKIPS and now - self.skipped_at < FAILING_LAPSES_SECONDS:
            return "unknown_to_envoy"
        return ""

    def ramp_fraction(self, now: float) -> float:
        """The most load that it may carry while it ramps up, as a fraction of its busiest peer's."""
        return min(1, max(FIRST_RAMP_FRACTION, 1 - (self.ramp_until - now) / RAMP_SECONDS))

    def _is_failing(self, now: float) -> bool:
        streak = self.streak
        if streak is None or (streak.strikes < 2 and streak.avoided_at < streak.began_at):
            return False
        return now - max(streak.failed_at, streak.avoided_at, self.ejected_until) < FAILING_LAPSES_SECONDS
