"""The config in force, and its reloading."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import structlog

from extproc.config.loading import ConfigError, check_environment, parse_config, read_file
from extproc.config.restart import awaiting_restart
from extproc.config.schema import Config

POLL_SECONDS = 0.5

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
        self._subscribers: list[Callable[[], None]] = []

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._subscribers.append(on_change)

    def replace(self, config: Config) -> None:
        self.current = config
        for on_change in self._subscribers:
            on_change()

    async def follow_file(self) -> None:
        """Reloads when the file changes. Polling its content sees through symlinks and any way of saving."""
        if self.path is None:
            return
        previous: bytes | str | None = None
        applied: bytes | str | None = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                seen: bytes | str = await asyncio.to_thread(read_file, self.path)
            except ConfigError as error:
                seen = str(error)
            # Two equal reads, so that a half-written file is not taken for the new config.
            if seen == previous and seen != applied:
                applied = seen
                await self._reload(seen)
            previous = seen

    async def _reload(self, text_or_error: bytes | str) -> None:
        try:
            if isinstance(text_or_error, str):
                raise ConfigError(text_or_error)
            config = await asyncio.to_thread(parse_config, text_or_error, self.overrides, str(self.path))
            await asyncio.to_thread(check_environment, config)
            if not text_or_error.strip() and config != self.current:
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
        self.replace(config)
        log.info("config reloaded")
