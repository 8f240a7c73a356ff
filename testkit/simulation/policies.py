"""The production router, and its rivals as reimplemented from their published formulas and defaults."""

import itertools
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from extproc.config import Config, LiveConfig
from extproc.domain.values import Outcome, Request, Usage
from extproc.fleet.endpoint import Endpoint, EngineLoad, Member
from extproc.fleet.probes import BUSY_INTERVAL_SECONDS, IDLE_INTERVAL_SECONDS
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.lease import Lease
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router
from testkit.simulation.engine import BLOCK_TOKENS, Job
from testkit.simulation.playback import TICK_SECONDS, Flight, Pod, Policy
from testkit.simulation.workloads import Call

Clock = Callable[[], float]

CANARY_TOKENS = (20, 16)  # in and out
OURS = "llm-extproc"
_REQUEST = Request(id="", received_at=0, method="POST", path="", operation="chat", dialect="chat", tenant="")


class Production:
    """Drives the router and the admission queue as the sidecar does, by default with the default settings."""

    ranked_engines: tuple[str, ...] = ()

    def __init__(self, clock: Clock, settings: Config | None = None) -> None:
        config = LiveConfig(settings or Config())
        self._clock, self._fleet = clock, Fleet()
        self._router = Router(config, self._fleet, clock)
        self._admission = Admission(config, self._router)
        self._pods: dict[str, Pod] = {}
        self._candidates: list[Endpoint] = []
        self._ticks = itertools.count()

    def set_pods(self, pods: Sequence[Pod]) -> None:
        self._pods = {pod.name: pod for pod in pods}
        self._fleet.set_members("pool", self._members(pods))
        for endpoint in self._fleet.endpoints:
            endpoint.probed = True
        self._fleet.changed()
        self._candidates = [endpoint for endpoint in self._fleet.endpoints if endpoint.takes_requests]

    def route(self, flight: Flight, send: Callable[[Pod], None]) -> None:
        call, arrived_at = flight.call, self._clock()
        request = RoutingRequest(
            prompt=[memoryview(call.text())],
            prompt_tokens=call.prompt_tokens,
            stream=call.stream,
            body_bytes=4 * call.prompt_tokens,
            ranked_engines=self.ranked_engines,
        )
        ticket = self._admission.submit(request, lambda: self._candidates)

        def forward() -> None:
            if ticket.refusal:
                flight.retry_after(float(ticket.refusal.headers["retry-after"]))
                return
            lease, queued = ticket.lease, self._clock() - arrived_at
            assert lease is not None

            def release(succeeded: bool) -> None:
                began = flight.first_token_at if call.stream else None
                outcome = Outcome(
                    request=_REQUEST,
                    result="ok" if succeeded else "server_error",
                    status=200,
                    model="",
                    usage=Usage(call.prompt_tokens, call.output_tokens, flight.cached_tokens)
                    if succeeded
                    else None,
                    duration=self._clock() - arrived_at,
                    queued=queued,
                    first_token=max(0, began - arrived_at) if began else None,
                )
                lease.release(outcome)

            flight.on_first_token, flight.on_end = lease.first_token, release
            self._send(flight, lease, send)

        if ticket.lease or ticket.refusal:
            forward()
        else:
            ticket.on_decided = forward

    def tick(self) -> None:
        tick = next(self._ticks)
        for endpoint in self._fleet.endpoints:
            interval = BUSY_INTERVAL_SECONDS if self._router.busy_among([endpoint]) else IDLE_INTERVAL_SECONDS
            if endpoint.load is None or self._clock() - endpoint.load.read_at > interval - TICK_SECONDS / 2:
                endpoint.set_load(self._read(endpoint.address))
                self._router.observe(endpoint)
        if tick % round(1 / TICK_SECONDS) == 0:
            self._router.tick()
        for endpoint, _ in self._router.watchdog.due():
            answered = partial(self._router.watchdog.answered, endpoint)
            canary = Job([], *CANARY_TOKENS, on_first_token=lambda: None, on_done=answered)
            self._pods[endpoint.address].engine.submit(canary, self._clock())
        self._admission.tick()

    def _members(self, pods: Sequence[Pod]) -> list[Member]:
        return [Member(pod.name, pod.name, pod.name, role=pod.spec.role) for pod in pods]

    def _send(self, flight: Flight, lease: Lease, send: Callable[[Pod], None]) -> None:
        send(self._pods[lease.endpoint.address])

    def _read(self, name: str) -> EngineLoad:
        engine = self._pods[name].engine
        return EngineLoad(
            read_at=self._clock(),
            waiting=len(engine.waiting),
            running=engine.running,
            cache_use=engine.cache_use,
            cache_tokens=engine.cache_tokens,
        )


