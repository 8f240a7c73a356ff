"""Tells which of our requests wait in an engine's own queue, from how long its metrics say that queue is."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_MAX_READING_AGE_SECONDS = 5
# A request that is being uploaded or tokenized is in no queue yet, so one reading does not show that it runs.
_SECONDS_TO_BE_SURE = 2


@dataclass(eq=False, slots=True)
class Turn:
    """One request's place in an engine."""

    priority: int
    choices: int  # each of which the engine counts as a request
    began_at: float  # when it was sent, or else last seen to wait
    is_unanswered: bool = False  # it is unstreamed and has no reply yet, so its engine is not done with it
    is_waiting: bool = False  # at the latest reading
    has_begun: bool = False
    is_over: bool = False


class EngineQueue:
    """An engine runs its requests in order, so those that wait are the latest, or have been overtaken."""

    def __init__(self) -> None:
        self._turns: list[Turn] = []  # in the order of sending
        self._read_at = -math.inf

    @property
    def extra_choices(self) -> int:
        """How many more requests the engine counts than we sent."""
        return sum(turn.choices - 1 for turn in self._turns)

    def enter(self, priority: int, choices: int, now: float, is_unstreamed: bool = False) -> Turn:
        turn = Turn(priority, choices, now, is_unstreamed)
        if now - self._read_at < _MAX_READING_AGE_SECONDS:  # only a reading sweeps the list
            self._turns.append(turn)
        return turn

    def note_reading(self, read_at: float, waiting: float, running: float | None) -> None:
        self._read_at = read_at
        self._turns = [turn for turn in self._turns if not turn.is_over]
        ours = sum(turn.choices for turn in self._turns)
        # Other replicas' requests have their share of the queue.
        share = min(1, ours / (waiting + (running or 0))) if waiting else 0
        count = round(waiting * share)
        unsure = [turn for turn in reversed(self._turns) if not turn.has_begun and turn.began_at < read_at]
        likeliest_first = _overtaken_first(unsure)
        behind = set(_first(count, likeliest_first))
        if waiting and running is not None:
            # A full engine may not list a request yet, as when llama.cpp has no thread free to read it.
            ahead = [turn for turn in likeliest_first if turn.is_unanswered and turn not in behind]
            begun = sum(turn.has_begun and turn.is_unanswered for turn in self._turns)
            behind.update(ahead[: max(0, round(begun + len(ahead) - running))])
        for turn in unsure:
            turn.is_waiting = turn in behind
            turn.has_begun = not turn.is_waiting and read_at - turn.began_at >= _SECONDS_TO_BE_SURE
            if turn.is_waiting:
                turn.began_at = read_at


def _overtaken_first(latest_first: Iterable[Turn]) -> list[Turn]:
    """One that was already waiting stays so while a later one outranks it."""
    overtaken: list[Turn] = []
    others: list[Turn] = []
    highest = -math.inf
    for turn in latest_first:
        (overtaken if turn.is_waiting and turn.priority < highest else others).append(turn)
        highest = max(highest, turn.priority)
    return overtaken + others


def _first(choices: int, turns: Iterable[Turn]) -> Iterator[Turn]:
    """Those that lie wholly within so many choices."""
    for turn in turns:
        choices -= turn.choices
        if choices < 0:
            return
        yield turn
