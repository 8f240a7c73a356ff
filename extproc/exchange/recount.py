"""Checks a prompt's estimate against its model's own tokenizer, which a request seldom has to wait for.

A prompt can be made to fool any estimate. So where an estimate would be billed, or stands in the way of a
limit, a pod counts the sample of text that it was made from: a few kilobytes, however long the prompt is. It
counts the prompt's media too.
"""

import asyncio
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.engines import engine_named
from extproc.formats.prompt_media import PromptMedia
from extproc.formats.prompt_size import SampledField

TIMEOUT_SECONDS = 5
MAX_TEXTS_AT_ONCE = 16
MAX_MEDIA_AT_ONCE = 8  # apart from texts, since a link can be slow on purpose
# Those that wait included. Past this, a tenant's estimates stand, at the rates that its recounts have taught.
MAX_PER_TENANT = 256
MAX_KEPT_MEDIA_BYTES = 64 * 1024 * 1024
_PUBLISHING_SECONDS = 0.01  # an outcome follows its recounts by a few turns of the event loop

# Takes an endpoint and the body for its /tokenize. Gives None if the pod does not say.
CountTokens = Callable[[Endpoint, Mapping[str, Any]], Awaitable[int | None]]
OnCount = Callable[[int], None]


class Recounter:
    """Runs the recounts of all exchanges. A method that starts one gives None if no pod can be asked."""

    def __init__(self, catalog: Catalog, count_tokens: CountTokens) -> None:
        self.results: Counter[str] = Counter()  # counted, failed or skipped
        self._catalog = catalog
        self._count_tokens = count_tokens
        self._text_slots = asyncio.Semaphore(MAX_TEXTS_AT_ONCE)
        self._media_slots = asyncio.Semaphore(MAX_MEDIA_AT_ONCE)
        self._tasks: dict[str, set[asyncio.Task[None]]] = {}  # by tenant
        self._kept_bytes = 0

    def start_text(
        self,
        tenant: str,
        model: str,
        endpoint: Endpoint | None,
        samples: Sequence[SampledField],
        on_count: OnCount,
    ) -> asyncio.Task[None] | None:
        """A request that has no `endpoint` yet asks one of its model's."""
        endpoint = endpoint or next(
            (each for each in self._catalog.serving(model) if model in each.models), None
        )
        if not (samples and endpoint and engine_named(endpoint.engine).tokenize_field):
            return None
        count = partial(self._count_samples, endpoint, model, samples)
        return self._start(tenant, self._text_slots, count, on_count)

    def start_media(
        self, tenant: str, model: str, endpoint: Endpoint, media: PromptMedia, on_count: OnCount
    ) -> asyncio.Task[None] | None:
        """The count includes the template of a chat around the media."""
        if not engine_named(endpoint.engine).tokenizes_media:
            return None
        count = partial(self._count_tokens, endpoint, {"model": model, **media.as_chat()})
        return self._start(tenant, self._media_slots, count, on_count)

    def has_room_for(self, media: PromptMedia) -> bool:
        """If so, the media takes up that room until it is freed."""
        if self._kept_bytes + media.size_bytes > MAX_KEPT_MEDIA_BYTES:
            return False
        self._kept_bytes += media.size_bytes
        weakref.finalize(media, self._give_back, media.size_bytes)
        return True

    async def finish(self) -> None:
        """Waits for those that have begun, since outcomes wait for them."""
        if tasks := set().union(*self._tasks.values()):
            await asyncio.wait(tasks)
            await asyncio.sleep(_PUBLISHING_SECONDS)

    def _give_back(self, size_bytes: int) -> None:
        self._kept_bytes -= size_bytes

    def _start(
        self,
        tenant: str,
        slots: asyncio.Semaphore,
        count: Callable[[], Awaitable[int | None]],
        on_count: OnCount,
    ) -> asyncio.Task[None] | None:
        tasks = self._tasks.setdefault(tenant, set())
        if len(tasks) >= MAX_PER_TENANT:
            self.results["skipped"] += 1
            return None

        async def run() -> None:
            tokens = None
            with suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT_SECONDS), slots:
                    tokens = await count()
            self.results["failed" if tokens is None else "counted"] += 1
            if tokens is not None:
                on_count(tokens)

        def forget(task: asyncio.Task[None]) -> None:
            tasks.remove(task)
            if not tasks:
                del self._tasks[tenant]

        task = asyncio.create_task(run())
        task.add_done_callback(forget)
        tasks.add(task)
        return task

    async def _count_samples(
        self, endpoint: Endpoint, model: str, samples: Sequence[SampledField]
    ) -> int | None:
        field = engine_named(endpoint.engine).tokenize_field
        total = 0.0
        for sample in samples:
            text = sample.text()
            body = {"model": model, field: text, "add_special_tokens": False}
            tokens = await self._count_tokens(endpoint, body) if text else 0
            if tokens is None:
                return None
            total += sample.whole_tokens(min(tokens, len(text.encode())))  # no tokenizer makes more
        return round(total)
