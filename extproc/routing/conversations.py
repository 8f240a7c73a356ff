"""The conversations that are live on each server, and how much of its cache they take.

A request is a turn of a conversation if its prompt begins with the whole of an earlier one. So a first turn
is like any one-shot request: it is never counted here, and never kept from a server.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

from extproc.routing.open_request import OpenRequest
from extproc.routing.prefix import Ending, Prefix, bytes_in
from extproc.routing.prefix_index import PrefixIndex

MAX_ENDINGS = 32_768
MIN_PROMPT_BLOCKS = 4

# A conversation is live until it has been idle for this many of the usual pauses between turns.
IDLE_PAUSES = 4
MIN_IDLE_SECONDS = 2
MAX_IDLE_SECONDS = 30
FIRST_PAUSE_SECONDS = 3
PAUSE_WEIGHT = 0.02

# Below this share of its cache, a server has room for a conversation of any size.
ROOMY_SHARE = 0.5
# A server takes more conversations until they fill this share. The rest is for their growth, their output
# and one-shot requests.
FULL_SHARE = 0.7


@dataclass(eq=False, slots=True)
class _Conversation:
    """A live conversation, as of its latest turn."""

    server: str
    prefix: Prefix
    prompt_tokens: int
    idle_since: float | None = None  # None while the turn is open


class _Footprint:
    """What one server's live conversations take of its cache. A prefix that they share counts once."""

    def __init__(self) -> None:
        self._users: dict[int, int] = {}  # by block
        self._distinct_bytes = 0
        self._bytes = 0
        self._tokens = 0

    @property
    def tokens(self) -> int:
        return self._tokens and self._tokens * self._distinct_bytes // self._bytes

    def match(self, blocks: list[int]) -> int:
        """How many of a prompt's blocks are counted already."""
        return bisect_left(blocks, True, key=lambda block: block not in self._users)

    def add(self, prefix: Prefix, tokens: int, counted_blocks: int = 0) -> None:
        """`counted_blocks` were added for the turn before, and `tokens` leaves that turn's out."""
        blocks = prefix.blocks
        users = self._users
        shared = counted_blocks
        while shared < len(blocks) and blocks[shared] in users:
            users[blocks[shared]] += 1
            shared += 1
        users.update(dict.fromkeys(blocks[shared:], 1))
        size = bytes_in(len(blocks))
        self._distinct_bytes += size - bytes_in(shared)
        self._bytes += size - bytes_in(counted_blocks)
        self._tokens += tokens

    def remove(self, prefix: Prefix, tokens: int) -> None:
        for block in prefix.blocks:
            users = self._users.pop(block)
            if users > 1:
                self._users[block] = users - 1
        size = bytes_in(len(prefix.blocks))
        self._distinct_bytes -= size - bytes_in(self.match(prefix.blocks))
        self._bytes -= size
        self._tokens -= tokens


class Conversations:
    """Hears of every replica's requests from the LoadTracker, so all replicas come to the same view."""

    def __init__(self, index: PrefixIndex) -> None:
        self.endings: dict[int, Ending] = {}  # of recent prompts, by their last block; the oldest first
        self._index = index
        self._live: dict[int, _Conversation] = {}  # by the last block of the latest turn
        self._footprints: defaultdict[str, _Footprint] = defaultdict(_Footprint)
        self.filling: set[str] = set()  # servers past ROOMY_SHARE
        self._pause_seconds: float = FIRST_PAUSE_SECONDS

    def live_tokens(self, server: str) -> int:
        return self._footprints[server].tokens

    def fill(self, server: str) -> float:
        """Live conversations as a share of the cache. A cache of unknown size is never taken to be full."""
        cache_tokens = self._index.caches[server].size.assured_tokens
        return self._footprints[server].tokens / cache_tokens if cache_tokens else 0

    def tokens_with(self, prefix: Prefix, prompt_tokens: int, server: str) -> int:
        """What a server's live conversations would take with this prompt among them."""
        footprint = self._footprints[server]
        return footprint.tokens + prompt_tokens - prefix.tokens_in(footprint.match(prefix.blocks))

    def open(self, opened: OpenRequest) -> None:
        request = opened.request
        prefix = request.prefix()
        if len(prefix.blocks) < MIN_PROMPT_BLOCKS or request.batch or prefix.ending is None:
            return
        self.endings[prefix.blocks[-1]] = prefix.ending
        if len(self.endings) > MAX_ENDINGS:
            self.endings = dict(islice(self.endings.items(), MAX_ENDINGS // 4, None))
        if prefix.continued_blocks:
            self._add_turn(opened, prefix)

    def close(self, opened: OpenRequest, now: float, *, is_cached: bool) -> None:
        """A turn that its server never read, such as one that is too long, holds no room."""
        prefix = opened.request.prefix()
        conversation = self._live.get(prefix.blocks[-1]) if prefix.continued_blocks else None
        if conversation is None or conversation.prefix is not prefix:
            return
        if is_cached:
            conversation.idle_since = now
        else:
            self._remove(self._live.pop(prefix.blocks[-1]))

    def tick(self, now: float) -> None:
        """Lets go of the conversations that have fallen idle."""
        since = now - min(MAX_IDLE_SECONDS, max(MIN_IDLE_SECONDS, IDLE_PAUSES * self._pause_seconds))
        live = self._live
        for key in [
            key for key, each in live.items() if each.idle_since is not None and each.idle_since < since
        ]:
            self._remove(live.pop(key))

    def forget(self, server: str) -> None:
        for key in [key for key, each in self._live.items() if each.server == server]:
            self._remove(self._live.pop(key))
        self._footprints.pop(server, None)

    def _add_turn(self, opened: OpenRequest, prefix: Prefix) -> None:
        server = opened.server
        tokens = opened.request.prompt_tokens
        before = self._live.pop(prefix.blocks[prefix.continued_blocks - 1], None)
        if repeated := self._live.pop(prefix.blocks[-1], None):
            self._remove(repeated)
        if before and before.idle_since is not None:
            self._pause_seconds += PAUSE_WEIGHT * (opened.placed_at - before.idle_since - self._pause_seconds)
        if before and before.server == server:
            self._footprints[server].add(prefix, tokens - before.prompt_tokens, prefix.continued_blocks)
        else:
            if before:
                self._remove(before)
            self._footprints[server].add(prefix, tokens)
        self._live[prefix.blocks[-1]] = _Conversation(server, prefix, tokens)
        self._note_fill(server)

    def _remove(self, conversation: _Conversation) -> None:
        self._footprints[conversation.server].remove(conversation.prefix, conversation.prompt_tokens)
        self._note_fill(conversation.server)

    def _note_fill(self, server: str) -> None:
        fill = self.fill(server)
        for servers, share in ((self.filling, ROOMY_SHARE), (self._index.full, FULL_SHARE)):
            if fill > share:
                servers.add(server)
            else:
                servers.discard(server)
