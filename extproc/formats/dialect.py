"""What the gateway must know of an API's wire format."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from extproc.domain.values import Refusal, Usage
from extproc.formats.errors import openai_error
from extproc.formats.response_parser import ResponseParser

Json = dict[str, Any]

# Servers take more than an API documents, such as `messages` for embeddings, so every dialect reads them all.
PROMPT_KEYS = ("tools", "system", "instructions", "messages", "prompt", "input", "query", "documents")
OUTPUT_LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
STRING_CONTENT = rb'(?:[^"\\\r\n]++|\\[^\r\n])++'


def text_pattern(*keys: str) -> re.Pattern[bytes]:
    """Finds the non-empty strings under these keys, without decoding the JSON around them."""
    return re.compile(rb'"(?:%s)" ?: ?"(%s)"' % ("|".join(keys).encode(), STRING_CONTENT))


_TEXT_KEYS = ("content", "text", "reasoning", "reasoning_content", "arguments", "thinking")
_WHOLE_TEXT = text_pattern(*_TEXT_KEYS)
_STREAMED_TEXT = text_pattern(*_TEXT_KEYS, "partial_json")


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Dialect:
    """One wire format, which several APIs may share. The defaults are those of OpenAI's APIs."""

    name: str
    vendor: str = "openai"  # who defined the API, as OpenTelemetry names them
    generates_text: bool = True

    # Requests. The prompt's keys are in the order of chat templates, which is what a prefix cache sees.
    prompt_keys: tuple[str, ...] = PROMPT_KEYS
    has_chat_template: bool = True  # the server lays the prompt out as a conversation
    binding_limit_keys: tuple[str, ...] = OUTPUT_LIMIT_KEYS  # the output limits that every server obeys
    takes_audio: bool = False  # its form's `file` is a recording, and some of its replies have no usage
    takes_stream_options: bool = False  # its streams report usage only if `stream_options` asks

    # Responses.
    parser: type[ResponseParser]
    whole_text: re.Pattern[bytes] = _WHOLE_TEXT  # generated text, in an unstreamed response
    streamed_text: re.Pattern[bytes] = _STREAMED_TEXT  # likewise, in an event
    reassemble: Callable[[Iterable[Json], Usage | None], Json]  # from a stream's events, and what was metered

    # Errors of our own.
    error_object: Callable[[Refusal], Json] = openai_error
