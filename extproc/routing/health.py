"""What is known of one server's health. The rules that compare it with its peers are in outliers.py."""

import math
from dataclasses import dataclass, field
from typing import Literal

State = Literal["healthy", "ramping", "slow", "failing", "ejected"]

RETRY_SECONDS = 1
TENANTS_TO_CONCERN_ALL = 3
FIRST_EJECTION_SECONDS = 5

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
    strikes: int = 0  # failures, of which requests that were sent together make one
    struck_at: float = -math.inf
    tenants: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    peers_failed: int = 0
    peers_succeeded: int = 0
    was_ejected: bool = False

    def concerns(self, tenant: str) -> bool:
        """Whether a tenant should expect to fail too. One tenant's bad input says nothing to the others."""
        return tenant in self.tenants or len(self.tenants) >= TENANTS_TO_CONCERN_ALL or self.was_ejected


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
    """One server's record. Only the OutlierDetector changes it."""

    def __init__(self) -> None:
        self.streak: Streak | None = None
        self.ejections = 0
        self.ejected_until = -math.inf
        self.next_ejection_seconds = FIRST_EJECTION_SECONDS
        self.ramp_until = -math.inf
        self.speed = DecodeSpeed()
        self.slowness = 1.0  # what its cost is multiplied by

    def state(self, now: float) -> State:
        if now < self.ejected_until:
            return "ejected"
        if self.streak and self.streak.strikes > 1:
            return "failing"
        if now < self.ramp_until:
            return "ramping"
        return "slow" if self.slowness > SLOW_RATIO else "healthy"

    def is_backing_off(self, tenant: str, last_placed_at: float, now: float) -> bool:
        """After a failure, the tenants that it concerns try the server only once a second."""
        streak = self.streak
        if streak is None:
            return False
        return now - max(streak.struck_at, last_placed_at) < RETRY_SECONDS and streak.concerns(tenant)

    def ramp_fraction(self, now: float) -> float:
        """The most load that it may carry while it ramps up, as a fraction of its busiest peer's."""
        return min(1, max(FIRST_RAMP_FRACTION, 1 - (self.ramp_until - now) / RAMP_SECONDS))
