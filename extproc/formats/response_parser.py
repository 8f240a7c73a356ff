"""Reads usage, identity and the way of ending from a response's JSON. Each dialect has a subclass."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from extproc.domain.values import Refusal, Usage
from extproc.formats.jsonbytes import InvalidJson, text

MAX_TOKENS = 10**9
MAX_CHOICES = 1024
MAX_LISTED_REPLIES = 4096
# How errors begin that a client can provoke once the work is done.
_ERRORS_AFTER_GENERATING = (
    # llama.cpp cannot parse what the model has written, which it may quote in full.
    "Failed to parse input at pos",
    "The model produced output",
    # vLLM cannot encode its reply, which echoes a lone surrogate.
    "'utf-8' codec can't encode",
)
# llama.cpp checks each of a request's prompts only when its turn comes, after those before it have run.
_LATE_PROMPT_ERRORS = ("exceed_context_size_error", "Prompt contains invalid tokens")

# A usage object's valid counts, under our own names.
TokenCounts = dict[str, int]
# For each of our names, the keys to try. A pair is a key and one inside its value.
CountPaths = dict[str, tuple[str | tuple[str, str], ...]]

_NONE_MISSED: frozenset[str] = frozenset()


class ResponseParser(ABC):
    """What one response has said so far."""

    # Bytes that every event worth decoding contains. Other events are only measured.
    marker: ClassVar[re.Pattern[bytes]]
    # The member of an event that wraps the reply, and so holds its `model`.
    envelope: ClassVar[str] = ""

    def __init__(self, choices_per_prompt: int = 1, prompts: int = 1) -> None:
        self.choices_per_prompt = choices_per_prompt
        self.prompts = prompts
        self.response_id = ""
        self.model = ""
        self.finish_reasons: dict[int, str] = {}
        self.saw_finish_reason = False  # the model has stopped, for one choice at least
        self.saw_last_event = False  # the stream's last event has come
        self.error: tuple[str, str] | None = None  # type and code
        self.usage_reports = 0  # how many times usage has come
        self.failed_after_generating = False  # the error came when the work had been done
        self.has_uncounted_text = False  # a stream has gone on since its latest counts
        # The member that had counts in the latest event, if that was about a choice still being written.
        self.running_member = ""
        # Such members by choice, as `,"name":{...}`. They are decoded only when the counts are needed.
        self.unread_running: dict[bytes, bytes] = {}
        self._listed: TokenCounts = {}
        self._missed = _NONE_MISSED

    @abstractmethod
    def read(self, document: bytes) -> bool:
        """Takes an event's data or a whole reply, and says if it holds nothing but usage."""

    @abstractmethod
    def counts(self) -> TokenCounts:
        """`input`, `output`, `cached_input` and `reasoning`, each only if the server reported it."""

    @abstractmethod
    def error_ending(self, refusal: Refusal) -> bytes:
        """Events that end the stream and make the API's SDK raise."""

    def note_whole_body(self) -> None:
        """An unstreamed response has all come, so the model has stopped whether or not it says why."""
        self.saw_finish_reason = True

    def note_last_event(self) -> None:
        self.saw_finish_reason = True
        self.saw_last_event = True

    def read_list(self, replies: Sequence[bytes]) -> None:
        """Takes a body that is an array, with a reply for each prompt, choice or document."""
        if len(replies) < self.prompts:  # as when a reranker gives only the best
            self.note_missed("input")
        if len(replies) > MAX_LISTED_REPLIES:
            self.note_missed("input", "output")
        for reply in replies[:MAX_LISTED_REPLIES]:
            parser = type(self)()
            with suppress(InvalidJson):
                parser.read(reply)
            self.note_identity(parser.response_id, parser.model)
            self.usage_reports += parser.usage_reports
            add_counts(self._listed, parser.counts())
            if not parser.usage_reports:
                self.note_missed("input", "output")

    def note_missed(self, *names: str) -> None:
        """These counts cover only a part of the request, whatever else is read."""
        self._missed |= set(names)

    def partial_counts(self) -> frozenset[str]:
        """Which of `input` and `output` may be less than was used, even though the server gave a figure."""
        was_stopped = self.error and not self.saw_finish_reason  # perhaps long after its latest counts
        return self._missed | {"output"} if was_stopped or self.has_uncounted_text else self._missed

    @property
    def open_choices(self) -> int:
        """How many choices of an unfinished stream are known to be under way."""
        return 1

    @property
    def has_input_count(self) -> bool:
        """Whether the server has counted all of the prompt."""
        return "input" in (self._listed or self.counts()) and "input" not in self.partial_counts()

    def usage(self, input_estimate: int, output_estimate: int) -> Usage:
        """What was reported, with estimates for what is missing or partial. A reported 0 is a value."""
        counts = self._listed or self.counts()
        partial = self.partial_counts()
        has_no_output = self.saw_finish_reason and not output_estimate
        complete = "input" in counts and ("output" in counts or has_no_output) and not partial
        input_tokens = counts.get("input", input_estimate)
        output_tokens = counts.get("output", output_estimate)
        if "input" in partial:
            input_tokens = max(input_tokens, input_estimate)
        if "output" in partial:
            output_tokens = max(output_tokens, output_estimate)
        cached = counts.get("cached_input")
        reasoning = counts.get("reasoning")
        return Usage(
            input_tokens,
            output_tokens,
            None if cached is None else min(cached, input_tokens),
            None if reasoning is None else min(reasoning, output_tokens),
            "reported" if complete else "estimated",
        )

    def finish_reasons_in_order(self) -> tuple[str, ...]:
        return tuple(map(self.finish_reasons.__getitem__, sorted(self.finish_reasons)))

    def note_identity(self, response_id: object, model: object) -> None:
        self.response_id = self.response_id or text(response_id)
        self.model = self.model or text(model)

    def note_finish(self, reason: object, choice: int = 0) -> None:
        if reason := text(reason, 64):
            self.finish_reasons[choice] = reason
            self.saw_finish_reason = True

    def comes_after_work(self, error_type: str, message: str) -> bool:
        is_late = self.prompts > 1 and (error_type in _LATE_PROMPT_ERRORS or message in _LATE_PROMPT_ERRORS)
        return is_late or message.startswith(_ERRORS_AFTER_GENERATING)

    def note_error(self, error: object) -> None:
        """Keeps the type and code. The message may quote the prompt."""
        details = error if isinstance(error, dict) else {}
        message = text(details.get("message"))
        code = details.get("code")
        kind = text(details.get("type"), 64)
        self.failed_after_generating |= self.comes_after_work(kind, message)
        self.error = (kind or "error", text(str(code) if isinstance(code, int) else code, 64) or kind)


