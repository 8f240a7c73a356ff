"""Keeps one source of endpoints running for each configured pool."""

import asyncio
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

from extproc.config import LiveConfig
from extproc.config.schema import Pool
from extproc.fleet.pods import PodSource
from extproc.fleet.registry import Fleet
from extproc.fleet.static import follow_static


class Discovery:
    def __init__(self, config: LiveConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        self._watched: dict[str, PodSource] = {}
        self._changed = asyncio.Event()
        config.subscribe(self._changed.set)

    def why_not_synced(self) -> str:
        """Empty once every pool has reported."""
        for pool in self._config.current.pools:
            if pool.name not in self._fleet.pools:
                watches = self._watched[pool.name].freshness.values() if pool.name in self._watched else ()
                problems = [watch.problem for watch in watches if watch.problem]
                return ": ".join([f"discovery has not synced the pool {pool.name}", *problems])
        return ""

    def staleness(self) -> dict[str, float]:
        """For each Kubernetes pool, the seconds since its pods were last known to be current."""
        return {
            name: time.monotonic() - min(watch.heard_at for watch in source.freshness.values())
            for name, source in self._watched.items()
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

    def _follow(self, pool: Pool) -> Coroutine[Any, Any, None]:
        publish = partial(self._fleet.set_members, pool.name)
        if pool.endpoints is not None:
            return follow_static(pool, publish)
        strict = self._config.current.kubernetes.strict_certificates
        source = self._watched[pool.name] = PodSource(pool, publish, strict)
        return source.run()
