"""What has been learned from a reply so far. Each API's module says how its JSON fills this in."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from extproc.domain.values import Refusal, Usage
from extproc.formats.jsonbytes import text

MAX_TOKENS = 10**9
MAX_CHOICES = 1024

# A usage object's valid counts, under our own names.
Counts = dict[str, int]


class Reading(ABC):
    # Bytes that every event worth decoding contains. Other events are only measured.
    marker: ClassVar[re.Pattern[bytes]]
    # The member of an event that wraps the reply, and so holds its `model`.
    envelope: ClassVar[str] = ""

    def __init__(self, choices_per_prompt: int = 1) -> None:
        self.choices_per_prompt = choices_per_prompt
        self.response_id = ""
        self.model = ""
        self.finish_reasons: dict[int, str] = {}
        self.finished = False  # the model has stopped, for one choice at least
        self.closed = False  # the stream's last event has come
        self.error: tuple[str, str] | None = None  # type and code
        self.reports = 0  # how many times usage has come

    @abstractmethod
    def read(self, document: bytes) -> bool:
        """Takes an event's data or a whole reply, and says if it holds nothing but usage."""

    @abstractmethod
    def counts(self) -> Counts:
        """`input`, `output`, `cached_input` and `reasoning`, each only if the server reported it."""

    @abstractmethod
    def error_ending(self, refusal: Refusal) -> bytes:
        """Events that end the stream and make the API's SDK raise."""

    def usage(self, input_estimate: int, output_estimate: int) -> Usage:
        """What was reported, with estimates in the gaps. A reported 0 is a value."""
        counts = self.counts()
        complete = "input" in counts and ("output" in counts or (self.finished and not output_estimate))
        input_tokens = counts.get("input", input_estimate)
        output_tokens = counts.get("output", output_estimate)
        cached, reasoning = counts.get("cached_input"), counts.get("reasoning")
        return Usage(
            input_tokens,
            output_tokens,
            None if cached is None else min(cached, input_tokens),
            None if reasoning is None else min(reasoning, output_tokens),
            "reported" if complete else "estimated",
        )

    def note_identity(self, response_id: object, model: object) -> None:
        self.response_id = self.response_id or text(response_id)
        self.model = self.model or text(model)

    def note_finish(self, reason: object, choice: int = 0) -> None:
        if reason := text(reason, 64):
            self.finish_reasons[choice] = reason
            self.finished = True

    def note_error(self, error: object) -> None:
        """Keeps the type and code. The message may quote the prompt."""
        details = error if isinstance(error, dict) else {}
        code = details.get("code")
        kind = text(details.get("type"), 64)
        self.error = (kind or "error", text(str(code) if isinstance(code, int) else code, 64) or kind)


def pick_counts(source: Any, paths: dict[str, tuple[str, ...]]) -> Counts:
    """The valid counts at `paths`, which gives for each of our names the keys, or `outer.inner`, to try."""
    counts: Counts = {}
    if not isinstance(source, dict):
        return counts
    for name, candidates in paths.items():
        for path in candidates:
            outer, _, inner = path.partition(".")
            value = source.get(outer)
            if inner:
                value = value.get(inner) if isinstance(value, dict) else None
            if type(value) is int and 0 <= value <= MAX_TOKENS:
                counts[name] = value
                break
    return counts


_OPENAI_USAGE: dict[str, tuple[str, ...]] = {
    "input": ("prompt_tokens", "input_tokens"),
    "output": ("completion_tokens", "output_tokens"),
    "cached_input": ("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens"),
    "reasoning": (
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
        "reasoning_tokens",  # SGLang
    ),
}


def openai_counts(usage: Any) -> Counts:
    counts = pick_counts(usage, _OPENAI_USAGE)
    if not counts and isinstance(usage, dict) and "prompt_tokens" not in usage:
        return pick_counts(usage, {"input": ("total_tokens",)})  # rerank gives only a total
    return counts
