"""Keeps a client from getting a reply that was written from a stale vLLM handle.

A prefiller holds a prompt's blocks for a lease, which the decoder's engine renews for as long as it has
the request queued and keeps stepping. A decoder that is late or stalled reads whatever has taken their
place, and answers 200. It checks nothing, but the prefiller counts the leases that run out.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from extproc.domain.values import Refusal
from extproc.fleet.endpoint import STALE_SECONDS, Endpoint

PREFILL_EXPIRED = "prefill_expired"
# The first look comes this long before the lease can end, so that hanging up is still in time.
FIRST_LOOK_SECONDS = 1
LOOK_SECONDS = 0.1

T = TypeVar("T")


class HandleWatch:
    """Follows one handle by the probes' readings, until the decoder is known to have read it in time.

    Most replies begin within the lease, and then nothing is looked at.
    """

    def __init__(
        self,
        prefiller: Endpoint,
        decoder: Endpoint,
        asked_at: float,
        lease_seconds: float,
        clock: Callable[[], float],
    ) -> None:
        self.is_open = True
        self._prefiller = prefiller
        self._decoder = decoder
        self._clock = clock
        self._given_at = clock()
        # The lease began at some time during our call.
        self._earliest_end = asked_at + lease_seconds
        self._latest_end = self._given_at + lease_seconds
        self._expired_before = prefiller.load.expired_handles if prefiller.load else None
        self._was_taken = False  # before the lease could end, the decoder was seen at work with no queue
        self._has_answered = False
        self._read_by = math.inf  # when the decoder had surely read the blocks
        self._retried_at: float | None = None

    def note_output(self) -> None:
        """The decoder has begun to write."""
        self._has_answered = True
        self._read_by = min(self._read_by, self._clock())

    def note_retry(self) -> None:
        """Another decoder answered. The first has had the blocks freed, if it turned the request away."""
        self._retried_at = self._clock()

    async def during(self, receiving: Coroutine[Any, Any, T]) -> T:
        """Waits for the decoder's next message. Raises Refusal, so that we hang up, if the lease runs out."""
        task = asyncio.ensure_future(receiving)
        try:
            while self.is_open:
                seconds = max(LOOK_SECONDS, self._earliest_end - FIRST_LOOK_SECONDS - self._clock())
                await asyncio.wait([task], timeout=seconds)
                if task.done():
                    break
                self._look()
            return await task
        finally:
            task.cancel()

    async def confirm(self) -> None:
        """Holds back what the decoder has sent until the next probe, if it is in doubt. Raises Refusal."""
        while self._retried_at is not None and self._decoder.is_reachable is not False:
            reading = self._decoder.load
            is_alive = reading is not None and reading.read_at > self._retried_at
            if is_alive or self._clock() > self._retried_at + STALE_SECONDS:
                raise expired()
            await asyncio.sleep(LOOK_SECONDS)
        self._retried_at = None
        while self.is_open and self._has_answered:
            self._look()
            if self.is_open:
                await asyncio.sleep(LOOK_SECONDS)

    def _look(self) -> None:
        now = self._clock()
        if self._read_by < self._earliest_end:
            self.is_open = False
            return
        self._look_at_decoder(now)
        reading = self._prefiller.fresh_load(now)
        count = reading.expired_handles if reading else None
        if now < self._earliest_end and count is not None:
            self._expired_before = count
        if reading is None or count is None or self._expired_before is None:
            if not self._was_taken:
                raise expired()
            self.is_open = False
        elif count > self._expired_before:  # it may be another request's, but nothing tells them apart
            raise expired()
        elif reading.read_at >= self._read_by:
            self.is_open = False

    def _look_at_decoder(self, now: float) -> None:
        reading = self._decoder.fresh_load(now)
        if reading is None or reading.waiting != 0:
            return
        if reading.read_at > self._latest_end:
            # If the blocks are still held then the decoder's engine has the request, and it is not queued.
            self._read_by = min(self._read_by, reading.read_at)
        elif reading.running and self._given_at < reading.read_at < self._earliest_end:
            self._was_taken = True


def expired() -> Refusal:
    message = "The prefill may have expired before a server took the request. Send it again."
    return Refusal(503, PREFILL_EXPIRED, message, {"retry-after": "1"})
