"""How many tokens a server's cache holds: what its engine says, corrected by the hits that it reports."""

from collections.abc import Sequence
from itertools import islice

DEFAULT_TOKENS = 500_000
MIN_TOKENS = 2048
# An engine that states its size may have more, in CPU memory or on disk, and seldom has much less.
LEAST_SHARE_OF_STATED = 0.75
# A miss has other causes too, such as a template that rewrites history, so it counts for less than a hit.
SHRINK_PER_MISSED_TOKEN = 0.5
EVICTED_SAMPLE_STEP = 4


class CacheSize:
    """Grows when the server has a prompt that we had evicted, and shrinks when it lacks one that we kept."""

    def __init__(self) -> None:
        self.tokens = DEFAULT_TOKENS
        self.stated_tokens = 0  # by the engine's metrics; 0 if they do not say
        self._evicted: dict[int, None] = {}  # a sample of blocks, the oldest first

    @property
    def assured_tokens(self) -> int:
        """What the cache is known to hold. 0 if the engine does not say."""
        return self.stated_tokens and max(self.stated_tokens, self.tokens)

    def state(self, tokens: int) -> None:
        """Takes the engine's figure. What was learned stands until that changes."""
        if tokens != self.stated_tokens:
            is_learned = not self.stated_tokens and self.tokens != DEFAULT_TOKENS  # from a replica, perhaps
            self.tokens = max(tokens, self.tokens) if is_learned else tokens
            self.stated_tokens = tokens

    def note_evicted(self, blocks: Sequence[int], max_blocks: int) -> None:
        """Remembers enough to recognise the last `max_blocks` or so."""
        evicted = self._evicted
        evicted.update(dict.fromkeys(blocks[::EVICTED_SAMPLE_STEP]))
        if len(evicted) * EVICTED_SAMPLE_STEP > max_blocks:
            self._evicted = dict.fromkeys(islice(evicted, len(evicted) // 4, None))

    def grow(self, tokens: int, blocks: Sequence[int], indexed_tokens: int) -> None:
        """The server had these blocks, and we did not. That says nothing of size unless we evicted them."""
        if not self._evicted.keys().isdisjoint(blocks):
            # No further than the index has filled, or one round of such hits would overshoot.
            self.tokens = max(self.tokens, min(self.tokens + tokens, 2 * indexed_tokens))

    def shrink(self, tokens: int, indexed_tokens: int) -> None:
        """We had so many tokens of a prompt, and the server did not."""
        least = int(self.stated_tokens * LEAST_SHARE_OF_STATED) or MIN_TOKENS
        if indexed_tokens > least:
            smaller = min(self.tokens, indexed_tokens) - int(tokens * SHRINK_PER_MISSED_TOKEN)
            self.tokens = max(least, smaller)
