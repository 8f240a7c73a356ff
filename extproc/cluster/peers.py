"""Asks every other replica a question, over publish and subscribe, so that Valkey stores none of it."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from msgspec import Struct

from extproc.cluster.connection import HEARTBEAT_SECONDS, PREFIX, UNAVAILABLE, Cluster

ANSWER_SECONDS = 3


class _Letter(Struct, array_like=True):
    id: bytes
    sender: str
    is_answer: bool
    content: bytes


class Peers:
    def __init__(self, cluster: Cluster, topic: str, answer: Callable[[bytes], Awaitable[bytes]]) -> None:
        self._cluster, self._answer = cluster, answer
        self._channel = f"{PREFIX}{topic}:"
        self._awaited: dict[bytes, asyncio.Future[bytes]] = {}

    async def ask(self, question: bytes) -> dict[str, bytes | None]:
        """Each other replica's answer, or None if none came in time."""
        others = [name for name in self._cluster.replicas if name != self._cluster.replica]
        answers = await asyncio.gather(*(self._ask_one(name, question) for name in others))
        return dict(zip(others, answers, strict=True))

    async def run(self) -> None:
        while True:
            with suppress(*UNAVAILABLE):
                await self._listen()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _ask_one(self, replica: str, question: bytes) -> bytes | None:
        letter = _Letter(os.urandom(8), self._cluster.replica, False, question)
        answer = self._awaited[letter.id] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await answer if self._cluster.is_up and await self._send(replica, letter) else None
        except UNAVAILABLE:
            return None
        finally:
            del self._awaited[letter.id]

    async def _send(self, replica: str, letter: _Letter) -> bool:
        return bool(
            await self._cluster.client.publish(self._channel + replica, msgspec.msgpack.encode(letter))
        )

    async def _listen(self) -> None:
        async with self._cluster.client.pubsub() as subscription:
            await subscription.subscribe(self._channel + self._cluster.replica)
            while self._cluster.is_up:  # after an outage the connection may be dead without knowing it
                if message := await subscription.get_message(True, HEARTBEAT_SECONDS):
                    await self._receive(msgspec.msgpack.decode(message["data"], type=_Letter))

    async def _receive(self, letter: _Letter) -> None:
        if not letter.is_answer:
            content = await self._answer(letter.content)
            await self._send(letter.sender, _Letter(letter.id, self._cluster.replica, True, content))
        elif (answer := self._awaited.get(letter.id)) and not answer.done():
            answer.set_result(letter.content)
