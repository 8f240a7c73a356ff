"""A clock that stands still until a test moves it."""

import asyncio


class Clock:
    """Put in the place of `time.monotonic`, it is also the event loop's time."""

    def __init__(self):
        self._now = 1000.0

    def __call__(self):
        return self._now

    async def advance(self, seconds):
        """Stops at each timer on the way, and runs what it wakes."""
        end = self._now + seconds
        await until_idle()
        while self._now < end:
            timers = asyncio.get_running_loop()._scheduled
            self._now = max(self._now, min(timers[0].when(), end)) if timers else end
            await until_idle()


async def until_idle():
    """Returns when every other task waits for a timer, a socket or the test."""
    loop = asyncio.get_running_loop()
    await asyncio.sleep(0)
    while loop._ready:
        await asyncio.sleep(0)
