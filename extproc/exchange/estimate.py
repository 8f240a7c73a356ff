"""What a request may use before it runs, and what it is billed when no server says.

docs/metering.md gives the rules, and their reasons.
"""

import math

from msgspec import UNSET
from msgspec.structs import replace

from extproc.domain.values import LIMIT_OVERRUN, Outcome, Request, Usage
from extproc.exchange.billing import Billing
from extproc.exchange.pod_counts import PodCounts
from extproc.fleet.progress import Progress
from extproc.formats.apis import Api
from extproc.formats.output_size import OutputSize
from extproc.formats.request import ParsedRequest

# How many tokens of a prompt a server reads in the time that it generates one: on a GPU, and at the worst.
USUAL_PREFILL_SPEEDUP = 100
LEAST_PREFILL_SPEEDUP = 10
# A server that is silent for longer than its work could take, and this much more, has hung.
GRACE_SECONDS = 1
# One that does not count its steps gets this many times as long as the work should take.
OVERDUE_FACTOR = 3
# A shorter pause in a stream is not taken for hidden output.
MIN_SILENT_SECONDS = 1
# Where its queue cannot be read, a working server is taken to have begun a request after this long.
MAX_QUEUE_SECONDS = 10
# A hold has a margin of so many standard deviations, if that is more than an estimate's usual error.
MARGIN_DEVIATIONS = 1.5
USUAL_ERROR = 0.25
USUAL_ERROR_TOKENS = 30
# The most that one image costs on common models.
MAX_TOKENS_PER_MEDIA_ITEM = 16_384
# What a chat template may add to a prompt, until the model has shown.
UNKNOWN_TEMPLATE_TOKENS = 100
# A reply that can be no longer than this is over before it could be stopped.
SHORT_REPLY_TOKENS = 64
# Whisper writes at most 448 tokens for 30 seconds, so a transcript shows up a file that claims to be shorter.
MAX_TOKENS_PER_AUDIO_SECOND = 15
MAX_WORDS_PER_SECOND = 4  # conversation has about 2.5


