"""Counts the features of JSON-encoded text that predict its tokens, without tokenizing it.

Long text is measured on a sample, drawn so that a client cannot know which bytes will be looked at.
"""

import os
import string
from collections.abc import Sequence
from itertools import filterfalse

TEXT_FEATURES = (
    "common_letters",
    "rare_letters",
    "capitals",
    "case_changes",
    "foreign_words",
    "digits",
    "punctuation",
    "spaces",
    "line_breaks",
    "accented_letters",
    "greek_cyrillic",
    "hebrew_arabic",
    "indic_thai",
    "cjk",
    "hangul",
    "symbols",
    "other_scripts",
)

WINDOW_BYTES = 48
SAMPLE_WINDOWS = 40

# English has "th" in about one word of eight, so this leaves room for English that has few.
_WORDS_PER_TH = 16


def _class_table(classes: dict[str, Sequence[int]], default: str) -> bytes:
    table = bytearray(default.encode() * 256)
    for name, members in classes.items():
        for member in members:
            table[member] = ord(name)
    return bytes(table)


_ASCII_CLASSES = _class_table(
    {
        "a": string.ascii_lowercase.encode(),
        "A": string.ascii_uppercase.encode(),
        "0": string.digits.encode(),
        " ": b" \t\r",
        "n": b"\n",
    },
    default=".",
)
# Rare in English and common in other languages, in names and in random text.
_RARE_LETTERS = b"jkqvz"
# By the high byte of a UTF-16 code unit, in the order of TEXT_FEATURES. An emoji is two units.
_SCRIPTS = _class_table(
    {
        "L": (0x00, 0x01, 0x02, 0x1E),
        "G": (0x03, 0x04),
        "H": (0x05, 0x06),
        "I": range(0x09, 0x0F),
        "C": (*range(0x30, 0xA0), 0xFF),
        "K": range(0xAC, 0xD8),
        "S": (*range(0x20, 0x2C), *range(0xD8, 0xE0)),
    },
    default="O",
)
_NO_SCRIPTS = (0,) * 8
_BACKSLASH = ord("\\")
_ESCAPES = ((b"\\\\", b"/"), (b'\\"', b"'"), (b"\\n", b"\n"), (b"\\t", b" "), (b"\\r", b""), (b"\\/", b"/"))


class Sample:
    """A JSON value, or windows from all over it if it is longer than they would be."""

    __slots__ = ("pieces", "scale", "windows")

    def __init__(self, value: memoryview, window_count: int = SAMPLE_WINDOWS) -> None:
        is_short = len(value) <= WINDOW_BYTES * window_count
        self.windows = [] if is_short else _draw_windows(value, window_count)
        encoded = value.tobytes() if is_short else _join_windows(self.windows)
        self.scale = 1 if is_short else len(value) / max(1, len(encoded))  # from the sample to the whole
        for escape, character in _ESCAPES:
            if _BACKSLASH not in encoded:
                break
            encoded = encoded.replace(escape, character)
        self.pieces = encoded.split(b'"')  # strings, and what stands between them

    def count_all(self) -> list[float]:
        """The whole value's count of each of TEXT_FEATURES."""
        return self._scaled(_count_features(b'"'.join(self.pieces)))

    def count_without(self, unseen: frozenset[bytes]) -> list[float]:
        """Likewise, leaving out the quotes and these pieces."""
        return self._scaled(_count_features(b"".join(filterfalse(unseen.__contains__, self.pieces))))

    def _scaled(self, counts: list[float]) -> list[float]:
        return [count * self.scale for count in counts] if self.windows else counts


def _draw_windows(value: memoryview, count: int) -> list[bytes]:
    """One window from each of `count` equal parts of the value, at a random place in it."""
    stride = (len(value) - WINDOW_BYTES) / count
    draws = memoryview(os.urandom(2 * count)).cast("H")
    starts = [int((part + draw / 65536) * stride) for part, draw in enumerate(draws)]
    return [value[start : start + WINDOW_BYTES].tobytes() for start in starts]


def _join_windows(windows: list[bytes]) -> bytes:
    """The windows as one text, without the characters and `\\uXXXX` escapes that their edges cut."""
    joined = b"".join(windows)
    if b"\\u" in joined:
        return b"".join(map(_without_cut_escapes, windows))
    return joined if joined.isascii() else b"\xff".join(windows).decode(errors="ignore").encode()


def _count_features(text: bytes) -> list[float]:
    """A count for each of TEXT_FEATURES. The text is UTF-8 and may hold `\\uXXXX` escapes."""
    scripts: Sequence[int] = _NO_SCRIPTS
    if _BACKSLASH in text or not text.isascii():
        text, scripts = _separate_scripts(text)
    count = text.translate(_ASCII_CLASSES).count
    rare_letters = len(text) - len(text.translate(None, _RARE_LETTERS))
    return [
        count(b"a") - rare_letters,
        rare_letters,
        count(b"A") - count(b"AAA") * 1.5,  # a run of capitals, or of punctuation, has few tokens
        count(b"aA"),
        max(0, count(b" aa") - _WORDS_PER_TH * text.count(b"th")),
        count(b"0"),
        count(b".") - count(b"...") * 2,
        count(b" "),
        count(b"n"),
        *scripts,
    ]


def _separate_scripts(text: bytes) -> tuple[bytes, list[int]]:
    """The ASCII characters, and a count of the others by script."""
    characters = text.decode(errors="ignore")
    if "\\u" in characters:
        characters = characters.encode("raw_unicode_escape").decode("raw_unicode_escape", "ignore")
    high_bytes = characters.encode("utf-16-be", "surrogatepass")[::2]
    counts = list(map(high_bytes.translate(_SCRIPTS).count, b"LGHICKSO"))
    ascii_text = characters.encode("ascii", "ignore")
    counts[0] -= len(ascii_text)
    return ascii_text, counts


def _without_cut_escapes(window: bytes) -> bytes:
    first = window.find(b"\\", 0, 6)
    last = window.rfind(b"\\", -5)
    return window[max(first, 0) : last if last > 0 else None]
