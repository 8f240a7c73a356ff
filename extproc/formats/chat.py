"""Chat and legacy completions, and any other reply that has an OpenAI usage object."""

import re
from collections import Counter
from typing import Any

from msgspec import Struct

from extproc.domain.values import Refusal
from extproc.formats.errors import error_body
from extproc.formats.jsonbytes import decode
from extproc.formats.reading import MAX_CHOICES, Counts, Reading, openai_counts, pick_counts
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


class ChatReading(Reading):
    """Usage comes as a total, or for each choice: vLLM's running counts, and all of llama.cpp's."""

    marker = re.compile(rb'"(?:usage"\s*:\s*\{|finish_reason"\s*:\s*"|timings"|error")')

    def __init__(self, choices_per_prompt: int = 1) -> None:
        super().__init__(choices_per_prompt)
        self._total: Counts = {}
        self._by_choice: dict[int, Counts] = {}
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
            self.reports += 1
            # llama.cpp's usage-only event has timings, and is about the choice that just finished.
            if len(choices) == 1 or (reply.timings and not choices):
                self._by_choice.setdefault(self._latest_choice, {}).update(counts)
            else:
                self._total.update(counts)
        return isinstance(reply.usage, dict) and not choices and not reply.error

    def counts(self) -> Counts:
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
        return encode_event(error_body(refusal)) + encode_event(b"[DONE]")


def _timings_counts(timings: Any) -> Counts:
    counts = pick_counts(timings, _TIMINGS)
    if "input" in counts:
        counts["input"] += counts.get("cached_input", 0)
    return counts
