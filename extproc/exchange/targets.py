"""Chooses among a route's targets, before anything is sent: Envoy cannot fall back for us afterwards."""

from collections.abc import Collection, Sequence
from enum import IntEnum, auto

from extproc.exchange.exchange import Exchange
from extproc.exchange.resolver import Resolver
from extproc.exchange.route import Route, RouteTarget
from extproc.fleet.catalog import context_length
from extproc.fleet.endpoint import Endpoint
from extproc.routing.provider_health import ProviderHealth
from extproc.routing.router import Router
from extproc.routing.waking import PoolWaker


class Obstacle(IntEnum):
    """Why a target cannot serve a request now. If all have one, the earliest here is the best bet."""

    FULL = auto()
    WAKING = auto()
    FAILING = auto()
    PROMPT_TOO_LONG = auto()
    NO_ENDPOINT = auto()


class TargetChooser:
    """Leads one request along its route. `target` is where it stands, and it never returns to one."""

    def __init__(
        self,
        exchange: Exchange,
        route: Route,
        resolver: Resolver,
        router: Router,
        waker: PoolWaker,
        providers: ProviderHealth,
    ) -> None:
        self.route = route
        self.target = route.targets[0]
        self._api = exchange.api
        self._tenant = exchange.principal.tenant
        self._context_tokens = _context_tokens(exchange)
        self._resolver = resolver
        self._router = router
        self._waker = waker
        self._providers = providers
        self._untried = list(route.targets[1:])
        self._first_obstacle: Obstacle | None = None
        if self._untried:
            self._choose_first()

    @property
    def can_move_on(self) -> bool:
        return bool(self._untried)

    @property
    def fallback_reason(self) -> str:
        """Why the request left its alias's own targets. Empty if it has not."""
        return self._first_obstacle.name.lower() if self._first_obstacle and self.target.is_fallback else ""

    def pools_passed_at_zero(self) -> list[str]:
        """The waking pools of the targets ahead of the present one."""
        if self.target is self.route.targets[0]:
            return []
        passed = self.route.targets[: self.route.targets.index(self.target)]
        return [pool for target in passed for pool in target.pools if self._waker.is_at_zero(pool)]

    def candidates(self, target: RouteTarget, subset: Collection[str] | None) -> Sequence[Endpoint]:
        """The target's endpoints that may take the request now."""
        endpoints = self._resolver.candidates(self._api, target.model, subset, self.route.pinned_to)
        endpoints = self._waker.open_among(endpoints)
        return self._resolver.fitting(self._context_tokens, target.model, endpoints)

    def move_on(self, waited_seconds: float, *, is_refused: bool = False) -> bool:
        """Goes to another target, if the present one keeps the request waiting and another can serve it."""
        patience = self.route.fallback_after_seconds
        obstacle = self._obstacle(self.target)
        if obstacle is None and (is_refused or (patience is not None and waited_seconds >= patience)):
            obstacle = Obstacle.FULL
        if obstacle is None:
            return False
        for target in self._untried:
            if self._obstacle(target) is None and (obstacle is not Obstacle.FULL or self._has_room(target)):
                self._first_obstacle = self._first_obstacle or obstacle
                self._untried.remove(target)
                self.target = target
                return True
        return False

    def _choose_first(self) -> None:
        obstacles = []
        for target in self.route.targets:
            if (obstacle := self._obstacle(target)) is None:
                break
            obstacles.append(obstacle)
        else:
            target = self.route.targets[obstacles.index(min(obstacles))]
        self.target = target
        self._first_obstacle = None if target is self.route.targets[0] else obstacles[0]
        self._untried = [each for each in self.route.targets if each is not target]

    def _obstacle(self, target: RouteTarget) -> Obstacle | None:
        if target.provider:
            return None if self._providers.is_available(target.model, self._tenant) else Obstacle.FAILING
        endpoints = self.candidates(target, None)
        if not endpoints:
            return Obstacle.WAKING if self._waker.wake_seconds(target.pools) else Obstacle.NO_ENDPOINT
        if all(context_length(endpoint, target.model) < self._context_tokens for endpoint in endpoints):
            return Obstacle.PROMPT_TOO_LONG
        return None if self._router.is_available(endpoints, self._tenant) else Obstacle.FAILING

    def _has_room(self, target: RouteTarget) -> bool:
        return target.provider is not None or self._router.has_room(self.candidates(target, None))


def _context_tokens(exchange: Exchange) -> int:
    """The context that the request needs, by estimate: its prompt, and the output that it allows."""
    if not exchange.api.generates_text:
        return 0
    return exchange.estimate.prompt_tokens // max(1, exchange.parsed.prompts) + (
        exchange.parsed.max_tokens or 0
    )