@dataclass(eq=False)
class _View:
    """What a rival knows of a pod. Its index is exact to the block and sized to the real cache."""

    pod: Pod
    requests: int = 0
    pending: int = 0
    waiting: int = 0
    cache_use: float = 0
    turn: int = 0
    index: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def uncached(self, call: Call) -> int:
        matched = itertools.takewhile(self.index.__contains__, call.whole_blocks)
        return call.prompt_tokens - BLOCK_TOKENS * len(list(matched))

    def remember(self, call: Call) -> None:
        for block in reversed(call.whole_blocks):
            self.index[block] = None
            self.index.move_to_end(block)
        while len(self.index) * BLOCK_TOKENS > self.pod.engine.cache_tokens:
            self.index.popitem(last=False)


# Gives each pod's cost, from the uncached tokens on each and the prompt's length.
Rule = Callable[[dict[_View, int], int], dict[_View, float]]


class Rival:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._views: dict[Pod, _View] = {}
        self._turns = itertools.count(1)

    def set_pods(self, pods: Sequence[Pod]) -> None:
        self._views = {pod: self._views.get(pod) or _View(pod) for pod in pods}

    def route(self, flight: Flight, send: Callable[[Pod], None]) -> None:
        uncached = {view: view.uncached(flight.call) for view in self._views.values()}
        costs = self._rule(uncached, flight.call.prompt_tokens)
        view = min(costs, key=lambda each: (costs[each], random.random()))
        pending = uncached[view]
        view.requests, view.pending, view.turn = view.requests + 1, view.pending + pending, next(self._turns)
        view.remember(flight.call)

        def first_token() -> None:
            nonlocal pending
            view.pending, pending = view.pending - pending, 0

        def end(_succeeded: bool) -> None:
            first_token()
            view.requests -= 1

        flight.on_first_token, flight.on_end = first_token, end
        send(view.pod)

    def tick(self) -> None:
        for pod, view in self._views.items():
            view.waiting, view.cache_use = len(pod.engine.waiting), pod.engine.cache_use


def _round_robin(uncached: dict[_View, int], _tokens: int) -> dict[_View, float]:
    return {view: view.turn for view in uncached}


def _least_requests(uncached: dict[_View, int], _tokens: int) -> dict[_View, float]:
    return {view: view.requests for view in uncached}


def _llm_d_default(uncached: dict[_View, int], tokens: int) -> dict[_View, float]:
    longest, shortest = max(view.waiting for view in uncached), min(view.waiting for view in uncached)

    def score(view: _View) -> float:
        queue = (longest - view.waiting) / (longest - shortest) if longest > shortest else 1
        return 2 * queue + 2 * (1 - view.cache_use) + 3 * (1 - uncached[view] / tokens)

    return {view: -score(view) for view in uncached}


def _llm_d_guides(uncached: dict[_View, int], tokens: int) -> dict[_View, float]:
    sticky = [view for view in uncached if uncached[view] <= 0.2 * tokens]
    rest = [view.pending for view in uncached if view not in sticky]
    if not sticky or (rest and min(view.pending for view in sticky) - min(rest) > 286_700):
        sticky = list(uncached)
    return {view: view.pending + uncached[view] for view in sticky}


def _lmetric(uncached: dict[_View, int], _tokens: int) -> dict[_View, float]:
    return {view: (view.pending + tokens) * (view.requests + 1) for view, tokens in uncached.items()}


POLICIES: dict[str, Callable[[Clock], Policy]] = {
    "round-robin": lambda _: Rival(_round_robin),
    "least-requests": lambda _: Rival(_least_requests),
    "llm-d default": lambda _: Rival(_llm_d_default),
    "llm-d guides": lambda _: Rival(_llm_d_guides),
    "LMetric": lambda _: Rival(_lmetric),
    OURS: Production,
}
