"""Names a prompt's prefixes by chained hashes of its bytes, and remembers which an endpoint has cached."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise, repeat, takewhile

from msgspec import Struct
from xxhash import xxh3_64_intdigest

# Small blocks tell short prompts apart, and large ones keep long prompts cheap. Past 4 MiB nothing is hashed.
_BLOCK_BYTES = [256] * 4 + [512] * 6 + [1024] * 4 + [2048] * 28 + [4096] * 16 + [16384] * 248
_OFFSETS = list(accumulate(_BLOCK_BYTES, initial=0))


class Prefix(Struct, frozen=True, array_like=True, gc=False):
    """Whole blocks only: the next turn of a conversation changes the bytes that close this one."""

    blocks: list[int] = []
    tokens_per_byte: float = 0  # far below a quarter if the prompt holds images

    def tokens_in(self, blocks: int) -> int:
        return int(_OFFSETS[blocks] * self.tokens_per_byte)

    def block_tokens(self) -> list[int]:
        scale = self.tokens_per_byte
        return [int(size * scale) for size in _BLOCK_BYTES[: len(self.blocks)]]


def hash_prompt(parts: Sequence[memoryview], tokens: int, model: str, salt: bytes) -> Prefix:
    size = sum(map(len, parts))
    count = bisect_right(_OFFSETS, size) - 1
    if not count:
        return Prefix()
    text = parts[0] if len(parts) == 1 else memoryview(b"".join(part[: _OFFSETS[-1]] for part in parts))
    block = xxh3_64_intdigest(salt, xxh3_64_intdigest(model.encode(errors="replace")))
    spans = pairwise(_OFFSETS[: count + 1])
    return Prefix([block := xxh3_64_intdigest(text[start:end], block) for start, end in spans], tokens / size)


class PrefixCache:
    """Our guess at one endpoint's cache.

    Tails are evicted before their heads, so what is known of a prompt is a prefix, found by bisection.
    """

    def __init__(self) -> None:
        self.tokens = 0
        # Tokens by block, the oldest first. Unlike an OrderedDict, the garbage collector never walks this.
        self.blocks: dict[int, int] = {}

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

    def add_as_oldest(self, blocks: dict[int, int]) -> None:
        unknown = {block: tokens for block, tokens in blocks.items() if block not in self.blocks}
        self.tokens += sum(unknown.values())
        self.blocks = unknown | self.blocks

    def remove(self, blocks: Sequence[int]) -> None:
        self.tokens -= sum(map(self.blocks.pop, blocks, repeat(0)))

    def trim(self, max_tokens: int, max_blocks: int) -> None:
        blocks, excess = self.blocks, self.tokens - max_tokens
        if excess > 0 or len(blocks) > max_blocks:
            too_large = len(list(takewhile(excess.__gt__, accumulate(blocks.values(), initial=0))))
            # And a few more, because finding a dict's first entry steps over all those deleted before it.
            self.remove(list(islice(blocks, max(too_large, len(blocks) - max_blocks) + len(blocks) // 128)))


def match_all(prefix: Prefix, caches: Sequence[PrefixCache]) -> list[int]:
    """How many of a prompt's blocks each cache has."""
    blocks = prefix.blocks
    if not blocks:
        return [0] * len(caches)
    tail_first, matches, matched = blocks[::-1], [], 0
    last_hit: int | None = None
    first_miss: int | None = blocks[0]
    for cache in caches:
        # Most have just as much as the one before, and two look-ups show that.
        if first_miss in cache.blocks or (matched and last_hit not in cache.blocks):
            matched = cache.match(tail_first)
            last_hit, first_miss = blocks[matched - 1], blocks[matched] if matched < len(blocks) else None
        matches.append(matched)
    return matches
