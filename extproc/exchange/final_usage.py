"""Decides what an exchange is billed, from how far its response got."""

from extproc.domain.values import Usage
from extproc.exchange.ending import Ending
from extproc.exchange.estimate import Estimate
from extproc.exchange.response_tracker import ResponseTracker
from extproc.fleet.progress import Progress, StepReading


def final_usage(
    ending: Ending,
    estimate: Estimate,
    response: ResponseTracker | None,
    progress: Progress,
    sent_at: float,
    began_at: float,
    now: float,
    *,
    has_begun: bool,
    steps_at_first_token: StepReading | None,
    is_from_provider: bool,
) -> Usage | None:
    """For an inference request that was sent. None if there is nothing to bill.

    `began_at` is when it left its engine's queue, as far as is known, and `has_begun` whether that is sure.
    """
    usage = response.usage_of_text_seen() if response else None
    if response and response.parser.failed_after_generating:
        # A client can provoke this, and read the text in it.
        timed = estimate.usage_by_time(now - began_at, progress.steps_per_second(began_at, now))
        return estimate.with_unread_output(usage, timed.output) if usage else timed
    if response and usage and response.parser.error:
        return _with_steps(usage, estimate, response, progress, steps_at_first_token)
    if response and usage and response.has_uncounted_choices and not ending.is_broken_off:
        # A grammar can make text take more tokens than a tokenizer would give it.
        ended_at = response.first_chunk_at
        steps = (progress.steps_per_second(began_at, ended_at) or 0) * (ended_at - began_at)
        longest = [*response.parser.finish_reasons.values()].count("length")
        return estimate.with_uncounted_choices(usage, round(steps), longest)
    # A client can bury a finished reply's counts, under a large field that the server echoes.
    needs_timing = ending.is_broken_off or (usage and response and response.has_hidden_output)
    if not needs_timing or (response and response.is_error):
        return usage
    if response is None or not response.shows_work:
        return estimate.usage_without_output(progress, sent_at, began_at, now, has_begun)
    if usage is None:
        return None
    if not response.is_event_stream:
        # Its counts come last, so a client could read the text and leave. The work ended as the body began.
        ended_at = response.first_chunk_at
        timed = estimate.usage_by_time(ended_at - began_at, progress.steps_per_second(began_at, ended_at))
        return usage if usage.source == "reported" or usage.output > timed.output else timed
    # Only a server that was seen to work meanwhile can have been generating in silence.
    silent_since = max(began_at, response.silent_since)
    silent_seconds = 0 if response.has_all_choices else max(0, progress.worked_at - silent_since)
    hidden_seconds = response.seconds_of_hidden_output(began_at)
    if is_from_provider and response.first_text_at and "output" not in response.parser.counts():
        hidden_seconds = response.first_text_at - sent_at  # providers hide reasoning unasked
    seconds = silent_seconds + hidden_seconds
    speed = progress.steps_per_second(sent_at, now) if seconds else None
    usage = estimate.with_silent_output(usage, seconds, speed)
    return _with_steps(usage, estimate, response, progress, steps_at_first_token)


def _with_steps(
    usage: Usage,
    estimate: Estimate,
    response: ResponseTracker,
    progress: Progress,
    steps_at_first_token: StepReading | None,
) -> Usage:
    """A client that reads slowly holds back a stream's chunks, and the counts in them, but not the engine."""
    if not (steps_at_first_token and response.first_text_at) or response.has_all_choices:
        return usage
    steps = progress.steps_since(response.first_text_at, steps_at_first_token)
    return estimate.with_unread_output(usage, round(steps) * response.parser.open_choices)
