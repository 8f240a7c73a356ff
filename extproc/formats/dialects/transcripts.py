"""Transcription and translation of audio.

vLLM and SGLang report seconds, and stream as chat does. llama.cpp reports tokens, and streams OpenAI's
`transcript.text` events.
"""

import math
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from extproc.domain.values import Usage
from extproc.formats.dialect import Dialect, Json, text_pattern
from extproc.formats.dialects.chat import CHAT, ChatParser
from extproc.formats.jsonbytes import decode

MAX_SECONDS = 10**7


class _Transcript(Struct):
    type: Any = None
    usage: Any = None
    duration: Any = None  # of `verbose_json`, which may have no `usage`


class TranscriptParser(ChatParser):
    """Reads the audio's length too, which is a whole count by itself."""

    _seconds: int | None = None

    def read(self, document: bytes) -> bool:
        transcript = decode(document, _Transcript)
        stated = transcript.usage.get("seconds") if isinstance(transcript.usage, dict) else None
        seconds = _whole_seconds(transcript.duration if stated is None else stated)
        if seconds:  # SGLang says 0 of a file whose length it cannot read
            self._seconds = seconds
            self.usage_reports += 1
        if transcript.type == "transcript.text.done":
            self.note_finish("stop")
        return super().read(document)

    def usage(self, input_estimate: int, output_estimate: int) -> Usage:
        if self._seconds is None:
            return super().usage(input_estimate, output_estimate)
        return replace(super().usage(0, 0), source="reported", audio_seconds=self._seconds)


def _whole_seconds(value: Any) -> int:
    """0 if it is no length. Older vLLMs give it as text."""
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    return math.ceil(seconds) if 0 < seconds <= MAX_SECONDS else 0


def _reassemble(events: Iterable[Json], usage: Usage | None) -> Json:
    listed = list(events)
    if any("choices" in event for event in listed):
        return {"text": CHAT.reassemble(listed, None)["choices"][0]["message"]["content"]}
    return {"text": "".join(event.get("delta", "") for event in listed)}


TRANSCRIPTS = Dialect(
    name="transcripts",
    takes_audio=True,
    has_chat_template=False,
    binding_limit_keys=(),  # one binds each 30 seconds of audio, not the whole
    parser=TranscriptParser,
    streamed_text=text_pattern("content", "delta"),
    reassemble=_reassemble,
)
