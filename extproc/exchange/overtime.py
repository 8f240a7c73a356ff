"""Bills what llama.cpp goes on generating for an unstreamed request that has ended.

Up to b9222 it looks for a closed connection only after a second in which it has answered nobody, so on a busy
pod such a request runs to its end. All that shows of it is one request more than the gateway has there.
"""

import asyncio
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from extproc.domain.values import Outcome
from extproc.exchange.ending import Ending
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.engine_queue import Turn
from extproc.fleet.engines import engine_named
from extproc.routing.router import Router

if TYPE_CHECKING:
    from extproc.exchange.exchange import Exchange

POLL_SECONDS = 0.25
NOTICE_SECONDS = 1  # how long the engine takes to see a hang-up, at best
# A reading hides the request if another has ended since the one before, so it takes a few to show it gone.
UNSEEN_SECONDS = 5
MAX_SECONDS = 600
MAX_PER_ENDPOINT = 256


@dataclass(eq=False, slots=True)
class _Abandoned:
    tenant: str
    strangers: float  # requests that its pod may have, which are neither open nor watched


class OvertimeWatch:
    """Where it is unclear whose request still runs, nobody pays for it."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._abandoned: dict[Endpoint, list[_Abandoned]] = {}  # the latest comes last
        self._tasks: set[asyncio.Task[int]] = set()
        self._is_finishing = False

    def start(self, exchange: "Exchange", outcome: Outcome) -> asyncio.Task[int] | None:
        """A task that gives all the output to bill, once that is known. None if no engine may go on."""
        lease = exchange.placement.lease
        turn = exchange.placement.turn
        if not (lease and turn and outcome.usage and _may_go_on(exchange, outcome, lease.endpoint)):
            return None
        others = self._abandoned.setdefault(lease.endpoint, [])
        if len(others) >= MAX_PER_ENDPOINT:
            return None
        strangers = max(0, self._extra_requests(lease.endpoint) - len(others))
        abandoned = _Abandoned(outcome.request.tenant, strangers)
        others.append(abandoned)
        turn.is_over = False  # it keeps its place in the engine's queue
        task = asyncio.create_task(
            self._watch(exchange, lease.endpoint, turn, abandoned, outcome.usage.output)
        )
        task.add_done_callback(self._tasks.remove)
        self._tasks.add(task)
        return task

    async def finish(self) -> None:
        """Bills each for what has been seen so far."""
        self._is_finishing = True
        if self._tasks:
            await asyncio.wait(self._tasks)
            await asyncio.sleep(POLL_SECONDS)  # for their outcomes to be published

    async def _watch(
        self, exchange: "Exchange", endpoint: Endpoint, turn: Turn, abandoned: _Abandoned, billed: int
    ) -> int:
        clock = self._router.clock
        progress = endpoint.progress
        before = progress.latest_steps
        ended_at = seen_at = clock()
        seen_turn = copy(turn)
        try:
            while clock() < min(seen_at + UNSEEN_SECONDS, ended_at + MAX_SECONDS) and not self._is_finishing:
                await asyncio.sleep(POLL_SECONDS)
                load = endpoint.load
                if load is None or load.read_at <= seen_at:
                    continue
                if not (load.running or load.waiting):
                    break
                if self._is_surely_there(endpoint, abandoned):
                    seen_at = load.read_at
                    seen_turn = copy(turn)
        finally:
            turn.is_over = True
            self._forget(endpoint, abandoned)
        after = progress.latest_steps
        if seen_turn.is_waiting or not (before and after):
            return billed
        speed = progress.steps_per_second(seen_turn.began_at, seen_at)
        timed = exchange.estimate.usage_by_time(seen_at + NOTICE_SECONDS - seen_turn.began_at, speed)
        return min(timed.output, billed + round(after[1] - before[1]) * turn.choices)

    def _forget(self, endpoint: Endpoint, abandoned: _Abandoned) -> None:
        watched = self._abandoned[endpoint]
        watched.remove(abandoned)
        for each in watched:  # it may be the one that still runs
            each.strangers += each.tenant != abandoned.tenant
        if not watched:
            del self._abandoned[endpoint]

    def _is_surely_there(self, endpoint: Endpoint, abandoned: _Abandoned) -> bool:
        """Of one tenant's requests, the earliest are taken to end first."""
        watched = self._abandoned[endpoint]
        earlier = sum(each.tenant == abandoned.tenant for each in watched[: watched.index(abandoned)])
        return self._extra_requests(endpoint) - abandoned.strangers >= len(watched) - earlier

    def _extra_requests(self, endpoint: Endpoint) -> float:
        """At its latest reading, beyond those that are open on any replica."""
        state = self._router.load.states.get(endpoint.server)
        return state.foreign_requests - endpoint.progress.queue.extra_choices if state else 0


def _may_go_on(exchange: "Exchange", outcome: Outcome, endpoint: Endpoint) -> bool:
    if exchange.parsed.stream or not (exchange.api.generates_text and endpoint.load):
        return False
    if not engine_named(endpoint.engine).misses_hang_ups or (
        exchange.response and exchange.response.shows_work
    ):
        return False
    return Ending(outcome.result, outcome.status, error_code=outcome.error_code).is_broken_off