class Estimate:
    """The tokens of one request on one model, as far as they can be told without the server's count."""

    def __init__(
        self, billing: Billing, api: Api, request: Request, parsed: ParsedRequest, history_tokens: int
    ) -> None:
        """`history_tokens` is the size of the stored response that the request continues."""
        self._billing = billing
        self._api = api
        self._parsed = parsed
        self._tenant = request.tenant
        self._model = billing.base_model(request.served_model)
        self._served_model = request.served_model
        self._history_tokens = history_tokens
        self._audio_seconds = parsed.audio_seconds or UNSET
        self._count: PodCounts | None = None
        self._reported_tokens: int | None = None
        self._agreed_tokens: int | None = None
        # For limits and routing. A bill's figure is a little more guarded, and is worked out when needed.
        self.prompt_tokens = self._tokens_to_hold()

    @property
    def count(self) -> PodCounts:
        self._count = self._count or PodCounts(self._billing, self._tenant, self._model, self._parsed)
        return self._count

    @property
    def is_open_ended(self) -> bool:
        """Whether nothing bounds what the request may use. A recording's length does."""
        return self._api.generates_text and not (self._parsed.max_tokens or self._audio_seconds)

    @property
    def may_run_long(self) -> bool:
        max_tokens = self._parsed.max_tokens or math.inf
        return self._api.generates_text and max_tokens * self._parsed.choices > SHORT_REPLY_TOKENS

    def usage_to_reserve(self) -> Usage:
        """The prompt, and all the output that the request allows, or else what such requests tend to use."""
        max_tokens = self._parsed.max_tokens or self._billing.reply_sizes.tokens_to_hold(
            self._tenant, self._model, self._billing.default_max_tokens
        )
        if self._audio_seconds:
            max_tokens = min(max_tokens, self._audio_seconds * MAX_TOKENS_PER_AUDIO_SECOND)
        input_tokens = self._at_least_counted(self._tokens_to_fit) if self._api.billed else 0
        output_tokens = max_tokens * self._parsed.choices if self._api.generates_text else 0
        return Usage(input_tokens, output_tokens, source="estimated", audio_seconds=self._audio_seconds)

    def margin_to_reserve(self) -> int:
        """More input tokens to hold, for a prompt of a kind that few tenants or none have sent the model."""
        if not self._api.billed:
            return 0
        margin = MARGIN_DEVIATIONS * self._billing.rates.doubt_in_tokens(self._model, self._parsed.size)
        borrowed = max(0, self.prompt_tokens - self._at_least_counted(self._tokens_to_fit))
        return borrowed + (round(margin) if margin > USUAL_ERROR * self.prompt_tokens else 0)

    def doubt(self) -> int:
        """How many more tokens the prompt could have than are held for it, at the worst."""
        if self._reported_tokens is not None or not self._api.billed:
            return 0
        size = self._parsed.size
        count = self._count
        media = 0 if count and count.media_tokens else size.media_items * MAX_TOKENS_PER_MEDIA_ITEM
        schema = size.format_bytes if size.formats and (not count or count.format_tokens is None) else 0
        if count and count.text_tokens is not None:
            return media + schema
        at_most = self._history_tokens + size.token_ids + size.text_bytes + media
        if not self._billing.rates.knows_template(self._model) and size.is_chat:
            at_most += UNKNOWN_TEMPLATE_TOKENS
        return max(0, at_most - self.prompt_tokens) + schema

    def refresh(self) -> None:
        """Takes in what the rates have learned since."""
        self.prompt_tokens = self._tokens_to_hold()
        self._agreed_tokens = None

    def note_reported(self, input_tokens: int) -> None:
        """The server has counted the prompt of a request that is still open."""
        self._reported_tokens = input_tokens

    def input_tokens(self) -> int:
        tokens = self._billing.rates.tokens_to_bill(self._tenant, self._model, self._parsed.size)
        return self._at_least_counted(self._history_tokens + tokens)

    def recounted_output_tokens(self) -> int:
        return self._capped(self.count.output_tokens)

    def output_tokens(self, output: OutputSize, may_hold_echo: bool) -> int:
        """For the text of a response, without the prompt if that was asked for and may be in it."""
        if not (output.pieces and self._api.generates_text):
            return 0
        tokens = self._billing.rates.tokens_to_bill(self._tenant, self._model, output.text())
        if self._parsed.echoes_prompt and may_hold_echo:
            tokens -= self.input_tokens() * self._parsed.choices_per_prompt
        # Most pieces are one token, so their count is the better figure unless the text says otherwise.
        return self._capped(tokens if tokens > output.pieces * (1 + USUAL_ERROR) + 1 else output.pieces)

    def usage_without_output(
        self, progress: Progress, sent_at: float, began_at: float, now: float, has_begun: bool
    ) -> Usage | None:
        """For a request that ended before its server sent any output. None if the server had hung."""
        has_hung = self._has_hung(progress, sent_at, now)
        if has_hung and progress.worked_at <= sent_at:
            return None
        if not self._generates_unseen:
            # Only on Responses does a stream that has begun look the same as one that is still in a queue.
            may_have_begun = self._api.operation == "responses"
            allowance = self._slowest_prefill() + (GRACE_SECONDS if has_begun else MAX_QUEUE_SECONDS)
            seconds = progress.worked_at - began_at - allowance
            return self.usage_by_time(max(0, seconds) if may_have_begun else 0)
        worked_until = progress.worked_at if has_hung else now
        if progress.seconds_stalled(sent_at, now) is None and not self._parsed.max_tokens:
            # With no sign that the server still works, only a hold's worth is taken on trust.
            trusted_seconds = self._billing.default_max_tokens / self._speed()
            worked_until = min(worked_until, max(sent_at, progress.worked_at) + trusted_seconds)
        return self.usage_by_time(worked_until - began_at, progress.steps_per_second(began_at, worked_until))

    def usage_by_time(self, seconds: float, observed_speed: float | None = None) -> Usage:
        """The prompt, and what the model generates in so long, its prefill included."""
        speed = observed_speed or self._speed()
        input_tokens = self.input_tokens()
        steps = max(0, round(seconds * speed - input_tokens / USUAL_PREFILL_SPEEDUP))
        output_tokens = self._capped(steps * self._parsed.choices) if self._api.generates_text else 0
        return Usage(input_tokens, output_tokens, source="estimated", audio_seconds=self._audio_seconds)

    def with_audio(self, usage: Usage, transcript: OutputSize) -> Usage:
        """Adds the recording's length, unless the server has reported that, or the tokens that are priced."""
        if not self._audio_seconds or usage.audio_seconds:
            return usage
        if usage.source == "reported" and not self._billing.is_priced_by_second(self._served_model):
            return usage
        seconds = max(
            self._audio_seconds,
            usage.output // MAX_TOKENS_PER_AUDIO_SECOND,
            int(transcript.text().words / MAX_WORDS_PER_SECOND),
        )
        return replace(usage, audio_seconds=seconds, source="estimated")

    def with_silent_output(self, usage: Usage, seconds: float, observed_speed: float | None) -> Usage:
        """Adds what a stream's server generated without sending it: hidden reasoning, or a tool's call."""
        if seconds < MIN_SILENT_SECONDS or not self._api.generates_text:
            return usage
        speed = observed_speed or self._speed()
        output = self._capped(usage.output + round(seconds * speed) * self._parsed.choices)
        if output <= usage.output:
            return usage
        return replace(usage, output=output, source="estimated")

    def with_unread_output(self, usage: Usage, steps: int) -> Usage:
        """Raises the output to its server's steps, if it has fallen far behind them."""
        output = self._capped(steps)
        if output <= usage.output * (1 + USUAL_ERROR) + USUAL_ERROR_TOKENS:
            return usage
        return replace(usage, output=output, source="estimated")

    def with_uncounted_choices(self, usage: Usage, steps: int, longest: int) -> Usage:
        """Some choice ran at each of its server's steps, and `longest` of them ran as far as they could."""
        each = min(steps, self._parsed.max_tokens or 0)
        return self.with_unread_output(usage, max(steps, longest * each))

    def learn(self, outcome: Outcome, seconds: float | None) -> None:
        """`seconds` is how long the server had the request, unless some of that was in its queue."""
        usage = outcome.usage
        if usage and self.is_open_ended:
            # A reply that was ended would have gone on.
            tokens = usage.output * (2 if outcome.error_code == LIMIT_OVERRUN else 1) // self._parsed.choices
            self._billing.reply_sizes.learn(
                self._tenant, self._model, tokens, self._billing.default_max_tokens
            )
        if outcome.result != "ok" or usage is None or usage.source != "reported" or self._audio_seconds:
            return
        if self._parsed.choices > 1:  # they may end at different times, and servers count them differently
            return
        if seconds is not None:
            self._billing.speeds.learn(self._tenant, self._model, usage, seconds)
        # Servers differ in how much of a history they keep.
        if self._api.kind == "inference" and not self._parsed.previous_response_id:
            self._billing.rates.learn(
                self._tenant, self._model, self._parsed.size, self.prompt_tokens, usage.input
            )

    def _tokens_to_hold(self) -> int:
        tokens = self._billing.rates.tokens_to_hold(self._tenant, self._model, self._parsed.size)
        return self._history_tokens + tokens

    def _at_least_counted(self, tokens: int) -> int:
        if self._reported_tokens is not None:
            return max(tokens, self._reported_tokens)
        return max(tokens, self._history_tokens + self._count.input_tokens()) if self._count else tokens

    @property
    def _tokens_to_fit(self) -> int:
        """A hold borrows any other tenant's rates, but one tenant alone must not get another refused."""
        if self.prompt_tokens <= USUAL_ERROR_TOKENS:
            return self.prompt_tokens
        if self._agreed_tokens is None:
            self._agreed_tokens = self.input_tokens()
        return min(self.prompt_tokens, self._agreed_tokens)

    @property
    def _generates_unseen(self) -> bool:
        return self._api.generates_text and (not self._parsed.stream or self._parsed.hides_output)

    def _has_hung(self, progress: Progress, sent_at: float, now: float) -> bool:
        speed = self._speed()
        slowest_prefill = self._slowest_prefill()
        if (stalled := progress.seconds_stalled(sent_at, now)) is not None:
            return stalled > GRACE_SECONDS + slowest_prefill
        # llama.cpp answers no probe during a prefill.
        overdue = GRACE_SECONDS + OVERDUE_FACTOR * slowest_prefill
        if progress.seconds_unresponsive(sent_at, now) > overdue:
            return True
        if self._generates_unseen:  # without a limit of its own, no wait is too long for it
            overdue += OVERDUE_FACTOR * (self._parsed.max_tokens or math.inf) * self._parsed.choices / speed
        return now - max(sent_at, progress.worked_at) > overdue

    def _slowest_prefill(self) -> float:
        return self.prompt_tokens / self._speed() / LEAST_PREFILL_SPEEDUP

    def _speed(self) -> float:
        return self._billing.speeds.tokens_per_second(self._tenant, self._model)

    def _capped(self, output_tokens: int) -> int:
        max_tokens = self._parsed.max_tokens
        return min(output_tokens, max_tokens * self._parsed.choices) if max_tokens else output_tokens
