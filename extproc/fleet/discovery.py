"""Keeps one source of endpoints running for each configured pool."""

import asyncio
from functools import partial

from extproc.config import LiveConfig
from extproc.config.schema import Pool
from extproc.fleet.registry import Fleet
from extproc.fleet.static import follow_static


class Discovery:
    def __init__(self, config: LiveConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        self._changed = asyncio.Event()
        config.subscribe(self._changed.set)

    @property
    def synced(self) -> bool:
        return all(pool.name in self._fleet.pools for pool in self._config.current.pools)

    async def run(self) -> None:
        tasks: dict[Pool, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                self._changed.clear()
                pools = set(self._config.current.pools)
                for pool in tasks.keys() - pools:
                    tasks.pop(pool).cancel()
                # An edited pool keeps its endpoints until its new source has reported.
                for name in self._fleet.pools.keys() - {pool.name for pool in pools}:
                    self._fleet.remove_pool(name)
                for pool in pools - tasks.keys():
                    publish = partial(self._fleet.set_members, pool.name)
                    tasks[pool] = group.create_task(follow_static(pool, publish))
                await self._changed.wait()
