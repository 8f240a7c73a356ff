"""Asks each endpoint which models it serves and how loaded it is."""

import asyncio
import errno
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import aiohttp
import msgspec
import structlog
from msgspec.structs import replace
from yarl import URL

from extproc.config import Config, LiveConfig
from extproc.fleet.cards import CardReader
from extproc.fleet.endpoint import Endpoint, EngineLoad, ModelCard
from extproc.fleet.engines import engine_named, engine_owning, read_load
from extproc.fleet.registry import Fleet

TICK_SECONDS = 0.05
BUSY_INTERVAL_SECONDS = 0.2
IDLE_INTERVAL_SECONDS = 2
MODELS_INTERVAL_SECONDS = 10
IDLE_STEP_SECONDS = 0.25  # those two fall due in steps, since probes that run in a row cost less
RETRY_SECONDS = 1
TIMEOUT_SECONDS = 3
CONNECT_TIMEOUT = aiohttp.ClientTimeout(sock_connect=2)
# In a large fleet, busy endpoints are read less often, to keep to about these rates.
BUSY_PROBES_PER_SECOND = 50
QUEUEING_PROBES_PER_SECOND = 100  # requests may be waiting on their next reading
MAX_PROBES_PER_TICK = 16
# How long past its time we wait for the replica that should probe an endpoint, before we do it ourselves.
STAND_IN_SECONDS = 2
MAX_PAGE_BYTES = 8 * 1024 * 1024

_UNREACHABLE_ERRORS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)

log = structlog.get_logger()


class ProbeFailed(Exception):
    """`is_reachable` is as on Endpoint."""

    def __init__(self, message: str, is_reachable: bool | None = True) -> None:
        super().__init__(message)
        self.is_reachable = is_reachable


class _Settings(msgspec.Struct):
    dp_size: int
    attn_dp_size: int = 1


@dataclass(slots=True)
class _Schedule:
    """Of one page of one endpoint."""

    path: str
    last: float = float("-inf")
    failures: int = 0
    ranks: int | None = None  # by the engine's settings, once they have been asked for
    task: asyncio.Task[None] | None = None


class LoadListener(Protocol):
    """The router, as the probes see it."""

    def busy_among(self, endpoints: Iterable[Endpoint]) -> list[Endpoint]: ...

    def observe(self, endpoint: Endpoint) -> None: ...


class ProbeSharing(Protocol):
    """The part of routing's Replication by which replicas divide the probing."""

    def is_ours_to_probe(self, endpoint: Endpoint) -> bool: ...

    def load_read(self, endpoint: Endpoint) -> None: ...

    def models_read(self, endpoint: Endpoint, models: dict[str, ModelCard] | None) -> None: ...


