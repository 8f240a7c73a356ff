"""Who made each stored response, and where."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Struct

MAX_RESPONSES = 200_000


class ResponseOwner(Struct, frozen=True, array_like=True, gc=False):
    tenant: str
    endpoint_key: str
    pool: str


class _Entry(Struct, frozen=True, gc=False):
    home: ResponseOwner
    learned_at: float


class StoredResponses:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.share: Callable[[str, ResponseOwner], None] = lambda response_id, home: None
        self.has_peers: Callable[[], bool] = lambda: False
        self._clock = clock
        self._entries: dict[str, _Entry] = {}
        self._oldest_first: deque[str] = deque()

    def remember(self, response_id: str, home: ResponseOwner) -> None:
        if self.learn(response_id, home):
            self.share(response_id, home)

    def learn(self, response_id: str, home: ResponseOwner) -> bool:
        # The first claim stands, so that nobody takes over an id by making a server repeat it.
        if response_id in self._entries:
            return False
        self._entries[response_id] = _Entry(home, self._clock())
        self._oldest_first.append(response_id)
        if len(self._entries) > MAX_RESPONSES:
            del self._entries[self._oldest_first.popleft()]
        return True

    def find(self, response_id: str) -> ResponseOwner | None:
        entry = self._entries.get(response_id)
        return entry.home if entry else None

    def may_be_replicating(self, response_id: str, tenant: str) -> bool:
        """A client can name a response sooner than the replica that saw it made can tell us."""
        home = self.find(response_id)
        return (home is None or home.tenant != tenant) and self.has_peers()

    def learned_since(self, time: float) -> Iterator[tuple[str, ResponseOwner]]:
        """The oldest first. It may be read a little at a time."""
        ids = list(self._oldest_first)
        first = bisect_left(ids, time, key=lambda response_id: self._entries[response_id].learned_at)
        return ((response_id, home) for response_id in ids[first:] if (home := self.find(response_id)))
