"""The connection to Valkey, and which replicas are alive on it."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import structlog
from valkey.asyncio import Valkey
from valkey.exceptions import ValkeyError

from extproc.config import ConfigError
from extproc.domain.membership import DEAD_AFTER_SECONDS, HEARTBEAT_SECONDS

PREFIX = "extproc:"
TIMEOUT_SECONDS = 1
# What any call to Valkey may raise when it is down.
UNAVAILABLE = (ValkeyError, OSError, TimeoutError)

# Valkey's clock decides who is alive, so the replicas' own clocks need not agree.
_HEARTBEAT = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[2])
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""

log = structlog.get_logger()


def _client_for(url: str) -> Valkey:
    options: dict[str, Any] = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
    if url.lower().startswith(("valkeys:", "rediss:")):
        options["ssl_check_hostname"] = True  # the client's own default takes any name
    try:
        client: Valkey = Valkey.from_url(url, **options)
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, ValkeyError):
        # The client's own message may quote a part of the password.
        raise ConfigError(
            "`valkey` must be a URL such as valkey://:PASSWORD@HOST:6379/0, or valkeys:// for TLS, with "
            "special characters in the password percent-encoded and only the client's own options after `?`"
        ) from None
    return client


class Cluster:
    """This replica's Valkey client, and the list of replicas that its heartbeat keeps."""

    def __init__(self, url: str) -> None:
        self.client = _client_for(url)
        self.replica = f"{socket.gethostname()}-{os.urandom(4).hex()}"
        self.replicas = [self.replica]  # sorted; during an outage, as last seen
        self.is_up = False
        self._subscribers: list[Callable[[], None]] = []
        self._heartbeat = self.client.register_script(_HEARTBEAT)
        self._has_tried = False

    @property
    def peers(self) -> list[str]:
        """The other live replicas. There are none while Valkey is down."""
        return [name for name in self.replicas if name != self.replica] if self.is_up else []

    def subscribe(self, on_change: Callable[[], None]) -> None:
        """Calls `on_change` when Valkey goes down or comes up, and when replicas come or go."""
        self._subscribers.append(on_change)

    def channel(self, topic: str) -> str:
        """A topic's channel. It names the database, since channels span all of a Valkey's databases."""
        return f"{PREFIX}{self.client.connection_pool.connection_kwargs.get('db', 0)}:{topic}"

    async def beat(self) -> None:
        """Tells Valkey that this replica is alive, and learns which others are."""
        try:
            alive = await self._heartbeat([f"{PREFIX}replicas"], [self.replica, DEAD_AFTER_SECONDS])
            state = True, sorted(name.decode() for name in alive)
        except UNAVAILABLE as error:
            if self.is_up or not self._has_tried:
                log.error("Valkey is unreachable; going on from local knowledge", error=str(error))
            state = False, self.replicas
        self._has_tried = True
        if state != (self.is_up, self.replicas):
            self.is_up, self.replicas = state
            for on_change in self._subscribers:
                on_change()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.beat()

    async def close(self) -> None:
        with suppress(*UNAVAILABLE):
            await self.client.zrem(f"{PREFIX}replicas", self.replica)
        await self.client.aclose()
