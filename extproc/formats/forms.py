"""Reads and splices multipart forms. A part that is not edited keeps every byte.

We decide by a form's fields, and a server then reads them with a parser of its own. So a form that two
parsers could read differently is invalid here.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from multipart import MultipartError, MultipartSegment, PushMultipartParser

MAX_PARTS = 256

_SLICE_BYTES = 64 * 1024  # the parser copies what it is given
_CHARSET = r'(?:\s*;\s*charset="?(?:utf-8|us-ascii|iso-8859-1)"?)?'
_CONTENT_TYPE = re.compile(
    rf"""multipart/form-data{_CHARSET}\s*;\s*boundary=("?)([\w'()+,./:=?*-]{{1,200}})\1{_CHARSET}[\s;]*""",
    re.ASCII | re.IGNORECASE,
)
_PLAIN_NAME = re.compile(r"[\w.\[\]-]+", re.ASCII)
_NAME_OPTION = re.compile(r"(?<!file)name[*\d]*\s*=", re.IGNORECASE)


class InvalidForm(ValueError):
    pass


class Part(NamedTuple):
    """Where one part lies: from its boundary at `start` to the next at `end`."""

    name: str
    is_file: bool
    start: int
    content_start: int
    end: int

    def content(self, body: bytes) -> memoryview:
        return memoryview(body)[self.content_start : self.end - len(b"\r\n")]


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/")


def find_parts(body: bytes, content_type: str) -> tuple[Part, ...]:
    """Every part in order. Raises InvalidForm."""
    match = _CONTENT_TYPE.fullmatch(content_type)
    if match is None or content_type.lower().count("boundary=") > 1:
        raise InvalidForm("its Content-Type must be multipart/form-data, with one boundary")
    try:
        segments = list(_segments(body, match[2]))
    except MultipartError as error:
        raise InvalidForm(str(error.args[0]).lower()) from None
    delimiter = b"--" + match[2].encode()
    if body.count(delimiter) != len(segments) + 1:
        raise InvalidForm("its boundary also stands inside a part, or after its end")
    parts = []
    start = body.index(delimiter)
    for segment in segments:
        end = body.index(delimiter, start + len(delimiter))
        content_start = end - len(b"\r\n") - segment.size
        parts.append(Part(_name_of(segment), bool(segment.filename), start, content_start, end))
        start = end
    return tuple(parts)


def splice(
    body: bytes, parts: Collection[Part], setting: Mapping[str, bytes], removing: Collection[str]
) -> bytes:
    """Replaces or takes out every part of each name. Gives the very same object if there is none."""
    view = memoryview(body)
    pieces: list[bytes | memoryview] = []
    position = 0
    for part in parts:
        if part.name in setting or part.name in removing:
            pieces.append(view[position : part.start])
            position = part.end
        if part.name in setting:
            # Its own headers go, since one may give the old content's length.
            boundary_line = view[part.start : body.index(b"\r\n", part.start)]
            head = b'\r\nContent-Disposition: form-data; name="%s"\r\n\r\n' % part.name.encode()
            pieces += (boundary_line, head, setting[part.name], b"\r\n")
    return b"".join([*pieces, view[position:]]) if pieces else body


def _segments(body: bytes, boundary: str) -> Iterator[MultipartSegment]:
    with PushMultipartParser(boundary, max_segment_count=MAX_PARTS, header_charset="latin-1") as parser:
        for start in range(0, len(body), _SLICE_BYTES):
            events = parser.parse(body[start : start + _SLICE_BYTES])
            yield from (event for event in events if isinstance(event, MultipartSegment))


def _name_of(segment: MultipartSegment) -> str:
    name = segment.name or ""
    dispositions = [value for header, value in segment.headerlist if header == "Content-Disposition"]
    if len(_NAME_OPTION.findall(" ".join(dispositions))) != 1 or not _PLAIN_NAME.fullmatch(name):
        raise InvalidForm("each part must have one name, made of letters, digits and `_.-[]`")
    if any("\n" in value or "\r" in value for _, value in segment.headerlist):
        raise InvalidForm("a part's header has a stray line break")
    return name
