"""The traffic that policies are compared on. A prompt is a list of ids, each naming 512 tokens of text."""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from extproc.fleet.endpoint import Role
from extproc.local.simulated import BYTES_PER_TOKEN
from testkit.simulation.engine import BLOCK_TOKENS

TRACE_CLUMP_SECONDS = 3


@dataclass(slots=True)
class Call:
    at: float  # for a follow-up, the seconds after the reply before it
    ids: Sequence[int]  # an id only ever follows the same ids; the last may be a part of a block
    prompt_tokens: int
    output_tokens: int
    stream: bool = True
    follow_up: "Call | None" = None
    is_agent: bool = False
    history_tokens: int = 0  # of an agent's turn before, which this prompt begins with

    @property
    def whole_blocks(self) -> Sequence[int]:
        return self.ids[: self.prompt_tokens // BLOCK_TOKENS]

    def text(self) -> bytes:
        repeats = BLOCK_TOKENS * BYTES_PER_TOKEN // 16
        blocks = ((b"%-15x " % block) * repeats for block in self.ids)
        return b"".join(blocks)[: self.prompt_tokens * BYTES_PER_TOKEN]


@dataclass(frozen=True)
class PodSpec:
    cache_tokens: int = 450_000
    speed: float = 1
    max_running: int = 1024
    joins_at: float = 0
    dies_at: float = math.inf
    role: Role = "decode"


@dataclass
class Workload:
    calls: list[Call]
    pods: Sequence[PodSpec] = field(default_factory=lambda: [PodSpec()] * 8)


class Source:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._ids = itertools.count(1)

    def arrivals(self, per_second: float, count: int) -> Iterator[float]:
        return itertools.accumulate(self.random.expovariate(per_second) for _ in range(count))

    def text(self, tokens: int) -> list[int]:
        return list(itertools.islice(self._ids, math.ceil(tokens / BLOCK_TOKENS)))

    def skewed(self, median: int, spread: float = 0.7) -> int:
        return max(2, min(10 * median, round(self.random.lognormvariate(math.log(median), spread))))

    def call(self, at: float, shared: Sequence[int], own: int, output: int, stream: bool = True) -> Call:
        return Call(at, [*shared, *self.text(own)], len(shared) * BLOCK_TOKENS + own, output, stream)

    def mixed(self, per_second: float, count: int, stream: bool = True) -> list[Call]:
        """Documents of many lengths, a few of them popular, each with a question of its own."""
        documents = [self.text(self.skewed(6000)) for _ in range(300)]
        chosen = self.random.choices(documents, [1 / rank for rank in range(5, 305)], k=count)
        return [
            self.call(at, document, self.skewed(800, 1), self.skewed(250), stream)
            for at, document in zip(self.arrivals(per_second, count), chosen, strict=True)
        ]


def conversation(trace: Path, seed: int, rate: float) -> Workload:
    """A Mooncake trace. Its times come in clumps, so each is spread over the clump."""
    spread = random.Random(seed)
    rows = [json.loads(line) for line in trace.read_text("utf-8-sig").splitlines() if line.strip()]
    if not rows:
        raise ValueError("it has no lines")
    calls = [
        Call(
            (row["timestamp"] / 1000 + spread.uniform(0, TRACE_CLUMP_SECONDS)) / rate,
            row["hash_ids"],
            row["input_length"],
            max(1, row["output_length"]),
        )
        for row in rows
    ]
    return Workload(sorted(calls, key=lambda call: call.at), [PodSpec(1_000_000)] * 8)


def shared_prefixes(seed: int, load: float = 1) -> Workload:
    source = Source(seed)
    prefixes = [source.text(6144) for _ in range(150)]
    arrivals = source.arrivals(13 * load, 3000)
    return Workload([source.call(at, source.random.choice(prefixes), 1024, 1000) for at in arrivals])


def one_system_prompt(seed: int, load: float = 1) -> Workload:
    source = Source(seed)
    system = source.text(8192)
    return Workload([source.call(at, system, 512, 300) for at in source.arrivals(40 * load, 3000)])


def agents(seed: int, load: float = 1) -> Workload:
    """Sessions of 4 to 16 turns. Each turn adds a tool's result to the whole history."""
    source = Source(seed)
    systems = [source.text(4096) for _ in range(4)]
    sessions = []
    for at in source.arrivals(1.6 * load, 300):
        turn = source.call(at, source.random.choice(systems), source.skewed(2000), source.skewed(150))
        sessions.append(turn)
        for _ in range(source.random.randint(3, 15)):
            added = turn.prompt_tokens % BLOCK_TOKENS + turn.output_tokens + source.skewed(1000, 1)
            pause = source.random.expovariate(1 / 2)
            turn.follow_up = turn = source.call(pause, turn.whole_blocks, added, source.skewed(150))
    return Workload(sessions)


def long_decodes(seed: int, load: float = 1) -> Workload:
    source = Source(seed)
    arrivals = source.arrivals(10 * load, 3000)
    return Workload([source.call(at, (), source.skewed(600), source.skewed(2000)) for at in arrivals])


def unstreamed(seed: int, load: float = 1) -> Workload:
    return Workload(Source(seed).mixed(22 * load, 3000, stream=False))


def mixed_speeds(seed: int, load: float = 1) -> Workload:
    pods = [PodSpec(speed=speed) for speed in (1, 1, 1, 1, 1, 0.5, 0.5, 0.25)]
    return Workload(Source(seed).mixed(15 * load, 3000), pods)


def joining_and_dying(seed: int, load: float = 1) -> Workload:
    joining = [PodSpec(joins_at=at) for at in (40, 40, 100, 140)]
    pods = [*[PodSpec()] * 4, PodSpec(dies_at=70), PodSpec(dies_at=120), *joining]
    return Workload(Source(seed).mixed(17 * load, 3000), pods)


def few_slots(seed: int, load: float = 1) -> Workload:
    """Servers that run eight requests at a time and queue the rest, as llama.cpp does."""
    return Workload(Source(seed).mixed(14 * load, 3000), [PodSpec(max_running=8)] * 8)


GENERATED: dict[str, Callable[[int, float], Workload]] = {
    "shared prefixes": shared_prefixes,
    "one system prompt": one_system_prompt,
    "agents": agents,
    "long decodes": long_decodes,
    "unstreamed": unstreamed,
    "mixed speeds": mixed_speeds,
    "joining and dying": joining_and_dying,
    "few slots": few_slots,
}
