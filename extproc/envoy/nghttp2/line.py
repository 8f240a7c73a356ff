"""Shares the loop among calls when messages come faster than they can be answered.

Answering them in their order would leave the backlog in the socket, where no timer shows it and a new request
waits behind all of it. So the socket is read on, and a call that has had its share waits here for its next.
"""

import asyncio
import time
from collections import deque

# Enough for a new request to reach its first token without waiting.
SHARE_MESSAGES = 4
CALLS_IN_A_TURN = 32


class Line:
    def __init__(self) -> None:
        self.is_busy = False  # only then does a message that is answered as it comes use up a share
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()  # each with when it came
        self._is_advance_due = False

    def longest_wait(self) -> float:
        """In seconds: the time of a round, in which each call that is behind has one share."""
        return time.monotonic() - self._waiting[0][0] if self._waiting else 0

    def note_backlog(self) -> None:
        """The line is busy from now until a turn of the loop serves all that wait."""
        self.is_busy = True
        self._advance_soon()

    async def wait(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((time.monotonic(), turn))
        self._advance_soon()
        await turn

    def _advance_soon(self) -> None:
        if not self._is_advance_due:
            self._is_advance_due = True
            asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        self._is_advance_due = False
        for _ in range(min(CALLS_IN_A_TURN, len(self._waiting))):
            wake(self._waiting.popleft()[1])
        # Calls that keep up also pass through a busy line, so they alone must not keep it busy.
        self.is_busy = False
        if self._waiting:
            self.note_backlog()


def wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)
