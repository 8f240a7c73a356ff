"""Measures the text of a reply as it passes, for when the server reports no count."""

from operator import add

from extproc.formats.prompt_size import PromptSize, SampledField
from extproc.formats.text_features import Sample

# Text is measured in runs of this size, which costs a chunk next to nothing.
_RUN_BYTES = 1024
# No token is longer, so a longer piece at the start of a choice is its echoed prompt.
_MAX_TOKEN_BYTES = 32


class OutputSize:
    """The pieces of text in a reply, still JSON-encoded. Each holds at least one token."""

    def __init__(self, echoes: int = 0) -> None:
        """`echoes` is how many choices of a stream start with a piece that repeats the prompt."""
        self.pieces = 0
        self._echoes = echoes
        self._unmeasured = bytearray()
        self._counts: list[float] = []
        self._first_sample: SampledField | None = None

    def add(self, pieces: list[bytes]) -> None:
        for piece in pieces:
            if self._echoes and (not self.pieces or len(piece) > _MAX_TOKEN_BYTES):
                self._echoes -= 1
            else:
                self._unmeasured += piece
            self.pieces += 1
        if len(self._unmeasured) > _RUN_BYTES:
            self._measure()

    def text(self) -> PromptSize:
        """All the text so far, measured as a prompt would be."""
        self._measure()
        return PromptSize(self._counts)

    def samples(self) -> list[SampledField]:
        """Of the first run of text, which for an unstreamed reply is all of it."""
        self._measure()
        return [self._first_sample] if self._first_sample else []

    def _measure(self) -> None:
        if self._unmeasured:
            sample = Sample(memoryview(bytes(self._unmeasured)))
            counts = sample.count_all()
            if self._first_sample is None:
                self._first_sample = SampledField(sample.encoded, sample.scale, len(sample.windows), True)
            self._counts = list(map(add, self._counts, counts)) if self._counts else counts
            self._unmeasured.clear()
