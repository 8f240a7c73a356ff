"""Chat and legacy completions, and any other reply that has an OpenAI usage object."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from extproc.domain.values import Refusal, Usage
from extproc.formats.dialect import Dialect, Json
from extproc.formats.errors import openai_error
from extproc.formats.jsonbytes import decode
from extproc.formats.reassembly import grow, overlay
from extproc.formats.response_parser import (
    MAX_CHOICES,
    ResponseParser,
    TokenCounts,
    openai_counts,
    pick_counts,
)
from extproc.formats.sse import encode_event

_TIMINGS: dict[str, tuple[str, ...]] = {
    "input": ("prompt_n",),
    "output": ("predicted_n",),
    "cached_input": ("cache_n",),
}


class _Choice(Struct):
    index: Any = 0
    finish_reason: Any = None


class _Reply(Struct):
    id: Any = None
    model: Any = None
    object: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    timings: Any = None
    error: Any = None
    type: Any = None
    code: Any = None


class ChatParser(ResponseParser):
    """Usage comes as a total, or for each choice: vLLM's running counts, and all of llama.cpp's."""

    marker = re.compile(rb'"(?:usage"\s*:\s*\{|finish_reason"\s*:\s*"|timings"|error")')

    def __init__(self, choices_per_prompt: int = 1) -> None:
        super().__init__(choices_per_prompt)
        self._total: TokenCounts = {}
        self._by_choice: dict[int, TokenCounts] = {}
        self._latest_choice = 0

    def read(self, document: bytes) -> bool:
        reply = decode(document, _Reply)
        self.note_identity(reply.id, reply.model)
        if reply.error or reply.object == "error":
            self.note_error(reply.error or {"type": reply.type, "code": reply.code})
        choices = reply.choices or []
        for choice in choices:
            if type(choice.index) is int and 0 <= choice.index < MAX_CHOICES:
                self._latest_choice = choice.index
            self.note_finish(choice.finish_reason, self._latest_choice)

        if counts := _timings_counts(reply.timings) | openai_counts(reply.usage):
            self.usage_reports += 1
            # llama.cpp's usage-only event has timings, and is about the choice that just finished.
            if len(choices) == 1 or (reply.timings and not choices):
                self._by_choice.setdefault(self._latest_choice, {}).update(counts)
            else:
                self._total.update(counts)
        return isinstance(reply.usage, dict) and not choices and not reply.error

    def counts(self) -> TokenCounts:
        if len(self._by_choice) < 2:
            return {**next(iter(self._by_choice.values()), {}), **self._total}
        sums: Counter[str] = Counter()
        prompts = set()
        for index, counts in self._by_choice.items():
            prompt = index // self.choices_per_prompt
            repeated = ("input", "cached_input") if prompt in prompts else ()
            sums.update({name: count for name, count in counts.items() if name not in repeated})
            prompts.add(prompt)
        return {**sums, **self._total}

    def error_ending(self, refusal: Refusal) -> bytes:
        return encode_event(encode(openai_error(refusal))) + encode_event(b"[DONE]")


def _timings_counts(timings: Any) -> TokenCounts:
    counts = pick_counts(timings, _TIMINGS)
    if "input" in counts:
        counts["input"] += counts.get("cached_input", 0)
    return counts


def _reassemble(events: Iterable[Json], usage: Usage | None) -> Json:
    whole: Json = {}
    choices: dict[int, Json] = defaultdict(dict)
    calls: dict[int, list[Json]] = defaultdict(list)
    for event in events:
        for choice in event.pop("choices", None) or ():
            index = choice["index"] = choice.get("index") or 0
            if (delta := choice.pop("delta", None)) is not None:
                for piece in delta.pop("tool_calls", None) or ():
                    grow(_find_call(calls[index], piece), piece)
                choice["message"] = {"role": "assistant", "content": None} | delta
            grow(choices[index], choice)
        overlay(whole, event)
    if not choices:
        return whole
    for index, made in calls.items():
        message = choices[index]["message"]
        message["content"] = message["content"] or None
        message["tool_calls"] = [{key: call[key] for key in call if key != "index"} for call in made]
    if str(whole.get("object")).endswith(".chunk"):
        whole["object"] = whole["object"].removesuffix(".chunk")
    if usage:
        counts: Json = {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.total,
        }
        if usage.cached_input is not None:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_input}
        whole["usage"] = (whole.get("usage") or {}) | counts
    return whole | {"choices": [{"finish_reason": None} | choices[index] for index in sorted(choices)]}


def _find_call(calls: list[Json], piece: Json) -> Json:
    """Some servers give every call the same index, or none, so a new id always starts a new call."""
    for call in reversed(calls):
        same_place = piece.get("index") in (None, call.get("index"))
        if call["id"] == piece["id"] if piece.get("id") and call["id"] else same_place:
            return call
    calls.append({"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
    return calls[-1]


CHAT = Dialect(
    name="chat",
    binding_limit_keys=("max_tokens", "max_completion_tokens"),
    takes_stream_options=True,
    parser=ChatParser,
    reassemble=_reassemble,
)
COMPLETIONS = Dialect(
    name="completions",
    binding_limit_keys=("max_tokens",),
    takes_stream_options=True,
    parser=ChatParser,
    reassemble=_reassemble,
)
# Embeddings, rerank and routes that we do not know: all that we read of them is the usage object.
PLAIN = Dialect(name="plain", generates_text=False, parser=ChatParser, reassemble=_reassemble)
