"""Decides what an exchange is billed, from how far its response got."""

from extproc.domain.values import Usage
from extproc.exchange.estimate import Estimate
from extproc.exchange.response_tracker import ResponseTracker
from extproc.fleet.progress import Progress


def usage_when_broken_off(
    estimate: Estimate, response: ResponseTracker | None, progress: Progress, sent_at: float, now: float
) -> Usage | None:
    """For an inference request that its client, or a timeout, ended while a server had it."""
    if response and response.is_error:
        return None
    if response is None or not response.shows_work:
        return estimate.usage_without_output(progress, sent_at, now)
    usage = response.usage()
    if usage is None or response.parser.saw_last_event:
        return usage
    if not response.is_event_stream:
        # Its counts come last, so a client could read the text and leave. The work ended as the body began.
        timed = estimate.usage_by_time(response.first_chunk_at - sent_at)
        return usage if usage.source == "reported" else timed
    # Only a server that was seen to work meanwhile can have been generating in silence.
    silent_seconds = 0 if response.has_all_choices else max(0, progress.worked_at - response.last_chunk_at)
    return estimate.with_silent_output(usage, silent_seconds + response.seconds_of_hidden_reasoning)
