"""What a request's body asks for, and the edits that we make to it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from extproc.formats.dialect import OUTPUT_LIMIT_KEYS, Dialect
from extproc.formats.dialects.chat import PLAIN
from extproc.formats.engine_controls import SentControl, find_in_body
from extproc.formats.forms import Part
from extproc.formats.jsonbytes import (
    MAX_SMALL_VALUE_BYTES,
    InvalidJson,
    fields,
    members,
    set_member,
    small_value,
    text,
)
from extproc.formats.prompt_size import PromptSize, count_texts, measure_prompt

MAX_COUNT = 10**7

_PARAMETER_KEYS = frozenset(
    ("temperature", "top_p", "top_k", "min_p", "seed", "n", "presence_penalty", "frequency_penalty")
).union(("repetition_penalty", "logprobs", *OUTPUT_LIMIT_KEYS))
_DECODED_OPTION_KEYS = frozenset(
    ("stream_options", "timings_per_token", "echo", "prompt_logprobs", "include_reasoning")
).union(("previous_response_id", "store", "background"))
# Servers hold back text that could begin one of these, which for many or long ones may be all of it.
_STOP_KEYS = ("stop", "stop_sequences")
_MAX_USUAL_STOP_BYTES = 128
_OPTION_KEYS = _DECODED_OPTION_KEYS.union(
    ("stream_interval", "tools", "prompt", "documents", "cache_salt", "request_id", *_STOP_KEYS)
)
# Too long for us to read, as 8.000… can be, one of these would still bind the server.
_GUARDED_KEYS = frozenset(("model", "stream", "background", "include_reasoning", "n", *OUTPUT_LIMIT_KEYS))
# vLLM reads flags as pydantic does.
_TRUE_WORDS = ("true", "1", "on", "t", "y", "yes")


class ParsedRequest(Struct, kw_only=True):
    """The fields of a body that matter to us. One of the wrong type is absent: the server can refuse it."""

    model: str = ""
    stream: bool = False
    wants_usage: bool = False
    wants_running_usage: bool = False
    wants_running_timings: bool = False
    sets_stream_interval: bool = False
    has_tools: bool = False
    choices_per_prompt: int = 1
    prompts: int = 1
    documents: int = 1  # to rerank
    max_tokens: int | None = None
    prompt: Sequence[memoryview] = ()
    size: PromptSize = PromptSize()
    echoes_prompt: bool = False
    may_score_prompt: bool = False  # the reply may have the probabilities of the prompt's tokens
    hides_output: bool = False  # its server may generate much that it does not send
    cache_salt: bytes = b""
    previous_response_id: str = ""
    is_stored: bool = True  # unless it sets `store` to false
    background: bool = False
    chooses_id: bool = False  # vLLM lets a request name its own response
    engine_controls: tuple[SentControl, ...] = ()
    parameters: dict[str, Any] = {}
    ambiguous_settings: dict[str, int] = {}  # those that engines read differently, as we read them
    form_parts: tuple[Part, ...] = ()  # if the body is a form
    audio_seconds: int = 0  # the length of a recording in that form

    @property
    def choices(self) -> int:
        return self.choices_per_prompt * self.prompts


def read_request(body: bytes, dialect: Dialect = PLAIN) -> ParsedRequest:
    """Raises InvalidJson unless the body is a JSON object."""
    found = fields(body)
    for key in _GUARDED_KEYS.intersection(found) if len(body) > MAX_SMALL_VALUE_BYTES else ():
        if len(found[key]) > MAX_SMALL_VALUE_BYTES:
            raise InvalidJson(f"`{key}` is over {MAX_SMALL_VALUE_BYTES} bytes")
    parsed = ParsedRequest(
        model=text(small_value(found.get("model")), 512),
        prompt=[memoryview(found[key]) for key in dialect.prompt_keys if key in found],
        size=measure_prompt(found, templated=dialect.has_chat_template),
        engine_controls=find_in_body(found, dialect.name),
    )
    if "stream" in found or not _PARAMETER_KEYS.isdisjoint(found):
        _read_sampling(found, dialect, parsed)
    if not _OPTION_KEYS.isdisjoint(found):
        _read_options(found, dialect, parsed)
    return parsed


def _read_sampling(found: Mapping[str, Raw], dialect: Dialect, parsed: ParsedRequest) -> None:
    settings = {key: small_value(found[key]) for key in _PARAMETER_KEYS.intersection(found)}
    stream = small_value(found.get("stream"))
    parsed.stream = _flag(stream)
    if settings:
        parsed.choices_per_prompt = _count(settings.get("n", 1)) or 1
        parsed.max_tokens = _output_limit(settings, dialect)
        parsed.parameters = {key: value for key, value in settings.items() if _is_plain_number(value)}
    if settings or stream is not True:
        parsed.ambiguous_settings = _ambiguous_settings(settings, stream)


def _read_options(found: Mapping[str, Raw], dialect: Dialect, parsed: ParsedRequest) -> None:
    """Reads `_OPTION_KEYS`, which most requests lack."""
    values = {key: small_value(found[key]) for key in _DECODED_OPTION_KEYS.intersection(found)}
    if isinstance(options := values.get("stream_options"), dict):
        parsed.wants_usage = _flag(options.get("include_usage"))
        parsed.wants_running_usage = _flag(options.get("continuous_usage_stats"))
    echo = _flag(values.get("echo"))
    parsed.wants_running_timings = values.get("timings_per_token") is True
    parsed.sets_stream_interval = "stream_interval" in found
    parsed.has_tools = len(found.get("tools", b"")) > len(b"null")
    takes_prompts = "prompt" in found and not dialect.has_chat_template  # other APIs ignore the field
    parsed.prompts = count_texts(found["prompt"]) if takes_prompts else 1
    parsed.documents = count_texts(found.get("documents"))
    parsed.echoes_prompt = echo and takes_prompts
    parsed.may_score_prompt = echo or values.get("prompt_logprobs") is not None
    parsed.hides_output = _is_off(values.get("include_reasoning")) or any(
        len(found.get(key, b"")) > _MAX_USUAL_STOP_BYTES for key in _STOP_KEYS
    )
    parsed.cache_salt = bytes(found.get("cache_salt", b""))
    parsed.previous_response_id = text(values.get("previous_response_id"))
    parsed.is_stored = not _is_off(values.get("store"))
    parsed.background = _flag(values.get("background"))
    parsed.chooses_id = "request_id" in found


def repeats_model(body: bytes) -> bool:
    return sum(member.key == "model" for member in members(body)) > 1


def with_model(body: bytes, model: str) -> bytes:
    return set_member(body, "model", msgspec.json.encode(model))


def with_settings(body: bytes, settings: Mapping[str, int]) -> bytes:
    for key, value in settings.items():
        body = set_member(body, key, msgspec.json.encode(value))
    return body


def with_stream_options(body: bytes, *names: str) -> bytes:
    """Turns the options on and keeps their siblings. Options of the wrong type are left for the server."""
    located = members(body)
    given = [member for member in located if member.key == "stream_options"]
    options = body[given[-1].start : given[-1].end] if given else b"null"
    if options == b"null":
        options = b"{}"
    if not options.startswith(b"{"):
        return body
    for name in names:
        options = set_member(options, name, b"true")
    return set_member(body, "stream_options", options, located=located)


def _flag(value: object) -> bool:
    return value.lower() in _TRUE_WORDS if isinstance(value, str) else value == 1


def _is_off(value: object) -> bool:
    """For a flag that is on unless it is set."""
    return value is not None and not _flag(value)


def _count(value: Any) -> int | None:
    """A positive count. vLLM takes "8" and 8.0 for 8, so a limit must too."""
    try:
        number = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return min(number, MAX_COUNT) if number > 0 else None


def _ambiguous_settings(settings: dict[str, Any], stream: object) -> dict[str, int]:
    """llama.cpp ignores a setting of the wrong type, which vLLM converts, and wraps `n` around at 32 bits."""
    meant = {
        key: count
        for key in ("n", *OUTPUT_LIMIT_KEYS)
        if isinstance(settings.get(key), str) and (count := _count(settings[key]))
    }
    if isinstance(settings.get("n"), int | float) and settings["n"] < -(2**31):
        meant["n"] = 1
    if stream is not True and _flag(stream):
        meant["stream"] = True
    return meant


def _output_limit(settings: dict[str, Any], dialect: Dialect) -> int | None:
    """The most output that a choice can have. A key that a server may ignore can raise it, but not set it."""
    given = {key: _count(settings[key]) or 0 for key in OUTPUT_LIMIT_KEYS if settings.get(key) is not None}
    binds = any(key in given for key in dialect.binding_limit_keys)
    return max(given.values()) if binds and all(given.values()) else None  # llama.cpp reads -1 as no limit


def _is_plain_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63
