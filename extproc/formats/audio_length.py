"""How long an uploaded recording is, for limits and for when its server does not say."""

import io
import math
from collections.abc import Iterable

from tinytag import TinyTag, TinyTagException

# For a format whose length cannot be read, such as WebM: 64 kbit/s.
USUAL_BYTES_PER_SECOND = 8000
# No speech codec is sparer, so a header that claims more time than this allows is wrong.
LEAST_BYTES_PER_SECOND = 100
# A file of countless tiny chunks must not hold up the event loop.
MAX_READS = 20_000


def seconds_of_audio(files: Iterable[memoryview]) -> int:
    """Rounded up, as servers do, and at least 1. Only the largest file is opened, and only it counts."""
    audio = max(files, key=len, default=memoryview(b""))
    try:
        stated = TinyTag.get(file_obj=_LimitedFile(audio), tags=False).duration or 0
    except TinyTagException:
        stated = 0
    seconds = stated if stated > 0 else len(audio) / USUAL_BYTES_PER_SECOND
    return max(1, math.ceil(min(seconds, len(audio) / LEAST_BYTES_PER_SECOND)))


class _LimitedFile(io.BytesIO):
    """A file that fails after MAX_READS reads."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > MAX_READS:
            raise OSError("the file has too many chunks")
        return super().read(size)
