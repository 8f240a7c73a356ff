"""What a replica does when it runs out of CPU: it asks for fewer chunks, and then refuses new requests."""

from collections import Counter
from collections.abc import Callable

from extproc.config import LiveConfig
from extproc.domain.values import Refusal

# A replica is short of CPU while it uses most of a core, or is late although it has work to do.
BUSY_CORES = 0.75
WORKING_CORES = 0.05
SHORT_LAG_SECONDS = 0.04
SHORT_AFTER_SECONDS = 3
SHED_AFTER_SECONDS = 5
# One long job is one late sample, and must not count for all of its length.
MAX_SAMPLE_SECONDS = 1
# The highest priority bears this many times the lag of the lowest.
TOP_PRIORITY_PATIENCE = 8
PRIORITY_MEMORY_SECONDS = 60
AUTO_TOKENS_PER_CHUNK = 8


class _Lasting:
    """Turns on once a condition has held `seconds` longer than it has not, and off after as long without."""

    def __init__(self, seconds: float) -> None:
        self.is_on = False
        self._seconds = seconds
        self._balance = 0.0

    def note(self, holds: bool, elapsed: float) -> None:
        change = min(elapsed, MAX_SAMPLE_SECONDS) if holds else -elapsed
        self._balance = max(0, min(self._balance + change, self._seconds))
        self.is_on = self._balance > 0 if self.is_on else self._balance == self._seconds


class OverloadGuard:
    """Judges from samples of the event loop's lag. Requests that are already open are never touched."""

    def __init__(self, config: LiveConfig, clock: Callable[[], float]) -> None:
        self.shed_by_priority: Counter[str] = Counter(batch=0)
        self.streams_with_larger_chunks = 0
        self._config = config
        self._clock = clock
        self._lag = 0.0
        self._shortage = _Lasting(SHORT_AFTER_SECONDS)
        self._overload = _Lasting(SHED_AFTER_SECONDS)
        self._priorities_seen_at: dict[int, float] = {}

    @property
    def is_short_of_cpu(self) -> bool:
        """Also in a lull between refusals, so that none is made while chunks are still small."""
        return self._shortage.is_on or self._overload.is_on

    def note_sample(self, lag: float, elapsed: float, cpu_seconds: float) -> None:
        """A timer fired `lag` late, and the process used `cpu_seconds` in the `elapsed` since the last."""
        max_lag = self._config.current.admission.max_lag_seconds
        is_overloaded = 0 < max_lag <= lag
        is_held_up = lag >= SHORT_LAG_SECONDS and cpu_seconds >= WORKING_CORES * elapsed
        self._lag = lag
        self._overload.note(is_overloaded, elapsed)
        self._shortage.note(is_overloaded or is_held_up or cpu_seconds >= BUSY_CORES * elapsed, elapsed)

    def tokens_per_chunk(self) -> int:
        """What to ask of the server for a stream that begins now."""
        setting = self._config.current.requests.tokens_per_chunk
        if setting == "auto":
            return AUTO_TOKENS_PER_CHUNK if self.is_short_of_cpu else 1
        return setting

    def check(self, priority: int, *, batch: bool) -> None:
        """Raises Refusal if the replica is too far behind for a new request of this priority."""
        if not batch:
            self._priorities_seen_at[priority] = self._clock()
        if not self._overload.is_on:
            return
        max_lag = self._config.current.admission.max_lag_seconds
        if max_lag and self._lag >= max_lag * (1 if batch else self._patience(priority)):
            self.shed_by_priority["batch" if batch else str(priority)] += 1
            message = "The gateway is short of CPU. Try again shortly."
            raise Refusal(503, "gateway_overloaded", message, {"retry-after": "1"})

    def _patience(self, priority: int) -> float:
        """From 1 for the lowest of the priorities that are sending requests, up to the highest's."""
        since = self._clock() - PRIORITY_MEMORY_SECONDS
        active = sorted(each for each, seen_at in self._priorities_seen_at.items() if seen_at >= since)
        return float(TOP_PRIORITY_PATIENCE ** (active.index(priority) / max(1, len(active) - 1)))
