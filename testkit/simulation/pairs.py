"""Prefillers and decoders in virtual time, under our rule for splitting and under simpler ones."""

import random
from collections.abc import Callable, Sequence
from functools import partial

from extproc.config import LiveConfig
from extproc.config.schema import Config
from extproc.config.upstreams import Pool, Prefill
from extproc.routing.lease import Lease
from extproc.routing.splitting import SplitPlanner
from extproc.routing.verdict import Verdict
from testkit.simulation import engine
from testkit.simulation.playback import Flight, Pod
from testkit.simulation.policies import Clock, Production
from testkit.simulation.workloads import Call, PodSpec, Source, Workload

PREFILLERS = 2
DECODERS = 6
THRESHOLD_TOKENS = 2048
USUAL_TOKEN_SECONDS = 8.2e-3


class Splitting(Production):
    """The production router and planner. With a `threshold`, it splits just the prompts that lack so much."""

    def __init__(self, clock: Clock, threshold: float | None = None) -> None:
        super().__init__(clock)
        prefill = Prefill(when="cheaper" if threshold is None else "always")
        config = LiveConfig(Config(pools=(Pool(name="pool", endpoints=(), prefill=prefill),)))
        self._planner = SplitPlanner(config, self._fleet, self._router)
        self._threshold = threshold or 0

    def _send(self, flight: Flight, lease: Lease, send: Callable[[Pod], None]) -> None:
        if lease.uncached_tokens >= self._threshold:
            _, prefill = self._planner.plan(lease, is_required=False, shows_end=True, max_seconds=25)
            if prefill:
                flight.prefiller = self._pods[prefill.endpoint.address]
                flight.on_prefilled = partial(_finish, prefill)
        super()._send(flight, lease, send)


class Informed:
    """A rule that knows what no gateway can: each pod's exact backlog, and the length of every reply.

    It chooses the decoder and whether to split in one step, for the least delay to all tokens. A second of
    the wait for a first token counts `weight` times, so a sweep of that traces what can be had of both.
    """

    def __init__(self, clock: Clock, weight: float) -> None:
        self._clock = clock
        self._weight = weight
        self._prefillers: list[Pod] = []
        self._flights: dict[Pod, list[Flight]] = {}  # by decoder

    def set_pods(self, pods: Sequence[Pod]) -> None:
        self._prefillers = [pod for pod in pods if pod.spec.role == "prefill"]
        self._flights = {pod: [] for pod in pods if pod.spec.role != "prefill"}

    def route(self, flight: Flight, send: Callable[[Pod], None]) -> None:
        now = self._clock()
        call = flight.call
        prefiller = min(self._prefillers, key=lambda pod: pod.engine.backlog_seconds(now))
        reading = engine.prefill_seconds(call.prompt_tokens)
        costs: dict[tuple[Pod, Pod | None], float] = {}
        for decoder, others in self._flights.items():
            crowding = sum(self._crowding(call, other) for other in others)
            backlog = decoder.engine.backlog_seconds(now)
            moving = decoder.engine.transfer_seconds(call.whole_blocks, call.prompt_tokens)
            handed_over = prefiller.engine.backlog_seconds(now) + reading + moving
            costs[decoder, None] = crowding + reading * len(others) + self._weight * (backlog + reading)
            costs[decoder, prefiller] = crowding + self._weight * (
                max(backlog, handed_over) + engine.STEP_SECONDS
            )
        decoder, flight.prefiller = min(costs, key=costs.__getitem__)
        self._flights[decoder].append(flight)
        flight.on_end = lambda _: self._flights[decoder].remove(flight)
        send(decoder)

    def tick(self) -> None:
        pass

    def _crowding(self, call: Call, other: Flight) -> float:
        """The seconds by which two requests slow each other, in the steps that they share."""
        written = (self._clock() - other.first_token_at) / USUAL_TOKEN_SECONDS if other.first_token_at else 0
        steps = min(call.output_tokens, max(1, other.call.output_tokens - written))
        return (
            steps * (call.prompt_tokens + other.call.prompt_tokens) * engine.DECODE_SECONDS_PER_CONTEXT_TOKEN
        )


def _finish(prefill: Lease) -> None:
    prefill.first_token()
    prefill.end(Verdict.SUCCEEDED)


def _on_pairs(calls: list[Call]) -> Workload:
    return Workload(calls, [*[PodSpec(role="prefill")] * PREFILLERS, *[PodSpec()] * DECODERS])


def _unshared(seed: int, per_second: float, medians: Sequence[int]) -> Workload:
    source = Source(seed)
    sizes = random.Random(seed)
    arrivals = source.arrivals(per_second, round(80 * per_second))
    return _on_pairs(
        [source.call(at, (), source.skewed(sizes.choice(medians)), source.skewed(400)) for at in arrivals]
    )


# At a load of 1, splitting every request keeps the prefillers about 60% busy.
WORKLOADS: dict[str, Callable[[int, float], Workload]] = {
    "long prompts": lambda seed, load: _unshared(seed, 3.2 * load, [8000]),
    "short prompts": lambda seed, load: _unshared(seed, 20 * load, [200]),
    "mixed": lambda seed, load: _unshared(seed, 11 * load, [200, 200, 1000, 8000]),
}
RULES: dict[str, Callable[[Clock], Splitting]] = {
    "cheaper": Splitting,
    "never": partial(Splitting, threshold=float("inf")),
    "always": partial(Splitting, threshold=0),
    "threshold": partial(Splitting, threshold=THRESHOLD_TOKENS),
}
