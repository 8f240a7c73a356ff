"""Our guess at which prompts each server has cached, made from the requests that were sent there."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from itertools import filterfalse, islice, repeat
from secrets import randbits

from extproc.domain.values import Usage
from extproc.fleet.endpoint import without_rank
from extproc.routing.cache_size import CacheSize
from extproc.routing.open_request import OpenRequest
from extproc.routing.prefix import Prefix

MAX_INDEX_BLOCKS = 500_000
MAX_SERVER_BLOCKS = 32_768
# Within this share of a prompt, our estimate is as good as the server's count.
SIZE_TOLERANCE = 0.05
# Hits may differ by this much with no fault in the index, since the engine's blocks are not ours.
HIT_TOLERANCE = 0.1
HIT_TOLERANCE_TOKENS = 64
# Output is entered in about so many lumps for each fill of the cache.
OUTPUT_LUMPS = 128


class PrefixCache:
    """The blocks in one server's cache, as an LRU.

    Tails are evicted before their heads, so what is known of a prompt is a prefix, found by bisection.
    """

    def __init__(self) -> None:
        self.size = CacheSize()
        self.tokens = 0
        # Tokens by block, the oldest first. Unlike an OrderedDict, the garbage collector never walks this.
        self.blocks: dict[int, int] = {}
        self._output_tokens = 0

    def match(self, tail_first: list[int]) -> int:
        """How many of a prompt's blocks are here."""
        if not tail_first or tail_first[-1] not in self.blocks:
            return 0
        return len(tail_first) - bisect_left(tail_first, True, key=self.blocks.__contains__)

    def add(self, prefix: Prefix) -> None:
        self.remove(prefix.blocks)
        sizes = prefix.block_tokens()
        self.blocks.update(zip(reversed(prefix.blocks), reversed(sizes), strict=True))
        self.tokens += sum(sizes)

    def add_output(self, tokens: int) -> bool:
        """Counts generated tokens, which push prompts out of the cache though no hash names them.

        Says whether they have been entered. Until there are enough, they only add up.
        """
        self._output_tokens += tokens
        if self._output_tokens * OUTPUT_LUMPS < self.size.tokens:
            return False
        self.blocks[randbits(64)] = self._output_tokens
        self.tokens += self._output_tokens
        self._output_tokens = 0
        return True

    def add_as_oldest(self, blocks: dict[int, int]) -> None:
        unknown = {block: tokens for block, tokens in blocks.items() if block not in self.blocks}
        self.tokens += sum(unknown.values())
        self.blocks = unknown | self.blocks

    def remove(self, blocks: Sequence[int]) -> None:
        self.tokens -= sum(map(self.blocks.pop, blocks, repeat(0)))

    def clear(self) -> None:
        self.blocks = {}
        self.tokens = 0

    def trim(self, max_blocks: int, pinned: Container[int] = ()) -> None:
        """Evicts the oldest blocks until both bounds hold. `pinned` ones go only to meet `max_blocks`."""
        excess_tokens = self.tokens - self.size.tokens
        excess_blocks = len(self.blocks) - max_blocks
        if excess_tokens <= 0 and excess_blocks <= 0:
            return
        is_pinned = (pinned if excess_blocks <= 0 else ()).__contains__
        count = 0
        for block in filterfalse(is_pinned, self.blocks):
            if excess_tokens <= 0:
                break
            excess_tokens -= self.blocks[block]
            count += 1
        # And a few more, because finding a dict's first entry steps over all those deleted before it.
        count = max(count, excess_blocks) + len(self.blocks) // 128
        evicted = list(islice(filterfalse(is_pinned, self.blocks), count))
        self.remove(evicted)
        self.size.note_evicted(evicted, max_blocks)


