"""Reads and splices JSON objects without re-encoding them, so every other byte stays as it was sent.

msgspec does the reading. It refuses lone surrogates, NaN and a BOM, which the model servers accept, so those
take a slower path through the standard library.
"""

import json
import re
from codecs import BOM_UTF8
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw

MAX_MEMBERS = 1000
# The standard library builds every value, at up to 30 times the size of its text.
MAX_SLOW_PATH_VALUES = 500_000
MAX_SMALL_VALUE_BYTES = 64 * 1024

T = TypeVar("T")

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_scan_value = json.JSONDecoder().raw_decode
_KEY = rb'[ \t\r\n]*+("(?:[^"\\]++|\\.)*+")[ \t\r\n]*+:[ \t\r\n]*+'
_FIRST_KEY = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*+\{" + _KEY)
_NEXT_KEY = re.compile(rb"[ \t\r\n]*+," + _KEY)
_CLOSE = re.compile(rb"[ \t\r\n]*+\}[ \t\r\n]*+\Z")
_EMPTY_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*+\{[ \t\r\n]*+\}[ \t\r\n]*+\Z")


class InvalidJson(ValueError):
    pass


class JsonMember(NamedTuple):
    """Where one top-level member lies: its key from `key_start`, its value from `start` to `end`."""

    key: str
    key_start: int
    start: int
    end: int


def fields(data: bytes) -> dict[str, Raw]:
    """An object's top-level values, unread. Of repeated keys the last wins, as on the servers."""
    found = _fast_fields(data)
    if found is None:
        return {member.key: Raw(data[member.start : member.end]) for member in _scan_members(data)}
    return found


def members(data: bytes) -> list[JsonMember]:
    """Every top-level member in order, repeated keys included."""
    found = _fast_fields(data)
    if not found:
        return _scan_members(data)
    # Lay the values that msgspec found over the bytes. They fit exactly unless a key is repeated.
    located, position, pattern = [], 0, _FIRST_KEY
    for key, raw in found.items():
        match = pattern.match(data, position)
        if match is None or not data.startswith(raw, match.end()):
            return _scan_members(data)
        position, pattern = match.end() + len(raw), _NEXT_KEY
        located.append(JsonMember(key, match.start(1), match.end(), position))
    return located if _CLOSE.match(data, position) else _scan_members(data)


def decode(data: bytes, shape: type[T]) -> T:
    try:
        try:
            return msgspec.json.decode(data, type=shape)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            _check_size_for_slow_path(data)
            return msgspec.convert(json.loads(data.decode("utf-8-sig", "replace")), shape)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise InvalidJson(type(error).__name__) from None


def small_value(raw: Raw | None) -> Any:
    """A setting's value; None if it is absent, unreadable or too large to be one."""
    if raw is None or len(raw) > MAX_SMALL_VALUE_BYTES:
        return None
    try:
        return decode(bytes(raw), object)
    except InvalidJson:
        return None


def text(value: object, limit: int = 256) -> str:
    """A short string that is safe to encode; empty for any other type."""
    if not isinstance(value, str):
        return ""
    return value[:limit] if value.isascii() else value[:limit].encode("utf-8", "replace").decode()


def set_member(
    data: bytes, key: str, value: bytes, *, add: bool = True, located: list[JsonMember] | None = None
) -> bytes:
    """Puts `value`, already encoded, at every occurrence of a top-level key, or else at the object's end.

    A caller that has the `members` of `data` gives them as `located`, which saves a pass over it.
    """
    located = located or members(data)
    spans = [(member.start, member.end) for member in located if member.key == key]
    if not spans and add:
        at = located[-1].end if located else data.index(b"{") + 1
        spans, value = [(at, at)], b'%s"%s":%s' % (b"," if located else b"", key.encode(), value)
    view, kept, position = memoryview(data), [], 0
    for start, end in spans:
        kept.append(view[position:start])
        position = end
    return value.join([*kept, view[position:]])


def remove_members(data: bytes, *keys: str) -> bytes:
    """Takes out every occurrence of these top-level keys. Gives the very same object if there is none."""
    located = members(data)
    if not any(member.key in keys for member in located):
        return data
    view = memoryview(data)
    kept: list[memoryview] = []
    for index, member in enumerate(located):
        if member.key not in keys:
            start = located[index - 1].end if kept else member.key_start  # with its comma, unless it is first
            kept.append(view[start : member.end])
    return b"".join([view[: located[0].key_start], *kept, view[located[-1].end :]])


class _CountedKey(str):
    pass


def _fast_fields(data: bytes) -> dict[str, Raw] | None:
    try:
        found = _decode_fields(data) if len(data) < MAX_SMALL_VALUE_BYTES else _decode_counting_keys(data)
    except RecursionError:
        raise InvalidJson("it is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    if found is None or len(found) > MAX_MEMBERS:
        raise InvalidJson(f"it has over {MAX_MEMBERS} top-level keys")
    return found


def _decode_counting_keys(data: bytes) -> dict[str, Raw] | None:
    """None at the first key too many: millions of them would cost seconds, and twenty times their size."""
    room = iter(range(MAX_MEMBERS))

    def count_key(_type: type, key: str) -> _CountedKey:
        next(room)
        return _CountedKey(key)

    try:
        found = msgspec.json.decode(data, type=dict[_CountedKey, Raw], dec_hook=count_key)
    except StopIteration:
        return None
    return {str(key): value for key, value in found.items()}


def _check_size_for_slow_path(data: bytes) -> None:
    if len(data) > MAX_SLOW_PATH_VALUES and sum(map(data.count, b",[{")) > MAX_SLOW_PATH_VALUES:
        raise InvalidJson(f"it is malformed or repeats a key, and has over {MAX_SLOW_PATH_VALUES} values")


def _scan_members(data: bytes) -> list[JsonMember]:
    if _EMPTY_OBJECT.match(data):
        return []
    if not data[:1024].removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
        raise InvalidJson("it is not an object")
    _check_size_for_slow_path(data)
    characters = data.decode("latin-1")  # one character a byte, so positions carry over
    located: list[JsonMember] = []
    position, pattern = 0, _FIRST_KEY
    while not (located and _CLOSE.match(data, position)):
        match = pattern.match(data, position)
        if match is None:
            raise InvalidJson(f"expected a key or the object's end after byte {position}")
        if len(located) == MAX_MEMBERS:
            raise InvalidJson(f"it has over {MAX_MEMBERS} top-level keys")
        try:
            key = json.loads(match[1])
            position, pattern = _scan_value(characters, match.end())[1], _NEXT_KEY
        except RecursionError:
            raise InvalidJson("it is nested too deeply") from None
        except json.JSONDecodeError as error:
            raise InvalidJson(f"{error.msg.removesuffix(' at').lower()} at byte {error.pos}") from None
        except ValueError:
            raise InvalidJson(f"an unreadable key or number after byte {position}") from None
        located.append(JsonMember(key, match.start(1), match.end(), position))
    return located
