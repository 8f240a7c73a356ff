"""Coding agents that outgrow the fleet's cache: in virtual time, and through real routers."""

import asyncio
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import astuple
from functools import partial

import aiohttp
import uvloop

from bench.routing import replay
from extproc.config import Config
from extproc.config.tuning import AdmissionSettings
from extproc.telemetry import configure_logs
from testkit.simulation.agent_workloads import AGENT_WORKLOADS, PODS, RUN_SECONDS, Score
from testkit.simulation.playback import Flight, Simulation
from testkit.simulation.pods import modelled_pods
from testkit.simulation.policies import OURS, POLICIES, Production
from testkit.simulation.workloads import Call

PROTECTED = "with protectCache"
TARGETS = {OURS: 1, PROTECTED: 1.15}  # times the best rival's finished turns
REPLAY_SPEED = 2
MAX_LAG_SECONDS = 0.2  # a tenth of an agent's pause

_POLICIES = POLICIES | {
    PROTECTED: partial(Production, settings=Config(admission=AdmissionSettings(protect_cache=True)))
}
_PROTECTION = {
    "protectCache": True,
    "maxCacheWaitSeconds": AdmissionSettings().max_cache_wait_seconds / REPLAY_SPEED,
}
_ROUTERS: dict[str, Callable[[Sequence[str]], AbstractContextManager[str]]] = {
    "sglang-router": replay.sglang_router,
    OURS: partial(replay.behind_envoy, 1, False),
    PROTECTED: partial(replay.behind_envoy, 1, False, admission=_PROTECTION),
}

Scores = dict[str, dict[str, Score]]  # by workload, then router


def print_table(seeds: Sequence[int]) -> bool:
    """Says whether every target was met."""
    print(f"\nCoding agents in virtual time, over seeds {list(seeds)}. The pods are modelled.\n")
    scores: Scores = {}
    with ProcessPoolExecutor(initializer=configure_logs, initargs=("error",)) as workers:
        for name in AGENT_WORKLOADS:
            runs = list(workers.map(partial(_simulate, name), seeds))
            scores[name] = {policy: _mean([run[policy] for run in runs]) for policy in _POLICIES}
    return _report(scores)


def print_replay(seed: int) -> bool:
    """Every workload through every router, all side by side. Says whether every target was met."""
    print(f"\nCoding agents in real time, {REPLAY_SPEED} times faster. The pods are modelled.\n")
    workloads = {name: make(seed) for name, make in AGENT_WORKLOADS.items()}
    runs = [(workload, router) for workload in workloads for router in _ROUTERS]
    with ExitStack() as stack:
        pods = stack.enter_context(modelled_pods(len(runs) * len(PODS), PODS[0].cache_tokens, REPLAY_SPEED))
        routers = [_ROUTERS[router](pods[at :: len(runs)]) for at, (_, router) in enumerate(runs)]
        addresses = [stack.enter_context(router) for router in routers]
        clients = [_Clients(workloads[name].calls, at) for (name, _), at in zip(runs, addresses, strict=True)]
        uvloop.run(_run_all(clients))
    scores: Scores = {name: {} for name in workloads}
    for (name, router), each in zip(runs, clients, strict=True):
        scores[name][router] = Score.of(each.flights)
    all_met = _report(scores)
    lag = statistics.fmean(late for each in clients for late in each.lags)
    print(f"\nRequests left {lag:.3f} s late, on average.")
    if lag > MAX_LAG_SECONDS:
        print("The machine was too busy for these figures to mean anything.")
    return all_met and lag <= MAX_LAG_SECONDS


def _simulate(workload_name: str, seed: int) -> dict[str, Score]:
    workload = AGENT_WORKLOADS[workload_name](seed)
    scores = {}
    for name, policy in _POLICIES.items():
        simulation = Simulation(workload, policy, seed)
        simulation.run(RUN_SECONDS)
        scores[name] = Score.of(simulation.flights)
    return scores


def _mean(scores: Sequence[Score]) -> Score:
    return Score(*map(statistics.fmean, zip(*map(astuple, scores), strict=True)))


def _report(scores: Scores) -> bool:
    """Prints the best rival's row and ours for each workload."""
    print(
        "| Agents | Router | Turns a second | Against the rival | Warm wait (s) | Displaced | Cold turns "
        "| Cold wait (s) | Longest wait (s) | Refusals for 100 turns | Chat's wait (s) |"
    )
    print("|---" * 11 + "|")
    all_met = True
    for workload, row in scores.items():
        _, rival = max((score.turns_per_second, name) for name, score in row.items() if name not in TARGETS)
        for name in (rival, *TARGETS):
            score = row[name]
            ratio = score.turns_per_second / row[rival].turns_per_second
            met = ratio >= TARGETS.get(name, 1)
            all_met &= met
            against = f"{ratio:.2f}{'' if met else ' MISSED'}"
            chat = f"{score.chat_wait:.2f}" if score.chat_wait else ""
            displaced = f"{score.displaced:.1%}" if score.displaced else ""
            print(
                f"| {workload} | {name} | {score.turns_per_second:.2f} | {against} "
                f"| {score.warm_wait:.1f} | {displaced} | {score.cold_share:.0%} | {score.cold_wait:.0f} "
                f"| {score.longest_wait:.0f} | {score.refusals:.1f} | {chat} |"
            )
    return all_met


class _Clients:
    """One workload's clients, against one router. All times are the workload's, not the wall's."""

    def __init__(self, calls: Sequence[Call], address: str) -> None:
        self.flights: list[Flight] = []
        self.lags: list[float] = []
        self._calls = calls
        self._address = address
        self._began = 0.0

    async def run(self) -> None:
        self._began = time.monotonic()
        with suppress(TimeoutError):
            async with (
                replay.session(self._address) as http,
                asyncio.timeout(RUN_SECONDS / REPLAY_SPEED),
                asyncio.TaskGroup() as group,
            ):
                for call in self._calls:
                    group.create_task(self._converse(http, call))

    async def _converse(self, http: aiohttp.ClientSession, call: Call | None) -> None:
        ended_at = 0.0
        while call:
            flight = Flight(call, ended_at + call.at)
            await asyncio.sleep((flight.arrived_at - self._now()) / REPLAY_SPEED)
            self.lags.append(self._now() - flight.arrived_at)
            self.flights.append(flight)
            await self._send(http, flight)
            ended_at = flight.ended_at
            call = call.follow_up

    async def _send(self, http: aiohttp.ClientSession, flight: Flight) -> None:
        """Tries again after a 429 or 503, as the SDKs do."""
        while True:
            sent_at = self._now()
            try:
                first_token, _, flight.cached_tokens = await replay.send(http, flight.call)
            except aiohttp.ClientResponseError as error:
                if error.status not in (429, 503) or not error.headers:
                    raise
                flight.refusals += 1
                await asyncio.sleep(float(error.headers.get("retry-after", 1)) / REPLAY_SPEED)
            else:
                flight.first_token_at = sent_at + first_token * REPLAY_SPEED
                flight.ended_at = self._now()
                return

    def _now(self) -> float:
        return (time.monotonic() - self._began) * REPLAY_SPEED


async def _run_all(clients: Sequence[_Clients]) -> None:
    await asyncio.gather(*(each.run() for each in clients))
