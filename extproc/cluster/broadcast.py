"""Messages between replicas, over a Valkey channel. Valkey stores none of them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from valkey.exceptions import ResponseError

from extproc.cluster.connection import UNAVAILABLE, Cluster
from extproc.domain.membership import DEAD_AFTER_SECONDS, HEARTBEAT_SECONDS

log = structlog.get_logger()


class ValkeyBroadcast:
    """Publishes to, and listens on, one topic.

    One sender's messages arrive in order, at every replica and at the sender too. Any may be lost.
    """

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self._cluster = cluster
        self._channel = cluster.channel(topic)
        self._is_refused = False

    async def publish(self, message: bytes) -> None:
        """Sends a message, or drops it if Valkey is out of reach."""
        if self._cluster.is_up:
            with self._tolerating_failure():
                await self._cluster.client.publish(self._channel, message)

    async def listen(self, receive: Callable[[bytes], None]) -> None:
        """Hands each message to `receive`, through outages, until cancelled."""
        while True:
            with self._tolerating_failure():
                async with self._cluster.client.pubsub() as subscription:
                    await subscription.subscribe(self._channel)
                    # We hear ourselves, so silence means a connection that has died unnoticed.
                    while message := await subscription.get_message(timeout=DEAD_AFTER_SECONDS):
                        if message["type"] == "message":
                            self._is_refused = False
                            receive(message["data"])
                        await asyncio.sleep(0)  # reading a backlog would never yield
            await asyncio.sleep(HEARTBEAT_SECONDS)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """The heartbeat reports an outage. It uses no channel, so a refusal is reported here, once."""
        try:
            yield
        except ResponseError as error:
            if not self._is_refused:
                log.error(
                    "Valkey refuses our channel; hearing no peers", channel=self._channel, error=str(error)
                )
            self._is_refused = True
        except UNAVAILABLE:
            pass
