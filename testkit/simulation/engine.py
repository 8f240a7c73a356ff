"""A model of an inference engine, roughly an 8B model on an H100. It has no clock: a driver supplies time.

Continuous batching: each step decodes one token for every running request, then spends the rest of its token
budget on prefill, in arrival order. A request waits until its prompt and output fit the cache.
"""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

BLOCK_TOKENS = 512
STEP_TOKENS = 8192
STEP_SECONDS = 7e-3
DECODE_SECONDS_PER_CONTEXT_TOKEN = 43e-9
PREFILL_SECONDS_PER_TOKEN = 30e-6
PREFILL_SECONDS_PER_TOKEN_BEFORE = 1e-9
# From a prefiller to a decoder: 128 KiB a token at 200 Gbit/s, after a second call and a handshake.
TRANSFER_SECONDS = 10e-3
TRANSFER_SECONDS_PER_TOKEN = 5.2e-6


def prefill_seconds(tokens: int, after: int = 0) -> float:
    """To read so many tokens of a prompt, past the `after` that it has already."""
    return tokens * (PREFILL_SECONDS_PER_TOKEN + PREFILL_SECONDS_PER_TOKEN_BEFORE * (after + tokens / 2))


@dataclass(eq=False, slots=True)
class Job:
    blocks: Sequence[int]  # one for each whole block of the prompt; each names the prefix up to its end
    prompt_tokens: int
    output_tokens: int
    on_first_token: Callable[[], None]
    on_done: Callable[[], None]
    is_prefilled: bool = False  # another engine has read the prompt
    cached_tokens: int = 0
    computed_tokens: int = 0
    last_step: int = 0

    @property
    def private_tokens(self) -> int:
        return self.prompt_tokens - len(self.blocks) * BLOCK_TOKENS + self.output_tokens