def add_counts(total: TokenCounts, counts: TokenCounts) -> None:
    for name, count in counts.items():
        total[name] = total.get(name, 0) + count


def pick_counts(source: Any, paths: CountPaths) -> TokenCounts:
    """The valid counts at `paths`."""
    counts: TokenCounts = {}
    if not isinstance(source, dict):
        return counts
    for name, candidates in paths.items():
        for path in candidates:
            if isinstance(path, str):
                value = source.get(path)
            else:
                outer = source.get(path[0])
                value = outer.get(path[1]) if isinstance(outer, dict) else None
            if type(value) is int and 0 <= value <= MAX_TOKENS:
                counts[name] = value
                break
    return counts


_OPENAI_USAGE: CountPaths = {
    "input": ("prompt_tokens", "input_tokens"),
    "output": ("completion_tokens", "output_tokens"),
    "cached_input": (("prompt_tokens_details", "cached_tokens"), ("input_tokens_details", "cached_tokens")),
    "reasoning": (
        ("completion_tokens_details", "reasoning_tokens"),
        ("output_tokens_details", "reasoning_tokens"),
        "reasoning_tokens",  # SGLang
    ),
}


def openai_counts(usage: Any) -> TokenCounts:
    counts = pick_counts(usage, _OPENAI_USAGE)
    if not counts and isinstance(usage, dict) and "prompt_tokens" not in usage:
        return pick_counts(usage, {"input": ("total_tokens",)})  # rerank gives only a total
    return counts
