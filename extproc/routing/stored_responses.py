"""Who made each stored response, and where."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from extproc.routing.replication.interface import Replication

MAX_RESPONSES = 200_000


class ResponseOwner(Struct, frozen=True, gc=False):
    """The tenant that made a stored response, and the endpoint that holds it."""

    tenant: str
    endpoint_key: str
    pool: str
    tokens: int = 0  # its input and output, which are the history of a follow-up
    alias: str = ""  # the name that its client asked for, if that was not the served one


class _Entry(Struct, frozen=True, gc=False):
    owner: ResponseOwner
    learned_at: float


class StoredResponses:
    """The owners of the latest stored responses, by response id."""

    def __init__(self, clock: Callable[[], float], replication: Replication) -> None:
        self._clock = clock
        self._replication = replication
        self._entries: dict[str, _Entry] = {}
        self._oldest_first: deque[str] = deque()

    def remember(self, response_id: str, owner: ResponseOwner) -> None:
        """Enters a response that this replica saw made, and tells the others."""
        if self.learn(response_id, owner):
            self._replication.response_stored(response_id, owner)

    def learn(self, response_id: str, owner: ResponseOwner) -> bool:
        """Enters a response, and says whether that was news.

        The first owner stands, so that nobody takes over an id by making a server repeat it. Only the size
        may change, since a stream has its id before its end.
        """
        if entry := self._entries.get(response_id):
            known = entry.owner
            if owner.tokens in (0, known.tokens) or replace(owner, tokens=known.tokens) != known:
                return False
            self._entries[response_id] = _Entry(owner, entry.learned_at)
            return True
        self._entries[response_id] = _Entry(owner, self._clock())
        self._oldest_first.append(response_id)
        if len(self._entries) > MAX_RESPONSES:
            del self._entries[self._oldest_first.popleft()]
        return True

    def find(self, response_id: str) -> ResponseOwner | None:
        entry = self._entries.get(response_id)
        return entry.owner if entry else None

    def may_be_replicating(self, response_id: str, tenant: str) -> bool:
        """Whether another replica may be about to tell us of a response that the tenant has named.

        Another tenant's response gives the same answer as none, so that the wait does not reveal it.
        """
        owner = self.find(response_id)
        return (owner is None or owner.tenant != tenant) and self._replication.has_peers()

    def learned_since(self, time: float) -> Iterator[tuple[str, ResponseOwner]]:
        """The responses entered since then, the oldest first. It may be read a little at a time."""
        ids = list(self._oldest_first)
        first = bisect_left(ids, time, key=lambda response_id: self._entries[response_id].learned_at)
        for response_id in ids[first:]:
            if owner := self.find(response_id):
                yield response_id, owner