class Engine:
    """Call `advance` when the time reaches `due`, which `submit` and `cancel` may bring forward."""

    def __init__(self, cache_tokens: int = 1_000_000, speed: float = 1, max_running: int = 1024) -> None:
        self.cache_tokens, self.speed, self.max_running = cache_tokens, speed, max_running
        self.due = math.inf
        self.waiting: deque[Job] = deque()
        self.busy_seconds = 0.0
        self.work_seconds = 0.0  # busy time without the fixed cost of each step
        self._prefilling: deque[Job] = deque()
        self._decoding: list[tuple[int, int, Job]] = []  # a heap, by last step
        self._cancelled: list[Job] = []
        self._order = itertools.count()
        self._pinned: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._private_tokens = self._context_tokens = self._step = 0
        # What is under way: one step with prefill in it, or a run of steps that only decode.
        self._began, self._steps, self._is_decode_run = 0.0, 0, False

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def cache_use(self) -> float:
        return self._used_tokens / self.cache_tokens

    def backlog_seconds(self, now: float) -> float:
        """How long it will be reading the prompts that it has."""
        jobs = [job for job in (*self._prefilling, *self.waiting) if not job.is_prefilled]
        unread = sum(
            prefill_seconds(job.prompt_tokens - job.computed_tokens, job.computed_tokens) for job in jobs
        )
        return unread / self.speed + (self.due - now if self._prefilling else 0)

    def hit_tokens(self, blocks: Sequence[int]) -> int:
        hits = itertools.takewhile(lambda block: block in self._pinned or block in self._evictable, blocks)
        return len(list(hits)) * BLOCK_TOKENS

    def transfer_seconds(self, blocks: Sequence[int], prompt_tokens: int) -> float:
        """How long it takes to fetch from a prefiller what it lacks of a prompt."""
        return TRANSFER_SECONDS + TRANSFER_SECONDS_PER_TOKEN * (prompt_tokens - self.hit_tokens(blocks))

    def submit(self, job: Job, now: float) -> None:
        self.waiting.append(job)
        if self.due == math.inf:
            self._plan(now)
        elif len(self.waiting) == 1:
            self._end_run_early(now)

    def cancel(self, job: Job, now: float) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        else:
            self._cancelled.append(job)
        self._end_run_early(now)

    def advance(self) -> None:
        now = self.due
        self.busy_seconds += now - self._began
        self.work_seconds += now - self._began - self._steps * STEP_SECONDS / self.speed
        self._step += self._steps
        self._context_tokens += self._steps * len(self._decoding)
        self._drop_cancelled()
        callbacks = []
        while self._prefilling and self._prefilling[0].computed_tokens == self._prefilling[0].prompt_tokens:
            job = self._prefilling.popleft()
            job.last_step = self._step + job.output_tokens - 1
            self._context_tokens += job.prompt_tokens + 1
            heapq.heappush(self._decoding, (job.last_step, next(self._order), job))
            callbacks.append(job.on_first_token)
        while self._decoding and self._decoding[0][0] <= self._step:
            job = heapq.heappop(self._decoding)[2]
            self._context_tokens -= job.prompt_tokens + job.output_tokens
            self._free(job)
            callbacks.append(job.on_done)
        self._plan(now)
        for callback in callbacks:
            callback()

    @property
    def _used_tokens(self) -> int:
        return len(self._pinned) * BLOCK_TOKENS + self._private_tokens

    def _plan(self, now: float) -> None:
        budget, reading, position = STEP_TOKENS - len(self._decoding), 0.0, 0
        while budget > 0 and (position < len(self._prefilling) or self._admit()):
            job = self._prefilling[position]
            tokens = min(budget, job.prompt_tokens - job.computed_tokens)
            reading += prefill_seconds(tokens, job.computed_tokens)
            job.computed_tokens += tokens
            budget -= tokens
            position += 1
        self._began, self._is_decode_run = now, not position
        if not self.running:
            self.due = math.inf
            return
        self._steps = self._decoding[0][0] - self._step if self._is_decode_run else 1
        self.due = now + self._decode_seconds(self._steps) + reading / self.speed

    def _decode_seconds(self, steps: int) -> float:
        context = steps * self._context_tokens + len(self._decoding) * steps * (steps - 1) / 2
        return (steps * STEP_SECONDS + context * DECODE_SECONDS_PER_CONTEXT_TOKEN) / self.speed

    def _end_run_early(self, now: float) -> None:
        """Shortens a run of decode steps so that it ends with the step that is under way."""
        if not self._is_decode_run or self.due == math.inf:
            return
        square = len(self._decoding) * DECODE_SECONDS_PER_CONTEXT_TOKEN / 2
        linear = STEP_SECONDS + self._context_tokens * DECODE_SECONDS_PER_CONTEXT_TOKEN - square
        elapsed = max(0, now - self._began) * self.speed
        done = (math.sqrt(linear**2 + 4 * square * elapsed) - linear) / (2 * square)
        self._steps = min(self._steps, int(done) + 1)
        self.due = self._began + self._decode_seconds(self._steps)

    def _admit(self) -> bool:
        if not self.waiting or self.running >= self.max_running:
            return False
        job, pinned, evictable = self.waiting[0], self._pinned, self._evictable
        needed = job.private_tokens + BLOCK_TOKENS * sum(block not in pinned for block in job.blocks)
        if self.running and self._used_tokens + needed > self.cache_tokens:
            return False
        # An engine always computes the last token, to have something to sample from.
        job.cached_tokens = min(self.hit_tokens(job.blocks), job.prompt_tokens - 1)
        job.computed_tokens = job.prompt_tokens - 1 if job.is_prefilled else job.cached_tokens
        for block in job.blocks:
            evictable.pop(block, None)
            pinned[block] = pinned.get(block, 0) + 1
        self._private_tokens += job.private_tokens
        while evictable and self._used_tokens + len(evictable) * BLOCK_TOKENS > self.cache_tokens:
            evictable.popitem(last=False)
        self._prefilling.append(self.waiting.popleft())
        return True

    def _free(self, job: Job) -> None:
        self._private_tokens -= job.private_tokens
        for block in reversed(job.blocks):  # so that tails are evicted first
            self._pinned[block] -= 1
            if not self._pinned[block]:
                del self._pinned[block]
                self._evictable[block] = None

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            job = self._cancelled.pop()
            if job in self._prefilling:
                self._prefilling.remove(job)
                self._free(job)
            elif any(entry[2] is job for entry in self._decoding):
                self._decoding = sorted(entry for entry in self._decoding if entry[2] is not job)
                self._context_tokens -= job.prompt_tokens + job.output_tokens - (job.last_step - self._step)
                self._free(job)