class Prober:
    """Keeps each endpoint's models and load current, from its own probes and other replicas'."""

    def __init__(
        self,
        config: LiveConfig,
        fleet: Fleet,
        http: aiohttp.ClientSession,
        listener: LoadListener,
        sharing: ProbeSharing,
    ) -> None:
        self._config = config
        self._fleet = fleet
        self._http = http
        self._listener = listener
        self._sharing = sharing
        self.cards = CardReader()
        self._schedules: dict[Endpoint, tuple[_Schedule, _Schedule]] = {}  # models, then load
        fleet.subscribe(self._on_fleet_change)
        self._on_fleet_change()

    async def run(self) -> None:
        """Each probe is a task of its own, so that a slow endpoint delays no other."""
        async with asyncio.TaskGroup() as group:
            while True:
                due = sorted(self._due(time.monotonic()), key=lambda each: each[0].last)
                for schedule, probe, endpoint in due[:MAX_PROBES_PER_TICK]:
                    schedule.task = group.create_task(probe(endpoint, schedule))
                await asyncio.sleep(TICK_SECONDS)

    def set_models(self, endpoint: Endpoint, models: dict[str, ModelCard] | None) -> None:
        """Takes an endpoint's models. None is a failed probe, after which the last list stands."""
        models = endpoint.models if models is None else models
        changed = not endpoint.probed or models.keys() != endpoint.models.keys()
        endpoint.models = models
        endpoint.probed = True
        if not endpoint.engine:
            endpoint.engine = next(filter(None, (engine_owning(card).name for card in models.values())), "")
        if endpoint in self._schedules:
            self._schedules[endpoint][0].last = time.monotonic()
        if changed:
            self._fleet.changed()

    def set_load(
        self, endpoint: Endpoint, engine: str, load: EngineLoad | None, is_reachable: bool | None
    ) -> None:
        """Takes a reading. One that got no answer leaves a sleeping endpoint asleep."""
        before = (endpoint.asleep, len(endpoint.ranks))
        if is_reachable:
            endpoint.asleep = load is not None and load.asleep
        endpoint.is_reachable = is_reachable
        endpoint.engine = engine or endpoint.engine
        endpoint.set_load(load)
        if load and load.steps is not None:
            endpoint.progress.note_reading(load.read_at, load.steps, load.cache_use, load.is_step_a_token)
        if endpoint in self._schedules:
            self._schedules[endpoint][1].last = time.monotonic()
        if (endpoint.asleep, len(endpoint.ranks)) != before:
            self._fleet.changed()
        self._listener.observe(endpoint)

    def _on_fleet_change(self) -> None:
        before = self._schedules
        self._schedules = {
            endpoint: before.pop(endpoint)
            if endpoint in before
            else (_Schedule("/v1/models"), _Schedule("/metrics"))
            for endpoint in self._fleet.endpoints
        }
        for schedules in before.values():
            for schedule in schedules:
                if schedule.task:
                    schedule.task.cancel()

    def _due(self, now: float) -> list[tuple[_Schedule, Callable[..., Coroutine[Any, Any, None]], Endpoint]]:
        # An endpoint that gave no reading is asked at the idle rate, whatever it is doing.
        busy = [each for each in self._listener.busy_among(self._schedules) if each.load]
        queueing = [endpoint for endpoint in busy if endpoint.load and endpoint.load.waiting]
        cutoffs = dict.fromkeys(busy, now - _interval(len(busy) / BUSY_PROBES_PER_SECOND))
        cutoffs |= dict.fromkeys(queueing, now - _interval(len(queueing) / QUEUEING_PROBES_PER_SECOND))
        step_end = now - now % IDLE_STEP_SECONDS + IDLE_STEP_SECONDS
        idle_cutoff = step_end - IDLE_INTERVAL_SECONDS
        models_cutoff = step_end - MODELS_INTERVAL_SECONDS
        due: list[tuple[_Schedule, Callable[..., Coroutine[Any, Any, None]], Endpoint]] = []
        for endpoint, (models, load) in self._schedules.items():
            cutoff = (
                max(now - RETRY_SECONDS * models.failures, models_cutoff)
                if models.failures
                else models_cutoff
            )
            if models.last <= cutoff and self._may_begin(endpoint, models, cutoff):
                due.append((models, self._probe_models, endpoint))
            cutoff = cutoffs.get(endpoint, idle_cutoff)
            if load.last <= cutoff and self._may_begin(endpoint, load, cutoff):
                due.append((load, self._probe_load, endpoint))
        return due

    def _may_begin(self, endpoint: Endpoint, schedule: _Schedule, cutoff: float) -> bool:
        """For a probe that is due, having last run before `cutoff`."""
        if schedule.task and not schedule.task.done():
            return False
        return schedule.last < cutoff - STAND_IN_SECONDS or self._sharing.is_ours_to_probe(endpoint)

    async def _probe_models(self, endpoint: Endpoint, schedule: _Schedule) -> None:
        try:
            models = self.cards.read_page(await self._get(endpoint, schedule.path))
        except (ProbeFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if not schedule.failures:
                log.warning("cannot list an endpoint's models", endpoint=endpoint.address, error=str(error))
            schedule.failures += 1
            models = None
        else:
            schedule.failures = 0
        self.set_models(endpoint, models)
        self._sharing.models_read(endpoint, models)

    async def _probe_load(self, endpoint: Endpoint, schedule: _Schedule) -> None:
        began = time.monotonic()
        try:
            page = await self._get(endpoint, schedule.path)
            if page.startswith(b"["):  # TensorRT-LLM keeps /metrics for JSON of its own
                schedule.path = "/prometheus/metrics"
                page = await self._get(endpoint, schedule.path)
            reading = read_load(page, began)
            if reading is None:
                raise ProbeFailed(f"{schedule.path} has no known engine's metrics")
            engine, load = reading
            if load.ranks and not await self._sees_every_rank(endpoint, schedule, engine, len(load.ranks)):
                load = replace(load, ranks=())
        except ProbeFailed as error:
            if not schedule.failures:
                log.warning("cannot read an endpoint's load", endpoint=endpoint.address, error=str(error))
            schedule.failures += 1
            self.set_load(endpoint, "", None, error.is_reachable)
        else:
            schedule.failures = 0
            self.set_load(endpoint, engine, load, is_reachable=True)
        self._sharing.load_read(endpoint)

    async def _sees_every_rank(self, endpoint: Endpoint, schedule: _Schedule, engine: str, seen: int) -> bool:
        """Picking among the ranks of one node would leave those of the server's other nodes idle."""
        path = engine_named(engine).settings_path
        if path and (schedule.ranks is None or schedule.failures):  # after a failure it may have restarted
            try:
                settings = msgspec.json.decode(await self._get(endpoint, path), type=_Settings)
                schedule.ranks = settings.dp_size * settings.attn_dp_size
            except (ProbeFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                log.warning("cannot count an endpoint's ranks", endpoint=endpoint.address, error=str(error))
                schedule.ranks = 0
        return not path or schedule.ranks == seen

    async def _get(self, endpoint: Endpoint, path: str) -> bytes:
        headers = credentials_for(self._config.current, endpoint)
        try:
            url = _url(endpoint.address, path)
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._http.get(url, headers=headers, allow_redirects=False, timeout=CONNECT_TIMEOUT) as reply,
            ):
                if reply.status != 200:
                    raise ProbeFailed(f"{path} answered {reply.status}")
                chunks = []
                size = 0
                while not reply.content.at_eof():
                    chunks.append(await reply.content.readany())
                    size += len(chunks[-1])
                    if size > MAX_PAGE_BYTES:
                        raise ProbeFailed(f"{path} is over {MAX_PAGE_BYTES} bytes")
                return b"".join(chunks)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            is_reachable = False if _is_unreachable(error) else None
            raise ProbeFailed(str(error) or f"{path} timed out", is_reachable) from None


def credentials_for(config: Config, endpoint: Endpoint) -> dict[str, str]:
    key = config.api_key_for(endpoint.pool)
    return {"authorization": f"Bearer {key}"} if key else {}


@lru_cache(4096)
def _url(address: str, path: str) -> URL:
    """Parsed once. aiohttp's own cache is too small for a fleet."""
    return URL(f"http://{address}{path}")


def _is_unreachable(error: Exception) -> bool:
    """Whether nothing took the connection. A slow answer does not show that, nor do our own limits."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return error.errno in _UNREACHABLE_ERRORS
    return isinstance(error, aiohttp.ConnectionTimeoutError)


def _interval(seconds: float) -> float:
    return min(IDLE_INTERVAL_SECONDS, max(BUSY_INTERVAL_SECONDS, seconds))
