"""The one reader of a batch's input: pieces of the file in, lines ready to store out. It does no I/O."""

import codecs
import json
import re
import zlib
from hashlib import blake2b
from typing import Any

from msgspec import Raw

from extproc.batch.results import error_line
from extproc.config.tuning import MIB
from extproc.domain.batches import Line
from extproc.formats.apis import canonical_path, find_api
from extproc.formats.jsonbytes import InvalidJson, fields, small_value
from extproc.formats.request import ParsedRequest, read_request

ENDPOINTS = (
    *("/v1/responses", "/v1/chat/completions", "/v1/completions"),
    *("/v1/embeddings", "/v1/rerank", "/v1/score"),
)
MAX_LINES = 50_000
MAX_INPUT_BYTES = 200 * MIB
MAX_ID_LENGTH = 512
MAX_LISTED_ERRORS = 100

# UTF-32 first, because its little-endian mark begins like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_APIS = [find_api("POST", endpoint) for endpoint in ENDPOINTS]
_NOT_BLANK = re.compile(rb"\S[^\n]*")
# Prompts are compared at these lengths, from 32 bytes to about 200 kB.
_PREFIX_LENGTHS = [int(32 * 1.25**step) for step in range(40)]


class BadInput(Exception):
    """A file or a line that cannot be used, with the code that the client is shown."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class InputReader:
    """Splits an input file into lines, and checks each.

    Raises BadInput for a file that cannot be used at all. A bad line only becomes a line of errors.
    """

    def __init__(self, endpoint: str, max_line_bytes: int) -> None:
        self.errors: list[dict[str, Any]] = []  # the first few
        self.model: str | None = None  # which every good line so far has named
        self._endpoint = endpoint
        self._max_line_bytes = max_line_bytes
        self._api = find_api("POST", endpoint)
        self._decoder: codecs.IncrementalDecoder | None = None
        self._started = False
        self._unended = bytearray()
        self._number = 1
        self._count = 0
        self._good = 0
        self._seen: dict[bytes, int] = {}

    def feed(self, piece: bytes) -> list[Line]:
        """Gives the lines that a piece completes. An empty piece is the end.

        The first piece must have four bytes, if the file has, for its encoding to be told.
        """
        ended, newline, rest = (self._as_utf8(piece) + (b"" if piece else b"\n")).rpartition(b"\n")
        lines = []
        if newline:
            text = b"".join((self._unended, ended))
            self._unended = bytearray()
            counted = 0
            for match in _NOT_BLANK.finditer(text):
                self._number += text.count(b"\n", counted, match.start())
                counted = match.end()
                # Files that were joined together have a mark at the start of each.
                if content := match[0].removeprefix(codecs.BOM_UTF8).lstrip():
                    lines.append(self._line(content))
            self._number += text.count(b"\n", counted) + 1
        # Past the limit and a mark, the line is refused whatever follows.
        if len(self._unended) <= self._max_line_bytes + len(codecs.BOM_UTF8):
            self._unended += rest if self._unended else rest.lstrip()
        if not piece and not self._count:
            raise BadInput("empty_file", "The input file has no lines.")
        if not piece and not self._good:
            raise BadInput("no_valid_lines", "No line is a valid request. Each must be one JSON object.")
        return lines

    def _as_utf8(self, piece: bytes) -> bytes:
        if not self._started:
            self._started = True
            if encoding := next((name for mark, name in _MARKS.items() if piece.startswith(mark)), None):
                self._decoder = codecs.getincrementaldecoder(encoding)()
            elif b"\0" in piece[:4] or piece.startswith((b"\x1f\x8b", b"PK\x03\x04")):
                message = "The file is compressed, or is neither UTF-8 nor UTF-16 with a byte order mark."
                raise BadInput("unreadable_file", message)
        try:
            return self._decoder.decode(piece, final=not piece).encode() if self._decoder else piece
        except UnicodeDecodeError as error:
            raise BadInput(
                "unreadable_file", f"The file is not valid {error.encoding}: {error.reason}."
            ) from None

    def _line(self, text: bytes) -> Line:
        self._count += 1
        if self._count > MAX_LINES:
            raise BadInput("too_many_lines", f"The input file has over {MAX_LINES} lines.")
        number = self._number
        custom_id = b"null"
        try:
            found = self._fields(text)
            custom_id = _custom_id(found.get("custom_id"))
            first = self._seen.setdefault(blake2b(custom_id, digest_size=16).digest(), number)
            if first != number:
                raise BadInput("duplicate_custom_id", f"Line {first} has the same `custom_id`.")
            self._check_target(
                small_value(found.get("method")), small_value(found.get("url", found.get("path")))
            )
            body, parsed = _body(found.get("body"))
        except BadInput as bad:
            if len(self.errors) < MAX_LISTED_ERRORS:
                self.errors.append({"code": bad.code, "message": bad.message, "line": number})
            result = error_line(number, custom_id, bad.code, bad.message)
            return Line(number, "error", number.to_bytes(4), custom_id, result)
        is_shared = parsed.model == self.model or not self._good
        self.model = parsed.model if parsed.model and is_shared else None
        self._good += 1
        return Line(number, "pending", _prefix_key(parsed) + number.to_bytes(4), custom_id, body)

    def _fields(self, text: bytes) -> dict[str, Raw]:
        if len(text) > self._max_line_bytes:
            raise BadInput("line_too_long", f"The line is over {self._max_line_bytes} bytes long.")
        try:
            text.decode()
            return fields(text)
        except UnicodeDecodeError as error:
            raise BadInput("invalid_encoding", f"Byte {error.start + 1} of the line is not UTF-8.") from None
        except InvalidJson as error:
            cause = "lines must end in LF or CRLF, not in CR alone" if b"}\r{" in text else error
            raise BadInput("invalid_json", f"The line cannot be read as a JSON object: {cause}.") from None

    def _check_target(self, method: object, url: object) -> None:
        if method is None or url is None:
            raise _missing("method" if method is None else "url")
        if not isinstance(method, str) or method.upper() != "POST":
            raise BadInput("invalid_method", "`method` must be POST.")
        api = find_api("POST", canonical_path(url)) if isinstance(url, str) else None
        if api not in _APIS:
            raise BadInput("mismatched_url", f"`url` must be one that batches take: {', '.join(ENDPOINTS)}.")
        if api != self._api:
            raise BadInput("mismatched_url", f"`url` must be the batch's endpoint, {self._endpoint}.")


def _custom_id(raw: Raw | None) -> bytes:
    if raw is None:
        raise _missing("custom_id")
    value = small_value(raw)
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH:
        raise BadInput(
            "invalid_custom_id", f"`custom_id` must be a string of 1 to {MAX_ID_LENGTH} characters."
        )
    return json.dumps(value).encode()  # one spelling, in ASCII, even of half a surrogate pair


def _body(raw: Raw | None) -> tuple[bytes, ParsedRequest]:
    if raw is None:
        raise _missing("body")
    body = bytes(raw)
    try:
        return body, read_request(body)
    except InvalidJson as error:
        raise BadInput("invalid_body", f"`body` cannot be read: {error}.") from None


def _missing(name: str) -> BadInput:
    return BadInput("missing_field", f"The line has no `{name}`.")


def _prefix_key(parsed: ParsedRequest) -> bytes:
    """A sort key that makes neighbours of prompts that start alike: hashes of ever longer prefixes."""
    prompt = b"".join(parsed.prompt)
    digest = zlib.crc32(parsed.model.encode() + parsed.cache_salt)
    start = 0
    key = digest.to_bytes(4)
    for end in _PREFIX_LENGTHS:
        if end > len(prompt):
            break
        digest = zlib.crc32(prompt[start:end], digest)
        start = end
        key += digest.to_bytes(4)[:2]
    return key
