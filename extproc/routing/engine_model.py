"""Small models of what goes on inside an engine, which we see only through first tokens and probes."""

import math

# Until the engine's own streams say otherwise.
DEFAULT_PREFILL_TOKENS_PER_SECOND = 20_000
MIN_TOKENS_TO_TIME = 2048
MIN_SECONDS_TO_TIME = 0.02

# While an engine that was queueing reports no queue, its capacity grows by these steps and then is unlimited.
FIRST_CAPACITY_STEP = 2
CAPACITY_STEP_FACTOR = 4
LAST_CAPACITY_STEP = 128

DEFAULT_ADAPTER_SLOTS = 4
MAX_ADAPTER_SLOTS = 256


class PrefillEstimate:
    """How many uncached prompt tokens an engine has yet to read.

    A stream's are pending until its first token. An unstreamed request shows no first token, so all
    prefill is also taken to drain at a rate that is measured from the streams.
    """

    def __init__(self) -> None:
        self.tokens_per_second: float = DEFAULT_PREFILL_TOKENS_PER_SECOND
        self.streamed_tokens = 0  # of streams with no first token; never more than is pending
        self._unstreamed_tokens = 0  # of open unstreamed requests
        self._backlog = 0.0
        self._backlog_at = 0.0

    def pending_tokens(self, now: float) -> float:
        backlog = self._backlog - (now - self._backlog_at) * self.tokens_per_second
        return backlog if backlog > self.streamed_tokens else self.streamed_tokens

    def add(self, tokens: int, stream: bool, now: float) -> float:
        """Gives the tokens that were pending ahead of these."""
        ahead = self.pending_tokens(now)
        self._backlog = ahead + tokens
        self._backlog_at = now
        if stream:
            self.streamed_tokens += tokens
        else:
            self._unstreamed_tokens += tokens
        return ahead

    def remove(self, tokens: int, stream: bool, now: float) -> None:
        if stream:
            self.streamed_tokens -= tokens
        else:
            self._unstreamed_tokens -= tokens
        self._backlog = min(self.pending_tokens(now), self.streamed_tokens + self._unstreamed_tokens)
        self._backlog_at = now

    def measure(self, tokens: int, tokens_ahead: float, seconds: float) -> None:
        """Moves the rate a little towards what one stream's wait for its first token shows."""
        if tokens >= MIN_TOKENS_TO_TIME and seconds > MIN_SECONDS_TO_TIME:
            ratio = (tokens_ahead + tokens) / seconds / self.tokens_per_second
            self.tokens_per_second *= min(2, max(0.5, ratio)) ** 0.1


class EngineCapacity:
    """How many of our requests an engine runs without queueing any. Unlimited until it is seen to queue."""

    def __init__(self) -> None:
        self.requests: float = math.inf
        self._step = FIRST_CAPACITY_STEP

    def observe(self, open_requests: int, waiting: float) -> None:
        """Takes a reading of the engine's queue."""
        if waiting:
            self.requests = open_requests - waiting
            self._step = FIRST_CAPACITY_STEP
        elif self._step > LAST_CAPACITY_STEP:
            self.requests = math.inf
        else:
            # Opening at once would move our queue, where priority counts, into the engine's.
            self.requests = max(self.requests, open_requests) + self._step
            self._step *= CAPACITY_STEP_FACTOR

    def raise_to(self, running: int) -> None:
        self.requests = max(self.requests, running)

    def forget(self) -> None:
        self.requests = math.inf


class RecentAdapters:
    """The LoRA adapters last sent to an engine, as many as it has slots. It lists only the busy ones."""

    def __init__(self) -> None:
        self._slots = DEFAULT_ADAPTER_SLOTS
        self._oldest_first: dict[str, None] = {}

    def __contains__(self, adapter: str) -> bool:
        return adapter in self._oldest_first

    def use(self, adapter: str) -> None:
        self._oldest_first.pop(adapter, None)
        self._oldest_first[adapter] = None
        while len(self._oldest_first) > self._slots:
            del self._oldest_first[next(iter(self._oldest_first))]

    def set_slots(self, slots: int) -> None:
        self._slots = min(MAX_ADAPTER_SLOTS, slots)
