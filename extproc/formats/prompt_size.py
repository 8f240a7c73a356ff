"""Measures a request's prompt: its text, its media, its token ids and what a chat template adds."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import add
from typing import Any

import msgspec
from msgspec import Raw, Struct

from extproc.formats.jsonbytes import MAX_SLOW_PATH_VALUES, InvalidJson, decode
from extproc.formats.prompt_media import PromptMedia, media_options
from extproc.formats.text_features import SAMPLE_WINDOWS, TEXT_FEATURES, Sample, decode_pieces

PROMPT_FEATURES = (*TEXT_FEATURES, "messages", "media_items", "chats", "tool_lists")

# Fields whose strings reach the model. They may be lists of messages, with media among their parts.
_CONVERSATION_KEYS = frozenset(
    {"system", "instructions", "messages", "previous_input_messages", "input", "prompt", "suffix"}
    | {"query", "queries", "text_1", "data_1", "documents", "texts", "items", "text_2", "data_2"}
    | {"content", "text", "instruct", "instruction"}
    | {"input_prefix", "input_suffix", "input_extra", "input_ids", "prompt_token_ids"}
)
# Fields that a template may write out as JSON, so that all of them is text.
_VERBATIM_KEYS = frozenset({"tools", "functions", "chat_template_kwargs"})
_MEASURED_KEYS = _CONVERSATION_KEYS | _VERBATIM_KEYS
# Settings that a template may print. They are a word or two, unless they carry a prompt.
_PRINTED_KEYS = frozenset({"reasoning_effort", "reasoning"})
_MAX_SETTING_BYTES = 256
# Where each API asks for a response format. Only some models' templates print its schema.
_FORMAT_KEYS = frozenset({"response_format", "text", "output_config", "output_format"})
_MAX_BYTES_WITHOUT_SCHEMA = 64
_SETTING_KEYS = _PRINTED_KEYS | _FORMAT_KEYS
# Rerank and score run the query once with each document, and the instruction with each such pair.
_QUERY_KEYS = frozenset({"query", "queries", "text_1", "data_1"})
_INSTRUCTION_KEYS = frozenset({"instruct", "instruction", "chat_template_kwargs"})
_DOCUMENT_KEYS = ("documents", "texts", "items", "text_2", "data_2")

# What stands around a conversation's text, split at its quotes. No model sees it.
_SCAFFOLDING = frozenset(
    b"role content type text input_text output_text message user assistant system developer tool".split()
    + [
        separator.replace(b":", b":" + space).replace(b",", b"," + space)
        for separator in b": , [{ }] },{ :[{ }]}] }]},{ }], [ ]".split()
        for space in (b"", b" ")
    ]
)

_MEDIA_TYPES = frozenset(
    {"image", "image_url", "input_image", "image_embeds", "input_audio", "audio_url", "audio_embeds"}
    | {"video_url", "input_video", "video_embeds", "file", "input_file", "document"}
)
_PAYLOAD_KEYS = _MEDIA_TYPES | {"source", "file_data", "file_url"}
_MEDIA_HINTS = frozenset(name.encode() for name in _PAYLOAD_KEYS)
_BASE64_RUN = re.compile(rb"(?:[\w+/-]|\\[/n]){32}")
# Media that is linked is too small for a sample to find, so prompts up to this size are searched for it.
# So is any `input`: on Responses and embeddings, a client can have its reply and leave before the counts.
_MAX_SEARCHED_BYTES = 48 * 1024
_find_escaped_letter = re.compile(rb"\\u00[5-7]").search  # no encoder writes one, but it can hide a key
_ANY_ROLE_KEY = re.compile(rb'"(?:r|\\u0072)(?:o|\\u006[fF])(?:l|\\u006[cC])(?:e|\\u0065)"')
_MAX_ITEMS_WALKED = 20_000
_MIN_WINDOWS = 4

_STARTS_WITH_AN_ID = re.compile(rb"\[[\s\[]*\d")
_LIST_OF_TEXTS = re.compile(rb'\[\s*["\[{]')
_LIST_OF_STRINGS = re.compile(rb'\[\s*"')
_LINE_BREAKS = TEXT_FEATURES.index("line_breaks")
_SPACES = TEXT_FEATURES.index("spaces")
_CJK = TEXT_FEATURES.index("cjk")
_MESSAGES = PROMPT_FEATURES.index("messages")
_CHATS = PROMPT_FEATURES.index("chats")
_MEDIA_ITEMS = PROMPT_FEATURES.index("media_items")
_NO_TEXT = [0.0] * len(TEXT_FEATURES)
_TOKENS_PER_CUT = 0.7  # what a word costs more for being cut in two


class SampledField(Struct, frozen=True, gc=False):
    """The sample of a prompt's field or a reply's text, kept so that a real tokenizer can count it."""

    encoded: bytes
    weight: float  # from the sample to the whole
    cuts: int  # between its windows
    is_verbatim: bool

    def text(self) -> str:
        pieces = decode_pieces(self.encoded)
        if self.is_verbatim:
            return '"'.join(pieces)
        return "".join(piece for piece in pieces if piece.encode() not in _SCAFFOLDING)

    def whole_tokens(self, tokens_of_text: int) -> float:
        return max(0, tokens_of_text - _TOKENS_PER_CUT * self.cuts) * self.weight


class PromptSize(Struct, frozen=True, gc=False):
    """What a prompt's tokens are estimated from. It holds only a few kilobytes of its text."""

    counts: list[float] = []  # by PROMPT_FEATURES; those left off the end are 0
    token_ids: int = 0
    samples: Sequence[SampledField] = ()
    text_bytes: int = 0  # and so the most tokens that its text can have
    formats: Sequence[SampledField] = ()  # the response format, which is in none of the above
    media: PromptMedia | None = None  # until the request is sent

    @property
    def words(self) -> float:
        """Roughly. Two ideographs are one."""
        return self.counts[_SPACES] + self.counts[_CJK] / 2 if self.counts else 0

    @property
    def media_items(self) -> int:
        return int(self.counts[_MEDIA_ITEMS]) if len(self.counts) > _MEDIA_ITEMS else 0

    @property
    def is_chat(self) -> bool:
        return len(self.counts) > _CHATS and bool(self.counts[_CHATS])

    @property
    def may_have_system_prompt(self) -> bool:
        """For a chat. It would take the place of any that the template has."""
        return len(self.samples) > 1 or self.counts[_MESSAGES] > 1

    @property
    def format_bytes(self) -> int:
        return round(sum(len(each.encoded) * each.weight for each in self.formats)) if self.formats else 0

    def text_only(self) -> "PromptSize":
        return PromptSize(self.counts[: len(TEXT_FEATURES)])

    def without_text(self) -> "PromptSize":
        return PromptSize(_NO_TEXT + self.counts[len(TEXT_FEATURES) :], self.token_ids)


