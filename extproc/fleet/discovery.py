"""Keeps one source of endpoints running for each configured pool."""

import asyncio
import time
from functools import partial

from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.config.upstreams import Pool
from extproc.fleet.endpoint import Member
from extproc.fleet.pods import PodSource
from extproc.fleet.registry import Fleet
from extproc.fleet.static import follow_static
from extproc.fleet.watch import Freshness


class Discovery:
    def __init__(self, config: LiveConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        self._watched: dict[str, list[PodSource]] = {}
        self._changed = asyncio.Event()
        config.subscribe(self._changed.set)

    def why_not_synced(self) -> str:
        """Empty once every pool has reported."""
        for pool in self._config.current.pools:
            if pool.name not in self._fleet.pools:
                problems = [watch.problem for watch in self._watches(pool.name) if watch.problem]
                return ": ".join([f"discovery has not synced the pool {pool.name}", *problems])
        return ""

    def staleness(self) -> dict[str, float]:
        """For each Kubernetes pool, the seconds since its pods were last known to be current."""
        return {
            name: time.monotonic() - min(watch.heard_at for watch in self._watches(name))
            for name in self._watched
        }

    async def run(self) -> None:
        tasks: dict[Pool, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                self._changed.clear()
                pools = set(self._config.current.pools)
                for pool in tasks.keys() - pools:
                    tasks.pop(pool).cancel()
                    self._watched.pop(pool.name, None)
                # An edited pool keeps its endpoints until its new source has reported.
                for name in self._fleet.pools.keys() - {pool.name for pool in pools}:
                    self._fleet.remove_pool(name)
                for pool in pools - tasks.keys():
                    tasks[pool] = group.create_task(self._follow(pool))
                await self._changed.wait()

    async def _follow(self, pool: Pool) -> None:
        """Publishes the pool's own pods and its prefillers together, once both are known."""
        sources = [pool, pool.prefillers] if pool.prefillers else [pool]
        found: dict[int, list[Member]] = {}

        def publish(at: int, members: list[Member]) -> None:
            found[at] = [replace(member, role="prefill") for member in members] if at else members
            if len(found) == len(sources):
                self._fleet.set_members(pool.name, [*found[0], *found.get(1, ())])

        strict = self._config.current.kubernetes.strict_certificates
        async with asyncio.TaskGroup() as group:
            for at, source in enumerate(sources):
                if source.endpoints is not None:
                    group.create_task(follow_static(source, partial(publish, at)))
                else:
                    watched = PodSource(source, partial(publish, at), strict)
                    self._watched.setdefault(pool.name, []).append(watched)
                    group.create_task(watched.run())

    def _watches(self, pool: str) -> list[Freshness]:
        return [watch for source in self._watched.get(pool, ()) for watch in source.freshness.values()]
