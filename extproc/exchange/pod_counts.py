"""What pods have counted of one request, which can only raise its estimate."""

import asyncio
from collections.abc import Sequence

from extproc.exchange.billing import Billing
from extproc.fleet.endpoint import Endpoint
from extproc.formats.prompt_media import PromptMedia
from extproc.formats.prompt_size import PromptSize, SampledField
from extproc.formats.request import ParsedRequest

# A recount that is this many times its estimate teaches the tenant's rates.
_SURPRISE = 1.25


class PodCounts:
    """It is made only for a request that has media, or whose estimate is to be checked."""

    def __init__(self, billing: Billing, tenant: str, model: str, parsed: ParsedRequest) -> None:
        self.text_tokens: int | None = None
        self.format_tokens: int | None = None
        self.output_tokens = 0
        self._billing = billing
        self._tenant = tenant
        self._model = model
        self._parsed = parsed
        self._media: PromptMedia | None = None
        self.media_tokens = 0
        self._template_tokens = 0
        self._text_task: asyncio.Task[None] | None = None
        self._template_task: asyncio.Task[None] | None = None
        self._format_task: asyncio.Task[None] | None = None
        self._media_task: asyncio.Task[None] | None = None
        self._output_task: asyncio.Task[None] | None = None

    def input_tokens(self) -> int:
        """Of the whole prompt, with estimates for the parts that are not counted."""
        rates = self._billing.rates
        size = self._parsed.size
        text = self.text_tokens or rates.tokens_to_bill(self._tenant, self._model, size.text_only())
        rest = rates.tokens_to_bill(self._tenant, self._model, size.without_text())
        counted_rest = size.token_ids + max(self.media_tokens, self._template_tokens)
        return text + max(rest, counted_rest) + (self.format_tokens or 0)

    def keep_media(self, media: PromptMedia, endpoint: Endpoint) -> None:
        """Keeps it in case its server reports nothing. If memory is short, it is counted now instead."""
        self._media = media
        if not self._billing.recounter.has_room_for(media):
            self.count_media(endpoint)

    def drop_media(self) -> None:
        self._media = None

    def count_text(self, endpoint: Endpoint | None, dialect: str) -> None:
        """The prompt's own, its response format's, and that of a template that the rates do not know yet."""
        recounter = self._billing.recounter
        size = self._parsed.size
        self._text_task = self._text_task or recounter.start_text(
            self._tenant, self._model, endpoint, size.samples, self._note_text
        )
        if size.formats:
            self._format_task = self._format_task or recounter.start_format(
                self._tenant, self._model, endpoint, dialect, size.formats, self._note_format
            )
        if size.is_chat and not self._billing.rates.knows_template(self._model):
            self._template_task = self._template_task or recounter.start_template(
                self._tenant, self._model, endpoint, size.may_have_system_prompt, self._note_template
            )

    def count_media(self, endpoint: Endpoint) -> None:
        if self._media:
            self._media_task = self._billing.recounter.start_media(
                self._tenant, self._model, endpoint, self._media, self._note_media
            )
        self.drop_media()

    def count_output(self, endpoint: Endpoint, samples: Sequence[SampledField]) -> None:
        self._output_task = self._billing.recounter.start_text(
            self._tenant, self._model, endpoint, samples, self._note_output
        )

    def pending(self) -> list[asyncio.Task[None]]:
        tasks = (self._text_task, self._template_task, self._format_task, self._media_task, self._output_task)
        return [task for task in tasks if task and not task.done()]

    def _note_output(self, tokens: int) -> None:
        self.output_tokens = tokens

    def _note_text(self, tokens: int) -> None:
        self.text_tokens = tokens
        self._teach(self._parsed.size.text_only(), tokens)

    def _note_format(self, tokens: int) -> None:
        self.format_tokens = tokens

    def _note_template(self, tokens: int) -> None:
        self._template_tokens = tokens
        self._teach(self._parsed.size.without_text(), self._parsed.size.token_ids + tokens)

    def _note_media(self, tokens: int) -> None:
        self.media_tokens = tokens
        self._teach(self._parsed.size.without_text(), self._parsed.size.token_ids + tokens)

    def _teach(self, part: PromptSize, tokens: int) -> None:
        held = self._billing.rates.tokens_to_hold(self._tenant, self._model, part)
        if tokens > _SURPRISE * held:
            self._billing.rates.learn(self._tenant, self._model, part, held, tokens)