def measure_prompt(found: Mapping[str, Raw], templated: bool) -> PromptSize:
    """Takes a body's top-level fields. `templated` means that the API lays them out with a chat template."""
    keys = [*_MEASURED_KEYS.intersection(found)]
    formats: Sequence[SampledField] = ()
    if not _SETTING_KEYS.isdisjoint(found):
        keys += [key for key in _PRINTED_KEYS if len(found.get(key, b"")) > _MAX_SETTING_BYTES]
        if templated:
            keys = [key for key in keys if key not in _FORMAT_KEYS]
            formats = _sample_formats(found)
    has_pairs = not _QUERY_KEYS.isdisjoint(keys)
    size = sum(map(len, map(found.__getitem__, keys)))
    text = _NO_TEXT
    samples = []
    media_parts = []
    messages = 0.0
    media_items = token_ids = text_bytes = 0
    for key in keys:
        value = memoryview(found[key])
        repeats = _count_repeats(found, key) if has_pairs else 1
        if ids := _count_token_ids(value):
            token_ids += ids * repeats
            continue
        window_count = max(_MIN_WINDOWS, SAMPLE_WINDOWS * len(value) // size)
        sample = Sample(value, window_count)
        is_verbatim = key in _VERBATIM_KEYS or (templated and key == "documents")  # a template prints those
        if is_verbatim:
            counts = sample.count_all()
        else:
            if _may_hold_media(key, value, sample) and (removed := _remove_media(value)):
                value = memoryview(removed[0])
                sample = Sample(value, window_count)
                media_items += len(removed[1]) * repeats
                media_parts += removed[1]
            counts = sample.count_without(_SCAFFOLDING)
            is_escaped = b"\\u00" in sample.encoded and _find_escaped_letter(sample.encoded)
            roles = len(_ANY_ROLE_KEY.findall(sample.encoded)) if is_escaped else sample.pieces.count(b"role")
            messages += roles * sample.scale
            if _LIST_OF_STRINGS.match(value):  # each of them is one token at the least, as a line is
                counts[_LINE_BREAKS] += (
                    sample.pieces.count(b",") + sample.pieces.count(b", ")
                ) * sample.scale
        weight = sample.scale * repeats
        samples.append(SampledField(sample.encoded, weight, len(sample.windows), is_verbatim))
        text_bytes += len(value) * repeats
        if repeats > 1:
            counts = [count * repeats for count in counts]
        if key in _QUERY_KEYS:
            messages += repeats  # each pair has special tokens around it, as a message has
        text = counts if text is _NO_TEXT else list(map(add, text, counts))
    has_tools = len(found.get("tools", b"")) > len(b"null")
    media = PromptMedia(media_parts, size, media_options(found)) if media_parts else None
    counts = [*text, messages, media_items, templated, has_tools]
    return PromptSize(counts, token_ids, samples, text_bytes, formats, media)


def count_texts(value: Raw | None) -> int:
    """How many prompts or documents a field holds: one, unless it is a list of them."""
    if value is None or not _LIST_OF_TEXTS.match(value):
        return 1
    encoded = bytes(value)
    if not _has_too_many_values(encoded):
        try:
            return len(msgspec.json.decode(encoded, type=list[Raw]))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
    strings = (encoded.count(b'"') - encoded.count(b'\\"')) // 2
    return max(1, strings or encoded.count(b"[") - 1)


def _sample_formats(found: Mapping[str, Raw]) -> tuple[SampledField, ...]:
    values = [found[key] for key in _FORMAT_KEYS if len(found.get(key, b"")) > _MAX_BYTES_WITHOUT_SCHEMA]
    samples = (Sample(memoryview(value), SAMPLE_WINDOWS) for value in values)
    return tuple(SampledField(each.encoded, each.scale, len(each.windows), True) for each in samples)


def _count_repeats(found: Mapping[str, Raw], key: str) -> int:
    """How often a reranker reads a field. Several queries are paired with the documents one to one."""
    if key not in _QUERY_KEYS and key not in _INSTRUCTION_KEYS:
        return 1
    documents = max(count_texts(found.get(each)) for each in _DOCUMENT_KEYS)
    if key == "query" or key in _INSTRUCTION_KEYS:  # a list in `query` is the parts of one
        return documents
    return max(1, documents // count_texts(found[key]))


def _count_token_ids(value: memoryview) -> int:
    """0 unless the value is nothing but ids. llama.cpp takes lists that mix ids and text."""
    if not _STARTS_WITH_AN_ID.match(value):
        return 0
    encoded = value.tobytes()
    return 0 if b'"' in encoded else encoded.count(b",") + 1


def _may_hold_media(key: str, value: memoryview, sample: Sample) -> bool:
    """Decoding a prompt costs more than all the rest, so it takes a sign of media."""
    if not _MEDIA_HINTS.isdisjoint(sample.pieces):
        return True
    if value[0] == ord('"'):
        return False
    if not sample.windows:
        return _find_escaped_letter(sample.encoded) is not None
    if len(value) <= _MAX_SEARCHED_BYTES or key == "input":
        encoded = value.tobytes()
        if b'url"' in encoded or _find_escaped_letter(encoded):
            return True
    return any(map(_BASE64_RUN.match, sample.windows))


def _remove_media(value: memoryview) -> tuple[bytes, list[dict[str, Any]]] | None:
    """The value without its media, and the parts that were media. None if it has none, or cannot be read.

    Only content parts are media. The same shape in a tool's arguments, or a data URL in text, is text.
    """
    encoded = value.tobytes()
    if _has_too_many_values(encoded):
        return None
    try:
        conversation = decode(encoded, object)
    except InvalidJson:
        return None
    items: list[Any] = list(conversation) if isinstance(conversation, list) else [conversation]
    parts = []
    for item in islice(items, _MAX_ITEMS_WALKED):  # the list grows as it is walked
        if not isinstance(item, dict):
            continue
        if _is_media(item):
            parts.append(dict(item))
            for key in _PAYLOAD_KEYS.intersection(item):
                del item[key]
        for key in ("content", "output"):
            if isinstance(item.get(key), list):
                items += item[key]
    if not parts:
        return None
    try:
        return msgspec.json.encode(conversation), parts
    except UnicodeEncodeError:  # a lone surrogate
        return json.dumps(conversation).encode(), parts


def _is_media(part: dict[str, Any]) -> bool:
    source = part.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):  # Anthropic's text documents
        return False
    kind = part.get("type")
    if kind is None:  # vLLM takes a part's type from its one key
        return "role" not in part and not _MEDIA_TYPES.isdisjoint(part)
    return isinstance(kind, str) and kind in _MEDIA_TYPES


def _has_too_many_values(encoded: bytes) -> bool:
    return len(encoded) > MAX_SLOW_PATH_VALUES and sum(map(encoded.count, b",[{")) > MAX_SLOW_PATH_VALUES
