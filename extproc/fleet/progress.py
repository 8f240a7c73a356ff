"""Evidence that a server is getting work done, which tells one that hangs from one that is slow."""

import math
from collections import deque

from extproc.fleet.engine_queue import EngineQueue

_MAX_READING_AGE_SECONDS = 5
_READINGS_KEPT = 64
_MIN_SECONDS_TO_TIME = 1

StepReading = tuple[float, float]  # a time, and the count of steps then


class Progress:
    """When one endpoint was last seen to work: by a reply, or by its engine's count of steps."""

    def __init__(self) -> None:
        self.worked_at = -math.inf
        self.queue = EngineQueue()
        self._owed_since = math.inf  # when the oldest request was sent that has seen no sign of life
        self._reading: tuple[float, float | None] | None = None
        self._first_read_at = math.inf
        self._read_at = -math.inf
        self._token_steps: deque[StepReading] = deque(maxlen=_READINGS_KEPT)

    def note_sent(self, now: float) -> None:
        self._owed_since = min(self._owed_since, now)

    def note_response(self, now: float, is_work: bool) -> None:
        """An error is no work, and nor are a stream's headers: a server sends both while its engine hangs."""
        self._owed_since = math.inf
        if is_work:
            self.worked_at = max(self.worked_at, now)

    def note_reading(
        self, read_at: float, steps: float, cache_use: float | None, is_step_a_token: bool
    ) -> None:
        """The cache's use is watched too, since vLLM counts no step for a chunk of a long prefill."""
        if self._reading is None:
            self._first_read_at = read_at
        elif self._reading != (steps, cache_use):
            self.note_response(read_at, is_work=True)
        self._reading = (steps, cache_use)
        self._read_at = read_at
        if is_step_a_token:
            self._token_steps.append((read_at, steps))

    @property
    def latest_steps(self) -> StepReading | None:
        """None unless each of the engine's steps is a token for every running request."""
        return self._token_steps[-1] if self._token_steps else None

    def steps_since(self, start: float, reading_before: StepReading) -> float:
        """The steps from a time on, given the latest reading at that time."""
        read_at, steps = self.latest_steps or reading_before
        if read_at <= start:
            return 0
        return (steps - reading_before[1]) * (read_at - start) / (read_at - reading_before[0])

    def steps_per_second(self, start: float, end: float) -> float | None:
        """How fast the engine generated for each running request in that time, if its readings show that."""
        readings = [reading for reading in self._token_steps if start <= reading[0] <= end]
        if not readings:
            return None
        seconds = readings[-1][0] - readings[0][0]
        steps = readings[-1][1] - readings[0][1]
        return steps / seconds if seconds >= _MIN_SECONDS_TO_TIME and steps > 0 else None

    def seconds_stalled(self, sent_at: float, now: float) -> float | None:
        """How long the engine is known to have taken no step while it had a request.

        None unless there is a recent count of its steps, taken after it was sent something.
        """
        owed_since = min(self._owed_since, sent_at)
        if self._read_at <= owed_since or now - self._read_at > _MAX_READING_AGE_SECONDS:
            return None
        return self._read_at - max(owed_since, self.worked_at, self._first_read_at)

    def seconds_unresponsive(self, sent_at: float, now: float) -> float:
        """How long it has owed a reply while its count of steps, readable until then, could not be read."""
        since = max(min(self._owed_since, sent_at), self.worked_at)
        if (
            self._read_at < since - _MAX_READING_AGE_SECONDS
            or now - self._read_at <= _MAX_READING_AGE_SECONDS
        ):
            return 0
        return now - since
