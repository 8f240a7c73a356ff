"""The config in force, and its reloading."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import structlog

from extproc.config.loading import ConfigError, check_environment, parse_config, read_file
from extproc.config.restart import awaiting_restart
from extproc.config.schema import Config

POLL_SECONDS = 0.5

FileVersion = bytes | str  # the file's text, or why it could not be read
Prepare = Callable[[Config], Awaitable[None]]  # runs just before a valid new config takes effect

log = structlog.get_logger()


class LiveConfig:
    """Holds the config in force and reloads it. Read `current` at each use: a reload replaces it whole."""

    def __init__(
        self, config: Config, path: Path | None = None, overrides: Mapping[str, Any] | None = None
    ) -> None:
        self.current = config
        self.path = path
        self.overrides = dict(overrides or {})
        self.last_reload_ok = True
        self._started_with = config
        self._reloading = asyncio.Lock()
        self._subscribers: list[Callable[[], None]] = []

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._subscribers.append(on_change)

    def replace(self, config: Config) -> None:
        self.current = config
        for on_change in self._subscribers:
            on_change()

    async def follow_file(self) -> None:
        async for version in self.file_versions():
            await self.reload(version)

    async def file_versions(self) -> AsyncIterator[FileVersion]:
        """The file now, and at each change. Polling the content sees through symlinks and editors."""
        previous: FileVersion | None = None
        given: FileVersion | None = None
        while self.path:
            await asyncio.sleep(POLL_SECONDS)
            try:
                seen: FileVersion = await asyncio.to_thread(read_file, self.path)
            except ConfigError as error:
                seen = str(error)
            # Two equal reads, so that a half-written file is not taken for the new config.
            if seen == previous and seen != given:
                given = seen
                yield seen
            previous = seen

    async def reload(self, version: FileVersion, prepare: Prepare | None = None) -> None:
        """Puts a version in force, or logs why it cannot. Versions take effect in the order of the calls."""
        async with self._reloading:
            await self._reload(version, prepare)

    async def _reload(self, version: FileVersion, prepare: Prepare | None) -> None:
        try:
            if isinstance(version, str):
                raise ConfigError(version)
            config = await asyncio.to_thread(parse_config, version, self.overrides, str(self.path))
            await asyncio.to_thread(check_environment, config)
            if not version.strip() and config != self.current:
                raise ConfigError(f"{self.path}: the file is empty; write {{}} to clear every setting")
        except ConfigError as error:
            self.last_reload_ok = False
            log.error("config not reloaded; the old one stays in force", error=str(error))
            return
        self.last_reload_ok = True
        if config == self.current:
            return
        if waiting := awaiting_restart(self._started_with, config):
            log.warning("some changed settings take effect only after a restart", settings=waiting)
        if self.current.identifies_tenants and not config.identifies_tenants:
            log.warning("the last key or the tenant header is gone: everyone is now the tenant `default`")
        if prepare:
            await prepare(config)
        self.replace(config)
        log.info("config reloaded")
