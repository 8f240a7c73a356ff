"""Plays a workload against modelled pods in virtual time."""

import heapq
import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Protocol

from testkit.simulation.engine import Engine, Job
from testkit.simulation.workloads import Call, PodSpec, Workload

TICK_SECONDS = 0.05


@dataclass(eq=False)
class Flight:
    """One attempt at a call. A policy sets the two hooks to hear how it goes."""

    call: Call
    arrived_at: float
    first_token_at: float | None = None
    ended_at: float = math.inf
    cached_tokens: int = 0
    cached_on_arrival: int = 0  # on any pod; known only for a turn with a history, in virtual time
    refusals: int = 0
    retry_after: Callable[[float], None] = lambda seconds: None  # for a policy that refuses it
    on_first_token: Callable[[], None] = lambda: None
    on_end: Callable[[bool], None] = lambda succeeded: None
    prefiller: "Pod | None" = None  # a policy that splits it sets these two
    on_prefilled: Callable[[], None] = lambda: None


@dataclass(eq=False)
class Pod:
    name: str
    engine: Engine
    spec: PodSpec
    flights: dict[Flight, None] = field(default_factory=dict)


class Policy(Protocol):
    def set_pods(self, pods: Sequence[Pod]) -> None: ...

    def route(self, flight: Flight, send: Callable[[Pod], None]) -> None:
        """Calls `send`, now or later."""

    def tick(self) -> None: ...


@dataclass(frozen=True)
class Result:
    """Means, in seconds."""

    first_token: float
    end_to_end: float
    cache_hits: float  # the share of prompt tokens

    @classmethod
    def mean(cls, results: Sequence["Result"]) -> "Result":
        return cls(*map(statistics.fmean, zip(*(vars(each).values() for each in results), strict=True)))


class Simulation:
    def __init__(
        self, workload: Workload, policy: Callable[[Callable[[], float]], Policy], seed: int
    ) -> None:
        random.seed(seed)
        self.now = 0.0
        self.flights: list[Flight] = []
        self._policy = policy(lambda: self.now)
        self._pods: list[Pod] = []
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._unfinished = len(workload.calls)
        self._first_tokens: list[float] = []
        self._durations: list[float] = []
        self._prompt_tokens = self._cached_tokens = 0
        for number, spec in enumerate(workload.pods):
            self._at(spec.joins_at, partial(self._join, f"pod-{number}", spec))
        for call in workload.calls:
            self._at(call.at, partial(self._arrive, call, call.at))
        self._at(0, self._tick)

    def run(self, seconds: float = math.inf) -> Result:
        due = attrgetter("engine.due")
        while self._unfinished and self.now < seconds:
            soonest = min(self._pods, key=due, default=None)
            if soonest and soonest.engine.due <= self._events[0][0]:
                self.now = soonest.engine.due
                soonest.engine.advance()
            else:
                self.now, _, event = heapq.heappop(self._events)
                event()
        means = map(statistics.fmean, (self._first_tokens, self._durations))
        return Result(*means, self._cached_tokens / self._prompt_tokens)

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def _tick(self) -> None:
        self._at(self.now + TICK_SECONDS, self._tick)
        self._policy.tick()

    def _join(self, name: str, spec: PodSpec) -> None:
        pod = Pod(name, Engine(spec.cache_tokens, spec.speed, spec.max_running), spec)
        self._pods.append(pod)
        self._policy.set_pods(self._pods)
        self._at(spec.dies_at, partial(self._die, pod))

    def _die(self, pod: Pod) -> None:
        """Its clients ask again, and their clocks run on."""
        self._pods.remove(pod)
        self._policy.set_pods(self._pods)
        for flight in pod.flights:
            flight.on_end(False)
            self._arrive(flight.call, flight.arrived_at, flight.first_token_at)

    def _arrive(self, call: Call, arrived_at: float, first_token_at: float | None = None) -> None:
        flight = Flight(call, arrived_at, first_token_at)
        if call.history_tokens:
            flight.cached_on_arrival = max(pod.engine.hit_tokens(call.whole_blocks) for pod in self._pods)
        self.flights.append(flight)
        route = partial(self._policy.route, flight, partial(self._send, flight))

        def retry_after(seconds: float) -> None:
            flight.refusals += 1
            self._at(self.now + seconds, route)

        flight.retry_after = retry_after
        route()

    def _send(self, flight: Flight, pod: Pod) -> None:
        """A prefiller makes one token, and the decoder then fetches the prompt's blocks."""
        if flight.prefiller is None:
            return self._submit(flight, pod)
        blocks, tokens = flight.call.whole_blocks, flight.call.prompt_tokens

        def transfer() -> None:
            flight.on_prefilled()
            self._at(
                self.now + pod.engine.transfer_seconds(blocks, tokens), partial(self._submit, flight, pod)
            )

        return flight.prefiller.engine.submit(Job(blocks, tokens, 1, lambda: None, transfer), self.now)

    def _submit(self, flight: Flight, pod: Pod) -> None:
        call = flight.call

        def first_token() -> None:
            flight.first_token_at = flight.first_token_at or self.now
            if call.stream:
                flight.on_first_token()

        def done() -> None:
            assert flight.first_token_at is not None
            del pod.flights[flight]
            self._first_tokens.append(flight.first_token_at - flight.arrived_at)
            self._durations.append(self.now - flight.arrived_at)
            self._prompt_tokens += call.prompt_tokens
            self._cached_tokens += job.cached_tokens
            flight.ended_at = self.now
            flight.cached_tokens = job.cached_tokens
            flight.on_end(True)
            if call.follow_up:
                at = self.now + call.follow_up.at
                self._at(at, partial(self._arrive, call.follow_up, at))
            else:
                self._unfinished -= 1

        job = Job(call.whole_blocks, call.prompt_tokens, call.output_tokens, first_token, done)
        job.is_prefilled = flight.prefiller is not None
        pod.flights[flight] = None
        pod.engine.submit(job, self.now)
