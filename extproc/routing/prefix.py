"""Names a prompt's prefixes by chained hashes of its bytes."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import Struct
from xxhash import xxh3_64_intdigest

# Small blocks tell short prompts apart, and large ones keep long prompts cheap. Past 4 MiB nothing is hashed.
_BLOCKS_BY_BYTES = {256: 4, 512: 6, 1024: 4, 2048: 28, 4096: 16, 16384: 248}
_OFFSETS = [0, *accumulate(size for size, count in _BLOCKS_BY_BYTES.items() for _ in range(count))]


class Prefix(Struct, frozen=True, gc=False):
    """A prompt as a list of hashes, each of which stands for a block and all that comes before it.

    It has whole blocks only: the next turn of a conversation changes the bytes that close this one.
    """

    blocks: list[int] = []
    tokens_per_byte: float = 0  # far below a quarter if the prompt holds images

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


def hash_prompt(parts: Sequence[memoryview], tokens: int, model: str, salt: bytes) -> Prefix:
    size = sum(map(len, parts))
    count = bisect_right(_OFFSETS, size) - 1
    if not count:
        return Prefix()
    text = parts[0] if len(parts) == 1 else memoryview(b"".join(part[: _OFFSETS[-1]] for part in parts))
    block = xxh3_64_intdigest(salt, xxh3_64_intdigest(model.encode(errors="replace")))
    blocks = []
    for start, end in pairwise(_OFFSETS[: count + 1]):
        block = xxh3_64_intdigest(text[start:end], block)
        blocks.append(block)
    return Prefix(blocks, tokens / size)