class PrefixIndex:
    """Every server's cache, and which blocks the open requests are using."""

    def __init__(self) -> None:
        self.caches: defaultdict[str, PrefixCache] = defaultdict(PrefixCache)  # by server
        self.open_requests_by_block: Counter[int] = Counter()
        # An engine keeps an open request's blocks, and ages them from its end. That is worth following only
        # on these servers, whose caches are nearly full of live conversations.
        self.full: set[str] = set()

    def match(self, prefix: Prefix, server: str) -> int:
        """How many of a prompt's blocks a server has."""
        return self.caches[server].match(prefix.blocks[::-1])

    def match_all(self, prefix: Prefix, servers: Sequence[str]) -> list[int]:
        """The same as `match` for each server, and quicker."""
        blocks = prefix.blocks
        if not blocks:
            return [0] * len(servers)
        tail_first = blocks[::-1]
        matches = []
        matched = 0
        last_hit: int | None = None
        first_miss: int | None = blocks[0]
        for cache in map(self.caches.__getitem__, servers):
            # Most have just as much as the one before, and two look-ups show that.
            if first_miss in cache.blocks or (matched and last_hit not in cache.blocks):
                matched = cache.match(tail_first)
                last_hit = blocks[matched - 1]
                first_miss = blocks[matched] if matched < len(blocks) else None
            matches.append(matched)
        return matches

    def open_requests_sharing(self, prefix: Prefix) -> list[int]:
        """For each leading block that any open request has, how many do."""
        counts = []
        for count in map(self.open_requests_by_block.get, prefix.blocks):
            if not count:
                break
            counts.append(count)
        return counts

    def open(self, prefix: Prefix, server: str) -> int:
        """Enters the prompt of a request that is sent to a server. Gives the blocks that it had before."""
        matched = self.match(prefix, server)
        self.caches[server].add(prefix)
        self.open_requests_by_block.update(prefix.blocks)
        return matched

    def close(self, prefix: Prefix) -> None:
        """Notes that a request has ended. Its prompt stays cached."""
        counts = self.open_requests_by_block
        before = list(map(counts.pop, prefix.blocks))
        for block, count in zip(prefix.blocks, before, strict=True):
            if count == 1:  # no other request has this block, and so none has those after it
                break
            counts[block] = count - 1

    def correct(self, opened: OpenRequest, usage: Usage) -> None:
        """Takes a server's own counts of a request: its prompt's size, its output and its cache hits."""
        request = opened.request
        prefix = request.prefix()
        cache = self.caches[opened.server]
        scale = usage.input / max(1, request.prompt_tokens)
        if abs(scale - 1) > SIZE_TOLERANCE:
            prefix = Prefix(prefix.blocks, prefix.tokens_per_byte * scale)
            cache.add(prefix)
        cache.add_output(usage.output)
        # Behind a long queue, a prompt may have been evicted after it was matched.
        if usage.cached_input is None or opened.tokens_ahead * 4 > cache.size.tokens:
            return
        surplus = min(usage.cached_input, usage.input) - prefix.tokens_in(opened.matched_blocks)
        if abs(surplus) < HIT_TOLERANCE * usage.input + HIT_TOLERANCE_TOKENS:
            return
        if surplus > 0:
            cache.size.grow(surplus, prefix.blocks[opened.matched_blocks :], cache.tokens)
        else:
            cache.size.shrink(-surplus, cache.tokens)

    def add_output(self, server: str, tokens: int) -> None:
        if self.caches[server].add_output(tokens):
            self.trim(server)

    def trim(self, server: str) -> None:
        """Cuts a server's part down to the size of its cache.

        It runs once the server has accepted a prompt, so that a rejected one evicts nothing.
        """
        cache = self.caches[server]
        pinned = self.open_requests_by_block if server in self.full else ()
        cache.trim(min(MAX_SERVER_BLOCKS, MAX_INDEX_BLOCKS // len(self.caches)), pinned)

    def clear(self, pod: str) -> None:
        """Empties a server's cache, and those of its ranks."""
        for server, cache in self.caches.items():
            if without_rank(server) == pod:
                cache.clear()

    def forget(self, server: str) -> None:
        self.caches.pop(server, None)
