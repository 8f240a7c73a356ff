"""The lines of a batch's output and error files."""

import os
from codecs import BOM_UTF8

from msgspec import Raw
from msgspec.json import encode

from extproc.domain.batches import Line, LineResult
from extproc.domain.ledger import LedgerEntry
from extproc.formats.jsonbytes import InvalidJson, fields

MAX_TEXT_BYTES = 64 * 1024
# JSON allows these raw, but many readers of lines break at them.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\u2028\u2029\x85"}


def replied(
    line: Line, status: int, request_id: str, body: bytes, entry: LedgerEntry | None = None
) -> LineResult:
    """The result of a line that got a reply. A body that is no JSON object becomes a string."""
    is_json = _is_json(body)
    value = Raw(body.removeprefix(BOM_UTF8)) if is_json else body[:MAX_TEXT_BYTES].decode(errors="replace")
    data = _line(
        line.number, line.custom_id, {"status_code": status, "request_id": request_id, "body": value}, None
    )
    return LineResult(line.number, "completed" if status < 300 and is_json else "failed", data, entry)


def failed(line: Line, code: str, message: str, entry: LedgerEntry | None = None) -> LineResult:
    return LineResult(line.number, "failed", error_line(line.number, line.custom_id, code, message), entry)


def cancelled(line: Line, entry: LedgerEntry | None = None) -> LineResult:
    result = failed(line, "batch_cancelled", "The batch was cancelled before this line finished.", entry)
    return result._replace(verdict="cancelled")


def expired(line: Line) -> LineResult:
    return failed(line, "batch_expired", "The batch expired before this line finished.")


def error_line(number: int, custom_id: bytes, code: str, message: str) -> bytes:
    return _line(number, custom_id, None, {"code": code, "message": message, "line": number})


def _is_json(body: bytes) -> bool:
    try:
        body.decode()
        fields(body)
    except (UnicodeDecodeError, InvalidJson):
        return False
    return True


def _line(number: int, custom_id: bytes, response: object, error: object) -> bytes:
    names = {"id": f"batch_req_{os.urandom(12).hex()}", "custom_id": Raw(custom_id), "line": number}
    data = encode(names | {"response": response, "error": error}).translate(None, b"\r\n")
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data + b"\n"
