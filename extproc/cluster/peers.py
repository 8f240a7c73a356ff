"""Asks every other replica a question, over publish and subscribe, so that Valkey stores none of it."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from msgspec import Struct

from extproc.cluster.connection import PREFIX, UNAVAILABLE, Cluster
from extproc.domain.membership import HEARTBEAT_SECONDS

ANSWER_SECONDS = 3

Answerer = Callable[[bytes], Awaitable[bytes]]


class _RpcMessage(Struct, array_like=True):
    """A question or its answer. The order of the fields is the wire format."""

    id: bytes
    sender: str
    is_answer: bool
    content: bytes


class PeerRpc:
    """Questions and answers on one topic. `serve` must be running for `ask` to hear its answers."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self._cluster = cluster
        # Each replica's channel ends in its unique name, so gateways that share a Valkey cannot mix.
        self._channel_prefix = f"{PREFIX}{topic}:"
        self._awaited: dict[bytes, asyncio.Future[bytes]] = {}

    async def ask(self, question: bytes) -> dict[str, bytes | None]:
        """Each other replica's answer, or None if none came in time."""
        others = [name for name in self._cluster.replicas if name != self._cluster.replica]
        answers = await asyncio.gather(*(self._ask_one(name, question) for name in others))
        return dict(zip(others, answers, strict=True))

    async def serve(self, answerer: Answerer) -> None:
        """Answers the other replicas' questions, through outages, until cancelled."""
        while True:
            with suppress(*UNAVAILABLE):
                await self._listen(answerer)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _ask_one(self, replica: str, question: bytes) -> bytes | None:
        message = _RpcMessage(os.urandom(8), self._cluster.replica, False, question)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._awaited[message.id] = answer
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                was_heard = self._cluster.is_up and await self._send(replica, message)
                return await answer if was_heard else None
        except UNAVAILABLE:
            return None
        finally:
            del self._awaited[message.id]

    async def _send(self, replica: str, message: _RpcMessage) -> bool:
        return bool(
            await self._cluster.client.publish(
                self._channel_prefix + replica, msgspec.msgpack.encode(message)
            )
        )

    async def _listen(self, answerer: Answerer) -> None:
        async with self._cluster.client.pubsub() as subscription:
            await subscription.subscribe(self._channel_prefix + self._cluster.replica)
            while self._cluster.is_up:  # after an outage the connection may be dead without knowing it
                if received := await subscription.get_message(True, HEARTBEAT_SECONDS):
                    await self._receive(msgspec.msgpack.decode(received["data"], type=_RpcMessage), answerer)

    async def _receive(self, message: _RpcMessage, answerer: Answerer) -> None:
        if not message.is_answer:
            content = await answerer(message.content)
            await self._send(message.sender, _RpcMessage(message.id, self._cluster.replica, True, content))
        elif (answer := self._awaited.get(message.id)) and not answer.done():
            answer.set_result(message.content)
