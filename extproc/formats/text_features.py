"""Counts the features of JSON-encoded text that predict its tokens, without tokenizing it.

Long text is measured on a sample, drawn so that a client cannot know which bytes will be looked at.
"""

import json
import re
import string
from collections.abc import Iterable, Sequence
from itertools import filterfalse, repeat
from os import urandom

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
# Drawing a window and measuring it costs as much as measuring this many bytes in a row.
_WINDOW_COST_BYTES = 100

# English has "th" in about one word of eight, so this leaves room for English that has few.
_WORDS_PER_TH = 16


def _class_table(classes: dict[int, Iterable[int]], default: int) -> bytes:
    """For `bytes.translate`. A byte that is in two classes gets the later."""
    table = bytearray([default] * 256)
    for mark, members in classes.items():
        for member in members:
            table[member] = mark
    return bytes(table)


# Each class is one bit. A text's classes then make one integer, which is faster to count than its bytes.
_LOWER, _RARE, _UPPER, _DIGIT, _PUNCTUATION, _SPACE, _LINE_BREAK = range(7)
_ASCII_CLASSES = _class_table(
    {
        1 << _LOWER: string.ascii_lowercase.encode(),
        1 << _LOWER | 1 << _RARE: b"jkqvz",  # rare in English; common in other languages and in random text
        1 << _UPPER: string.ascii_uppercase.encode(),
        1 << _DIGIT: string.digits.encode(),
        1 << _SPACE: b" \t\r",
        1 << _LINE_BREAK: b"\n",
    },
    default=1 << _PUNCTUATION,
)
_LOWEST_BITS = int.from_bytes(b"\x01" * _WINDOW_COST_BYTES * SAMPLE_WINDOWS)
# By the high byte of a UTF-16 code unit, in the order of TEXT_FEATURES. An emoji is two units.
_SCRIPT_BLOCKS = (
    (0x01, 0x02, 0x1E),
    (0x03, 0x04),
    (0x05, 0x06),
    range(0x09, 0x0F),
    (*range(0x30, 0xA0), 0xFF),
    range(0xAC, 0xD8),
    (*range(0x20, 0x2C), *range(0xD8, 0xE0)),
)
_SCRIPTS = _class_table(dict(enumerate(_SCRIPT_BLOCKS)), default=len(_SCRIPT_BLOCKS))
_NO_SCRIPTS = (0,) * (len(_SCRIPT_BLOCKS) + 1)
_BACKSLASH = ord("\\")
_find_unicode_escape = re.compile(rb"\\u").search  # faster than `in`, for two bytes
_JSON_RUN = re.compile(rb'((?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+)|(")|([^"\\]+)')
_ESCAPES = (
    (b"\\\\", b"/"),
    (b'\\"', b"'"),
    (b"\\n", b"\n"),
    (b"\\t", b"\t"),
    (b"\\r\n", b"\n"),
    (b"\\r", b"\n"),
    (b"\\/", b"/"),
)


class Sample:
    """A JSON value, or windows from all over it if it is long."""

    __slots__ = ("encoded", "pieces", "scale", "windows")

    def __init__(self, value: memoryview, window_count: int = SAMPLE_WINDOWS) -> None:
        is_short = len(value) <= _WINDOW_COST_BYTES * window_count
        self.windows = [] if is_short else _draw_windows(value, window_count)
        encoded = value.tobytes() if is_short else _join_windows(self.windows)
        self.encoded = encoded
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


def decode_pieces(encoded: bytes) -> list[str]:
    """A sample's strings, and what stands between them, with every escape undone."""
    pieces = [""]
    for escapes, quote, plain in _JSON_RUN.findall(encoded):
        if quote:
            pieces.append("")
        else:
            pieces[-1] += json.loads(b'"%s"' % escapes) if escapes else plain.decode(errors="ignore")
    return [piece.encode(errors="replace").decode() for piece in pieces]  # a window may cut a surrogate pair


def _draw_windows(value: memoryview, count: int) -> list[bytes]:
    """One window from each of `count` equal parts of the value, at a random place in it."""
    stride = (len(value) - WINDOW_BYTES) / count
    draws = memoryview(urandom(2 * count)).cast("H")
    starts = [int((part + draw / 65536) * stride) for part, draw in enumerate(draws)]
    return [value[start : start + WINDOW_BYTES].tobytes() for start in starts]


def _join_windows(windows: list[bytes]) -> bytes:
    """The windows as one text, without the characters and `\\uXXXX` escapes that their edges cut."""
    joined = b"".join(map(bytes.removesuffix, windows, repeat(b"\\")))
    if _find_unicode_escape(joined):
        return b"".join(map(_without_cut_escapes, windows))
    return joined if joined.isascii() else b"\xff".join(windows).decode(errors="ignore").encode()


def _count_features(text: bytes) -> list[float]:
    """A count for each of TEXT_FEATURES. The text is UTF-8 and may hold `\\uXXXX` escapes."""
    scripts: Sequence[int] = _NO_SCRIPTS
    if _BACKSLASH in text or not text.isascii():
        text, scripts = _separate_scripts(text)
    classes = int.from_bytes(text.translate(_ASCII_CLASSES))
    lower = classes & _LOWEST_BITS
    upper = classes >> _UPPER & _LOWEST_BITS
    punctuation = classes >> _PUNCTUATION & _LOWEST_BITS
    spaces = classes >> _SPACE & _LOWEST_BITS
    rare_letters = (classes >> _RARE & _LOWEST_BITS).bit_count()
    # Shifting by a byte sets each character against the one after it.
    words = (spaces >> 16 & lower >> 8 & lower).bit_count()
    return [
        lower.bit_count() - rare_letters,
        rare_letters,
        upper.bit_count() - _deep_in_runs(upper) / 2,  # a run of capitals, or of punctuation, has few tokens
        (lower >> 8 & upper).bit_count(),
        max(0, words - _WORDS_PER_TH * text.count(b"th")),
        (classes >> _DIGIT & _LOWEST_BITS).bit_count(),
        punctuation.bit_count() - _deep_in_runs(punctuation) * 0.75,
        spaces.bit_count(),
        # Tokenizers join a run of spaces or of tabs, and seldom a mix of them.
        (classes >> _LINE_BREAK & _LOWEST_BITS).bit_count() + text.count(b" \t"),
        *scripts,
    ]


def _deep_in_runs(members: int) -> int:
    """How many characters of a class follow two others of it."""
    return (members >> 16 & members >> 8 & members).bit_count()


def _separate_scripts(text: bytes) -> tuple[bytes, list[int]]:
    """The ASCII characters, and a count of the others by script."""
    characters = text.decode(errors="ignore")
    if _BACKSLASH in text:
        characters = characters.encode("raw_unicode_escape").decode("raw_unicode_escape", "ignore")
    high_bytes = characters.encode("utf-16-be", "surrogatepass")[::2]
    ascii_text = characters.encode("ascii", "ignore")
    scripts = high_bytes.translate(_SCRIPTS, delete=b"\0")
    counts = list(map(scripts.count, range(len(_NO_SCRIPTS))))
    counts[0] += len(high_bytes) - len(scripts) - len(ascii_text)  # Latin-1, which shares ASCII's high byte
    return ascii_text, counts


def _without_cut_escapes(window: bytes) -> bytes:
    first = window.find(b"\\", 0, 6)
    last = window.rfind(b"\\", -5)
    return window[max(first, 0) : last if last > 0 else None]
