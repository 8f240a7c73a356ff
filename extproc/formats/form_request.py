"""A request that is a multipart form. Its fields are read as JSON's are, so the same rules hold for both."""

from collections.abc import Collection

import msgspec

from extproc.formats.audio_length import seconds_of_audio
from extproc.formats.dialect import Dialect
from extproc.formats.engine_controls import CONTAINERS, drop_fields
from extproc.formats.forms import InvalidForm, Part, find_parts, splice
from extproc.formats.jsonbytes import MAX_SMALL_VALUE_BYTES, InvalidJson, fields
from extproc.formats.request import ParsedRequest, read_request


def read_form(body: bytes, content_type: str, dialect: Dialect) -> tuple[ParsedRequest, bytes]:
    """Also gives the form's fields as a JSON object, without its files. Raises InvalidForm."""
    parts = find_parts(body, content_type)
    latest = _latest(parts)
    try:
        as_json = msgspec.json.encode({name: _value(body, part) for name, part in latest.items()})
        parsed = read_request(as_json, dialect)
    except InvalidJson as error:
        raise InvalidForm(f"a field cannot be read: {error}") from None
    parsed.form_parts = parts
    if dialect.takes_audio:
        files = (part.content(body) for part in parts if part.name == "file")
        parsed.audio_seconds = seconds_of_audio(files)
    return parsed, as_json


def edit_form(body: bytes, parsed: ParsedRequest, model: str, dropped: Collection[tuple[str, ...]]) -> bytes:
    """Puts in the served name, and drops engine controls. Gives the very same object if neither is due."""
    latest = _latest(parsed.form_parts)
    setting = {}
    # Of repeated parts, some servers take the first and some the last.
    if model != parsed.model or (model and repeats_model_part(parsed)):
        setting["model"] = model.encode()
    for container in {path[0] for path in dropped if len(path) > 1}:
        inner_paths = [path[1:] for path in dropped if path[0] == container]
        setting[container] = drop_fields(bytes(latest[container].content(body)), inner_paths)
    return splice(body, parsed.form_parts, setting, [path[0] for path in dropped if len(path) == 1])


def repeats_model_part(parsed: ParsedRequest) -> bool:
    return sum(part.name == "model" for part in parsed.form_parts) > 1


def _latest(parts: Collection[Part]) -> dict[str, Part]:
    """Of repeated names the last, which is what vLLM and SGLang take."""
    return {part.name: part for part in parts}


def _value(body: bytes, part: Part) -> object:
    content = part.content(body)
    if part.is_file:
        return f"[{len(content)} bytes cut]"
    start = bytes(content[: MAX_SMALL_VALUE_BYTES // 2])
    if part.name in CONTAINERS and start:
        fields(start)  # servers decode it as JSON, so it must be an object that we can see all of
        return msgspec.Raw(start)
    return False if start.lower() == b"false" else start.decode(errors="replace")
