"""The shape that a stream's token events share. Most differ only in their text and their running counts."""

import re

from msgspec import Struct

from extproc.formats.dialect import STRING_CONTENT

COUNTS_OBJECT = rb"\{[^{}\r\n]*+(?:\{[^{}\r\n]*+\}[^{}\r\n]*+)*+\}"
AFTER_COUNTS = b"}\n\n"  # every engine writes them as the last member
MAX_EVENT_BYTES = 2048

match_text = re.compile(STRING_CONTENT).match
match_last_counts = re.compile(rb"%s\}\n\n\Z" % COUNTS_OBJECT).match


class TokenEvent(Struct, frozen=True, gc=False):
    """One event with its text cut out, as it came and as the client is to get it."""

    before: bytes
    after: bytes  # up to the value of its running counts, or else to its end
    sent_before: bytes
    sent_after: bytes
    counts_key: bytes  # as in `,"usage":`. Empty if it has no running counts
    choice: bytes  # the index of the choice that those are about


def learn_token_event(
    event: bytes, sent: bytes, text: re.Pattern[bytes], counts: bytes, choice: bytes
) -> TokenEvent | None:
    """`sent` is `event` with its edits, and `counts` its member of running counts, if it has one.

    None unless it is a single short event with one piece of text.
    """
    if len(event) > MAX_EVENT_BYTES or event.find(b"\n\n") != len(event) - 2 or b"\r" in event:
        return None
    counts_key, brace, rest = counts.partition(b"{")
    varying = brace + rest + AFTER_COUNTS if counts else b""
    fixed = event.removesuffix(varying)
    if len(text.findall(fixed)) != 1:
        return None
    before, after = _around_text(fixed, text)
    as_sent = (before, after) if sent == event else _around_text(sent.removesuffix(varying), text)
    return TokenEvent(before, after, *as_sent, counts_key, choice)


def _around_text(event: bytes, text: re.Pattern[bytes]) -> tuple[bytes, bytes]:
    start, end = next(text.finditer(event)).span(1)
    return event[:start], event[end:]
