"""Counts the features of JSON-encoded text that predict its tokens, without tokenizing it.

Long text is measured on a sample, drawn so that a client cannot know which bytes will be looked at.
"""

import os
import string
from collections.abc import Sequence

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
SAMPLE_BYTES = WINDOW_BYTES * SAMPLE_WINDOWS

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
_ESCAPES = ((b"\\\\", b"/"), (b'\\"', b"'"), (b"\\n", b"\n"), (b"\\t", b" "), (b"\\r", b""), (b"\\/", b"/"))


def sample_windows(value: memoryview, windows: int) -> list[bytes]:
    """One window from each of `windows` equal parts of the value, at a random place in it."""
    stride = (len(value) - WINDOW_BYTES) / windows
    draws = memoryview(os.urandom(2 * windows)).cast("H")
    starts = [int((part + draw / 65536) * stride) for part, draw in enumerate(draws)]
    return [value[start : start + WINDOW_BYTES].tobytes() for start in starts]


def join_windows(windows: list[bytes]) -> bytes:
    """The windows as one text, without the characters and `\\uXXXX` escapes that their edges cut."""
    sample = b"".join(windows)
    if b"\\u" in sample:
        return b"".join(map(_without_cut_escapes, windows))
    return sample if sample.isascii() else b"\xff".join(windows).decode(errors="ignore").encode()


def split_at_quotes(encoded: bytes) -> list[bytes]:
    """JSON's strings and what stands between them, with all escapes but `\\uXXXX` undone."""
    if b"\\" in encoded:
        for escape, character in _ESCAPES:
            encoded = encoded.replace(escape, character)
    return encoded.split(b'"')


def count_features(text: bytes) -> list[float]:
    """A count for each of TEXT_FEATURES. The text is UTF-8 and may hold `\\uXXXX` escapes."""
    scripts: Sequence[int] = _NO_SCRIPTS
    if b"\\" in text or not text.isascii():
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
