"""Names a prompt's prefixes by chained hashes of its bytes."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, compress, islice, pairwise

from msgspec import Struct
from xxhash import xxh3_64_intdigest

# Small blocks tell short prompts apart, and large ones keep long prompts cheap. Past 4 MiB nothing is hashed.
_BLOCKS_BY_BYTES = {256: 4, 512: 6, 1024: 4, 2048: 28, 4096: 16, 16384: 248}
_OFFSETS = [0, *accumulate(size for size, count in _BLOCKS_BY_BYTES.items() for _ in range(count))]
FIRST_BLOCK_BYTES = _OFFSETS[1]
_SPANS = [slice(start, end) for start, end in pairwise(_OFFSETS)]
# The most that closes a prompt's JSON, which the next turn replaces.
_CLOSING_BYTES = 16
_MAX_ENDINGS_TRIED = 3


class Ending(Struct, frozen=True, gc=False):
    """What follows a prompt's last whole block. By this a later prompt is known to continue it."""

    offset: int  # where it ends, short of the closing bytes
    digest: int
    continued_blocks: int  # those of the earlier prompt that this one continues, or 0


class Prefix(Struct, frozen=True, gc=False):
    """A prompt as a list of hashes, each of which stands for a block and all that comes before it.

    It has whole blocks only: the next turn of a conversation changes the bytes that close this one.
    """

    blocks: list[int] = []
    tokens_per_byte: float = 0  # far below a quarter if the prompt holds images
    ending: Ending | None = None

    @property
    def continued_blocks(self) -> int:
        """How many of the blocks were the conversation's turn before. 0 if there was none."""
        return self.ending.continued_blocks if self.ending else 0

    def without_ending(self) -> "Prefix":
        """The same blocks, as a prompt that continues none and that none continues."""
        return Prefix(self.blocks, self.tokens_per_byte)

    def tokens_in(self, blocks: int) -> int:
        """The tokens in the first so many blocks."""
        return int(_OFFSETS[blocks] * self.tokens_per_byte)

    def block_tokens(self) -> list[int]:
        """The tokens in each block."""
        tokens: list[int] = []
        for size, count in _BLOCKS_BY_BYTES.items():
            tokens += [int(size * self.tokens_per_byte)] * count
            if len(tokens) >= len(self.blocks):
                break
        return tokens[: len(self.blocks)]


NO_BLOCKS = Prefix()


def bytes_in(blocks: int) -> int:
    """The size of a prompt's first so many blocks."""
    return _OFFSETS[blocks]


def hash_prompt(
    parts: Sequence[memoryview], tokens: int, model: str, salt: bytes, earlier: Mapping[int, Ending] = {}
) -> Prefix:
    """`earlier` has the endings of the prompts that this one may continue, by their last block."""
    size = sum(map(len, parts))
    count = bisect_right(_OFFSETS, size) - 1
    if not count:
        return NO_BLOCKS
    text = parts[0] if len(parts) == 1 else memoryview(b"".join(part[: _OFFSETS[-1]] for part in parts))
    block = xxh3_64_intdigest(salt, xxh3_64_intdigest(model.encode(errors="replace")))
    blocks = [block := xxh3_64_intdigest(text[span], block) for span in _SPANS[:count]]
    end = min(size - _CLOSING_BYTES, _OFFSETS[-1])
    digest = xxh3_64_intdigest(text[_OFFSETS[count] : end])
    return Prefix(blocks, tokens / size, Ending(end, digest, _continued_blocks(text, blocks, end, earlier)))


def _continued_blocks(text: memoryview, blocks: list[int], end: int, earlier: Mapping[int, Ending]) -> int:
    """Whole blocks in common are not enough: two questions about one document have those."""
    if earlier.keys().isdisjoint(reversed(blocks)):
        return 0
    counts = compress(range(len(blocks), 0, -1), map(earlier.__contains__, reversed(blocks)))
    for count in islice(counts, _MAX_ENDINGS_TRIED):
        ending = earlier[blocks[count - 1]]
        if ending.offset <= end and ending.digest == xxh3_64_intdigest(text[_OFFSETS[count] : ending.offset]):
            return count if ending.offset < end else ending.continued_blocks  # a repeat is what it repeats
    return 0
