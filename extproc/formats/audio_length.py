"""How long an uploaded recording is, for limits and for when its server does not say."""

import io
import math
from collections.abc import Iterable

from tinytag import TinyTag, TinyTagException

# For a format whose length cannot be read, such as WebM: 64 kbit/s.
USUAL_BYTES_PER_SECOND = 8000
# No speech codec is sparer, so a header that claims more time than this allows is wrong.
LEAST_BYTES_PER_SECOND = 100
MOST_LOSSY_BYTES_PER_SECOND = 40_000
MAX_TAG_BYTES = 256 * 1024  # a cover picture, say
# A file of countless tiny chunks must not hold up the event loop.
MAX_READS = 20_000


def seconds_of_audio(files: Iterable[memoryview]) -> int:
    """Rounded up, as servers do, and at least 1. Only the largest file is opened, and only it counts."""
    audio = max(files, key=len, default=memoryview(b""))
    try:
        seconds = _stated_seconds(TinyTag.get(file_obj=_LimitedFile(audio), tags=False), len(audio))
    except TinyTagException:
        seconds = 0
    seconds = seconds or len(audio) / USUAL_BYTES_PER_SECOND
    return max(1, math.ceil(min(seconds, len(audio) / LEAST_BYTES_PER_SECOND)))


def _stated_seconds(header: TinyTag, size: int) -> float:
    """0 if the header gives no length, or one that accounts for less than half of the file."""
    seconds = max(0, header.duration or 0)
    is_lossless = header.bitdepth is not None
    frame_bytes = (header.channels or 1) * (header.bitdepth or 0) / 8
    most = (header.samplerate or 0) * frame_bytes if is_lossless else MOST_LOSSY_BYTES_PER_SECOND
    return seconds if size <= 2 * seconds * most + MAX_TAG_BYTES else 0


class _LimitedFile(io.BytesIO):
    """A file that fails after MAX_READS reads."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > MAX_READS:
            raise OSError("the file has too many chunks")
        return super().read(size)
