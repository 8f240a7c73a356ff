"""The replicas after the first, under `up --replicas N`. Each is an `extproc serve` of its own."""

import asyncio
import os
import re
import sys
from typing import Any

import structlog

from extproc.config import LiveConfig
from extproc.local.children import Child, free_address

log = structlog.get_logger()


class Replica:
    """One `extproc serve` child, with the flags that `up` was given and addresses of its own."""

    def __init__(self, config: LiveConfig) -> None:
        self.grpc_address = free_address()
        self.api_address = free_address()
        self.admin_address = free_address()
        self._config = config
        self._child = self._start()

    async def supervise(self) -> None:
        """Starts it again whenever it exits."""
        while True:
            log.warning("a replica exited; starting it again", status=await self._child.exited())
            await asyncio.sleep(1)
            self._child = self._start()

    async def stop(self) -> None:
        await self._child.stop(patience=10)

    def _start(self) -> Child:
        # Through the environment, where other users cannot read a token or a password.
        settings: dict[str, Any] = self._config.overrides | {
            "grpcListen": self.grpc_address,
            "apiListen": self.api_address,
            "adminListen": self.admin_address,
            "config": self._config.path,
        }
        for pool in settings.pop("pools", ()):
            settings["endpoint"] = " ".join(pool["endpoints"])
        variables = {
            "EXTPROC_" + re.sub("([A-Z])", r"_\1", key).upper(): str(value)
            for key, value in settings.items()
            if value is not None
        }
        child = Child([sys.executable, "-m", "extproc", "serve"], os.environ | variables)
        log.info("replica started", pid=child.process.pid, admin=self.admin_address)
        return child
