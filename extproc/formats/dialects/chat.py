"""Chat and legacy completions, and any other reply that has an OpenAI usage object."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from extproc.domain.values import Refusal, Usage
from extproc.formats.dialect import Dialect, Json
from extproc.formats.errors import openai_error
from extproc.formats.jsonbytes import InvalidJson, decode
from extproc.formats.reassembly import grow, overlay
from extproc.formats.response_parser import (
    MAX_CHOICES,
    CountPaths,
    ResponseParser,
    TokenCounts,
    add_counts,
    openai_counts,
    pick_counts,
)
from extproc.formats.sse import encode_event

_TIMINGS: CountPaths = {
    "input": ("prompt_n",),
    "output": ("predicted_n",),
    "cached_input": ("cache_n",),
}
_META_INFO: CountPaths = {
    "input": ("prompt_tokens",),
    "output": ("completion_tokens",),
    "cached_input": ("cached_tokens",),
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
    meta_info: Any = None  # SGLang's counts, in each result of a rerank
    # llama.cpp's own: its progress through a prompt, and a native reply, which is itself a choice.
    prompt_progress: Any = None
    index: Any = 0
    stop: Any = None
    stop_type: Any = None


class ChatParser(ResponseParser):
    """Usage comes as a total, or for each choice: running counts, and all of llama.cpp's."""

    marker = re.compile(rb'"(?:usage"\s*:\s*\{|finish_reason"\s*:\s*"|timings"|error"|stop":true)')

    def __init__(self, choices_per_prompt: int = 1, prompts: int = 1) -> None:
        super().__init__(choices_per_prompt, prompts)
        self._total: TokenCounts = {}
        self._by_choice: dict[int, TokenCounts] = {}
        self._latest_choice = 0
        self._has_too_many_choices = False
        self._is_whole_body = False

    def read(self, document: bytes) -> bool:
        reply = decode(document, _Reply)
        if self.unread_running:
            self._read_running()
        self.note_identity(reply.id, reply.model)
        if reply.error or reply.object == "error":
            self.note_error(reply.error or {"type": reply.type, "code": reply.code})
        choices = _choices_of(reply)
        for choice in choices:
            self._turn_to(choice.index)
            self.note_finish(choice.finish_reason, self._latest_choice)

        counts = _counts_of(reply)
        is_running = len(choices) == 1 and not choices[0].finish_reason and (counts or reply.timings)
        self.running_member = ("timings" if reply.timings else "usage") if is_running else ""
        if counts:
            self.usage_reports += 1
            self._note_counts(counts, choices, from_llama_cpp=bool(reply.timings))
        return isinstance(reply.usage, dict) and not choices and not reply.error

    def note_whole_body(self) -> None:
        super().note_whole_body()
        self._is_whole_body = True

    def counts(self) -> TokenCounts:
        self._read_running()
        sums = self._sum_of_choices()
        total = self._total
        if not total or self._has_whole_total:
            return sums | total
        return {name: max(sums.get(name, 0), total.get(name, 0)) for name in (*sums, *total)}

    def partial_counts(self) -> frozenset[str]:
        self._read_running()
        partial = super().partial_counts()
        if not self.usage_reports or (self._total and self._has_whole_total):
            return partial
        # A server that has ended its reply has shown how many choices it made, whatever was asked.
        expected = len(self.finish_reasons) if self._has_ended else self.prompts * self.choices_per_prompt
        if len(self._by_choice) >= expected and not self._has_too_many_choices:
            return partial
        has_one_prompt = self.prompts == 1 and expected == self.choices_per_prompt
        return partial | ({"output"} if has_one_prompt else {"input", "output"})

    @property
    def _has_ended(self) -> bool:
        return (self.saw_last_event or self._is_whole_body) and not self.error

    @property
    def _has_whole_total(self) -> bool:
        """Whether the total, if there is one, covers every prompt."""
        all_have_finished = len(self.finish_reasons) >= self.prompts * self.choices_per_prompt
        return self.prompts == 1 or self._has_ended or all_have_finished

    def _turn_to(self, index: object) -> None:
        if type(index) is int and 0 <= index < MAX_CHOICES:
            self._latest_choice = index
        elif type(index) is int:
            self._has_too_many_choices = True

    @property
    def open_choices(self) -> int:
        self._read_running()
        return max(1, len(self._by_choice.keys() - self.finish_reasons.keys()))

    def _note_counts(self, counts: TokenCounts, choices: list[_Choice], from_llama_cpp: bool) -> None:
        if from_llama_cpp and len(choices) > 1:
            self._note_first_of_several(counts, choices)
        elif len(choices) == 1 or from_llama_cpp:  # whose usage-only event is about the latest choice
            self._by_choice.setdefault(self._latest_choice, {}).update(counts)
        elif self.prompts > 1:  # TensorRT-LLM sends a total for each prompt
            add_counts(self._total, counts)
        else:
            self._total |= counts

    def _note_first_of_several(self, counts: TokenCounts, choices: list[_Choice]) -> None:
        """llama.cpp's unstreamed reply counts one choice. Others that ran to the same limit are as long."""
        if choices[0].finish_reason == "length" and "output" in counts:
            counts["output"] *= sum(choice.finish_reason == "length" for choice in choices)
        self._by_choice[0] = counts

    def _read_running(self) -> None:
        while self.unread_running:
            index, member = self.unread_running.popitem()
            self._turn_to(int(index))
            with suppress(InvalidJson):
                counts = _counts_of(decode(b"{%s}" % member.removeprefix(b","), _Reply))
                self._by_choice.setdefault(self._latest_choice, {}).update(counts)

    def _sum_of_choices(self) -> TokenCounts:
        """Choices of one prompt each report its tokens, which are counted once."""
        if len(self._by_choice) <= 1:
            return next(iter(self._by_choice.values()), {})
        is_as_asked = len(self._by_choice) == self.prompts * self.choices_per_prompt
        # llama.cpp ignores an `n` that is not a number, and then every choice has a prompt of its own.
        choices_per_prompt = self.choices_per_prompt if is_as_asked or not self._has_ended else 1
        sums: TokenCounts = {}
        prompts = set()
        for index, counts in self._by_choice.items():
            prompt = index // choices_per_prompt
            repeated = ("input", "cached_input") if prompt in prompts else ()
            add_counts(sums, {name: count for name, count in counts.items() if name not in repeated})
            prompts.add(prompt)
        return sums

    def error_ending(self, refusal: Refusal) -> bytes:
        return encode_event(encode(openai_error(refusal))) + encode_event(b"[DONE]")


def _choices_of(reply: _Reply) -> list[_Choice]:
    if reply.choices is None and isinstance(reply.stop, bool):
        reason = "length" if reply.stop_type == "limit" else "stop"
        return [_Choice(reply.index, reason if reply.stop else None)]
    return reply.choices or []


def _counts_of(reply: _Reply) -> TokenCounts:
    if reply.prompt_progress:  # its timings still have the slot's previous output
        return {}
    counts = openai_counts(reply.usage)
    if reply.timings:
        counts = _timings_counts(reply.timings) | counts
    return counts or pick_counts(reply.meta_info, _META_INFO)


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
    has_chat_template=False,
    binding_limit_keys=("max_tokens",),
    takes_stream_options=True,
    parser=ChatParser,
    reassemble=_reassemble,
)
# Embeddings, rerank and routes that we do not know: all that we read of them is the usage object.
PLAIN = Dialect(
    name="plain", generates_text=False, has_chat_template=False, parser=ChatParser, reassemble=_reassemble
)
