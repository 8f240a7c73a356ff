"""Whether an endpoint is failing, slow or new.

A client can make a healthy server fail: llama.cpp answers 500 to some bad input. So failures alone eject
nobody. They send that tenant's next requests elsewhere, and an endpoint is ejected only if the others do
better with the same models than chance explains.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

State = Literal["healthy", "ramping", "slow", "failing", "ejected"]

MIN_STRIKES, MAX_STRIKES_WEIGHED = 5, 50
MAX_CHANCE = 1e-5
RETRY_SECONDS = 1
TENANTS_TO_CONCERN_ALL = 3
FIRST_EJECTION_SECONDS = 5
MAX_EJECTION_SECONDS = 300
MAX_NAMES = 64  # of tenants, and of models, in one streak

RAMP_SECONDS = 10
FIRST_SHARE = 0.1

MIN_PACE_SAMPLES = 5
PACE_SMOOTHING = 0.1
FORGET_PACE_SECONDS = 60
SLOW_RATIO = 1.25
MAX_SLOWNESS = 10


@dataclass(slots=True)
class Streak:
    """An endpoint's failures since its last success, and how the others have fared meanwhile."""

    began_at: float
    strikes: int = 0
    struck_at: float = -math.inf
    tenants: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    others_failed: int = 0
    others_succeeded: int = 0
    was_ejected: bool = False

    @property
    def is_beyond_chance(self) -> bool:
        """By the rule of succession: how likely so many strikes are, if it fails as often as the others."""
        failed, tried = self.others_failed + 1, self.others_failed + self.others_succeeded + 2
        chance = math.prod((failed + n) / (tried + n) for n in range(min(self.strikes, MAX_STRIKES_WEIGHED)))
        return self.strikes >= MIN_STRIKES and chance < MAX_CHANCE


class Health:
    def __init__(self) -> None:
        self.streak: Streak | None = None
        self.ejections = 0
        self.ejected_until = -math.inf
        self.ramp_until = -math.inf
        self.slowness = 1.0
        self._next_ejection_seconds = FIRST_EJECTION_SECONDS
        self._log_pace, self._pace_samples, self._paced_at = 0.0, 0, -math.inf

    def state(self, now: float) -> State:
        if now < self.ejected_until:
            return "ejected"
        if self.streak and self.streak.strikes > 1:
            return "failing"
        if now < self.ramp_until:
            return "ramping"
        return "slow" if self.slowness > SLOW_RATIO else "healthy"

    def is_resting(self, tenant: str, last_placed_at: float, now: float) -> bool:
        """After a failure, those it may concern try the endpoint only once a second."""
        streak = self.streak
        if streak is None or now - max(streak.struck_at, last_placed_at) >= RETRY_SECONDS:
            return False
        return tenant in streak.tenants or len(streak.tenants) >= TENANTS_TO_CONCERN_ALL or streak.was_ejected

    def share(self, now: float) -> float:
        """How much of the others' load it may carry while it ramps up."""
        return min(1, max(FIRST_SHARE, 1 - (self.ramp_until - now) / RAMP_SECONDS))

    def start_ramp(self, now: float) -> None:
        self.ramp_until = now + RAMP_SECONDS

    def succeed(self, now: float) -> None:
        self.streak = None
        if now > self.ejected_until + MAX_EJECTION_SECONDS:
            self._next_ejection_seconds = FIRST_EJECTION_SECONDS

    def fail(self, tenant: str, model: str, placed_at: float, now: float) -> bool:
        """Says whether the endpoint deserves ejection."""
        streak = self.streak = self.streak or Streak(now)
        for names, name in ((streak.tenants, tenant), (streak.models, model)):
            if len(names) < MAX_NAMES:
                names.add(name)
        # Requests that were sent together are one strike.
        if placed_at < streak.struck_at or now < self.ejected_until:
            return False
        streak.strikes, streak.struck_at = streak.strikes + 1, now
        return streak.is_beyond_chance

    def eject(self, now: float) -> int:
        """Gives the length in seconds."""
        assert self.streak is not None
        seconds = self._next_ejection_seconds
        self._next_ejection_seconds = min(2 * seconds, MAX_EJECTION_SECONDS)
        self.streak.was_ejected = True
        self.ejections += 1
        self.ejected_until = now + seconds
        self.start_ramp(self.ejected_until)
        return seconds

    def note_pace(self, seconds_per_token: float, now: float) -> None:
        if now - self._paced_at > FORGET_PACE_SECONDS:
            self._pace_samples = 0
        self._pace_samples, self._paced_at = self._pace_samples + 1, now
        change = math.log(seconds_per_token) - self._log_pace
        if self._pace_samples > MIN_PACE_SAMPLES:
            change = max(-1, min(1, change))  # one client that reads slowly says little
        self._log_pace += change * max(PACE_SMOOTHING, 1 / self._pace_samples)

    def pace(self, now: float) -> float | None:
        """Seconds for each output token. It is forgotten, so that a shunned endpoint is tried again."""
        known = self._pace_samples >= MIN_PACE_SAMPLES and now - self._paced_at < FORGET_PACE_SECONDS
        return math.exp(self._log_pace) if known else None

    def compare_pace(self, typical: float | None, now: float) -> None:
        pace = self.pace(now)
        self.slowness = min(MAX_SLOWNESS, max(1, pace / typical / SLOW_RATIO)) if pace and typical else 1
