"""Coding agents that work without a break, sized against the fleet's cache, and how a run of them is scored.

Each agent waits for its reply, so a slow router gets fewer requests. What counts is the turns that finish.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from testkit.simulation.engine import BLOCK_TOKENS
from testkit.simulation.playback import Flight
from testkit.simulation.workloads import Call, PodSpec, Source, Workload

PODS = [PodSpec()] * 4
SYSTEM_TOKENS = 8192
MEAN_OWN_TOKENS = 30_000  # of a turn's prompt, past the system prompt
START_SECONDS = 40  # agents join over this time
MEAN_PAUSE_SECONDS = 2
# Turns count if they finish between these times.
WARM_UP_SECONDS = 160
RUN_SECONDS = 360
WARM_SHARE = 0.75  # of the turn before
DISPLACED_SECONDS = 10


def coding_agents(
    seed: int, times_the_cache: float, chats_per_second: float = 0, *, alike: bool = False
) -> Workload:
    """Each agent does one task after another, and is at some point of its first when the run begins.

    Agents that are `alike` have one system prompt and all begin at the beginning, as suits a sticky router.
    """
    source = Source(seed)
    systems = [source.text(SYSTEM_TOKENS) for _ in range(1 if alike else 2)]
    count = round(times_the_cache * sum(pod.cache_tokens for pod in PODS) / MEAN_OWN_TOKENS)
    calls = []
    for _ in range(count):
        system = source.random.choice(systems)
        turns = list(_task(source, system))
        del turns[: 0 if alike else source.random.randrange(len(turns))]
        while len(turns) < RUN_SECONDS / MEAN_PAUSE_SECONDS:
            turns += _task(source, system)
        for turn, follow_up in pairwise(turns):
            turn.follow_up = follow_up
        turns[0].at = source.random.uniform(0, START_SECONDS)
        calls.append(turns[0])
    if chats_per_second:
        shared = source.text(1024)
        arrivals = source.arrivals(chats_per_second, round(chats_per_second * RUN_SECONDS))
        calls += [source.call(at, shared, source.skewed(500, 1), source.skewed(200)) for at in arrivals]
    return Workload(sorted(calls, key=lambda call: call.at), PODS)


def _task(source: Source, system: Sequence[int]) -> Iterator[Call]:
    """20 to 40 turns, each of which adds the last reply and a tool's result to the whole history."""
    ids = list(system)
    tokens = SYSTEM_TOKENS + source.skewed(2000)
    history = 0
    for _ in range(source.random.randint(20, 40)):
        ids = ids + source.text(tokens - len(ids) * BLOCK_TOKENS)
        output = source.skewed(150)
        pause = source.random.expovariate(1 / MEAN_PAUSE_SECONDS)
        yield Call(pause, ids, tokens, output, is_agent=True, history_tokens=history)
        history = tokens
        tokens += output + source.skewed(1000, 1)


AGENT_WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "1 × the cache": partial(coding_agents, times_the_cache=1),
    "1.5 × the cache": partial(coding_agents, times_the_cache=1.5),
    "3 × the cache": partial(coding_agents, times_the_cache=3),
    "1.5 × with chat": partial(coding_agents, times_the_cache=1.5, chats_per_second=4),
    "1.5 ×, all alike": partial(coding_agents, times_the_cache=1.5, alike=True),
}


@dataclass(frozen=True)
class Score:
    """Waits are for the first token, in seconds. A turn is warm or cold by what its pod found cached."""

    turns_per_second: float
    warm_wait: float  # the 99th percentile
    displaced: float  # the share of turns that some pod had cached on arrival, and that waited long
    cold_share: float
    cold_wait: float  # the median
    longest_wait: float  # of all turns, those still waiting at the end included
    refusals: float  # for each hundred finished turns
    chat_wait: float  # the mean

    @classmethod
    def of(cls, turns: Sequence[Flight]) -> "Score":
        counted = [turn for turn in turns if turn.ended_at > WARM_UP_SECONDS]
        agents = [turn for turn in counted if turn.call.is_agent]
        finished = [turn for turn in agents if turn.ended_at <= RUN_SECONDS]
        later = [turn for turn in finished if turn.call.history_tokens]
        warm = [_wait(turn) for turn in later if _is_warm(turn, turn.cached_tokens)]
        cold = [_wait(turn) for turn in later if not _is_warm(turn, turn.cached_tokens)]
        arrived_warm = [
            _wait(turn)
            for turn in agents
            if turn.arrived_at > WARM_UP_SECONDS
            and turn.cached_on_arrival
            and _is_warm(turn, turn.cached_on_arrival)
        ]
        return cls(
            turns_per_second=len(finished) / (RUN_SECONDS - WARM_UP_SECONDS),
            warm_wait=sorted(warm)[int(0.99 * len(warm))] if warm else 0,
            displaced=sum(wait > DISPLACED_SECONDS for wait in arrived_warm) / max(1, len(arrived_warm)),
            cold_share=len(cold) / max(1, len(finished)),
            cold_wait=statistics.median(cold or [0]),
            longest_wait=max(_wait(turn) for turn in agents),
            refusals=100 * sum(turn.refusals for turn in agents) / max(1, len(finished)),
            chat_wait=statistics.fmean([_wait(turn) for turn in counted if not turn.call.is_agent] or [0]),
        )


def _is_warm(turn: Flight, cached_tokens: int) -> bool:
    return cached_tokens >= WARM_SHARE * turn.call.history_tokens


def _wait(turn: Flight) -> float:
    """For the first token, over all of the client's tries, or until the run ended."""
    return (turn.first_token_at or RUN_SECONDS) - turn.arrived_at
