"""Checks a prompt's estimate against its model's own tokenizer, which a request seldom has to wait for.

A prompt can be made to fool any estimate. So where an estimate would be billed, or stands in the way of a
limit, a pod counts the sample of text that it was made from: a few kilobytes, however long the prompt is. It
counts the prompt's media too, and what the model's chat template adds.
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
from extproc.fleet.engines import COUNT_MESSAGES_PATH, engine_named
from extproc.formats.prompt_media import PromptMedia
from extproc.formats.prompt_size import SampledField

TIMEOUT_SECONDS = 5
MAX_TEXTS_AT_ONCE = 16
MAX_MEDIA_AT_ONCE = 8  # apart from texts, since a link can be slow on purpose
# Those that wait included. Past this, a tenant's estimates stand, at the rates that its recounts have taught.
MAX_PER_TENANT = 256
MAX_KEPT_MEDIA_BYTES = 64 * 1024 * 1024
_PUBLISHING_SECONDS = 0.01  # an outcome follows its recounts by a few turns of the event loop
# A template prints schemas if this one makes a chat longer by half of its words or more.
_TRIAL_WORDS = 100
_TRIAL_SCHEMA = {"type": "object", "description": "the " * _TRIAL_WORDS}

# Takes an endpoint, and the path and body to post to it. Gives None if the pod does not say.
CountTokens = Callable[[Endpoint, str, Mapping[str, Any]], Awaitable[int | None]]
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
        endpoint = endpoint or self._any_endpoint(model)
        if not (samples and endpoint and engine_named(endpoint.engine).tokenize_field):
            return None
        count = partial(self._count_samples, endpoint, model, samples)
        return self._start(tenant, self._text_slots, count, on_count)

    def start_media(
        self, tenant: str, model: str, endpoint: Endpoint, media: PromptMedia, on_count: OnCount
    ) -> asyncio.Task[None] | None:
        """The count includes the template of a chat around the media."""
        if not (path := engine_named(endpoint.engine).media_count_path):
            return None
        count = partial(self._count_tokens, endpoint, path, {"model": model, **media.as_chat()})
        return self._start(tenant, self._media_slots, count, on_count)

    def start_template(
        self, tenant: str, model: str, endpoint: Endpoint | None, has_system_prompt: bool, on_count: OnCount
    ) -> asyncio.Task[None] | None:
        """Counts a chat with next to no text."""
        endpoint = endpoint or self._any_endpoint(model)
        if not (endpoint and engine_named(endpoint.engine).template_count_path):
            return None
        count = partial(self._count_bare_chat, endpoint, model, has_system_prompt=has_system_prompt)
        return self._start(tenant, self._text_slots, count, on_count)

    def start_format(
        self,
        tenant: str,
        model: str,
        endpoint: Endpoint | None,
        dialect: str,
        samples: Sequence[SampledField],
        on_count: OnCount,
    ) -> asyncio.Task[None] | None:
        """Counts what a response format adds to a prompt, which on most models is nothing."""
        endpoint = endpoint or self._any_endpoint(model)
        if not (endpoint and engine_named(endpoint.engine).template_count_path):
            return None
        if dialect not in engine_named(endpoint.engine).format_dialects:
            on_count(0)
            return None
        count = partial(self._count_format, endpoint, model, samples)
        return self._start(tenant, self._text_slots, count, on_count)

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

    def _any_endpoint(self, model: str) -> Endpoint | None:
        return next((each for each in self._catalog.serving(model) if model in each.models), None)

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
        engine = engine_named(endpoint.engine)
        options = {"model": model, "add_special_tokens": False} if engine.tokenize_takes_options else {}
        total = 0.0
        for sample in samples:
            text = sample.text()
            body = {engine.tokenize_field: text, **options}
            tokens = await self._count_tokens(endpoint, engine.tokenize_path, body) if text else 0
            if tokens is None:
                return None
            total += sample.whole_tokens(min(tokens, len(text.encode())))  # no tokenizer makes more
        return round(total)

    async def _count_format(
        self, endpoint: Endpoint, model: str, samples: Sequence[SampledField]
    ) -> int | None:
        """The trial is with a schema of ours, since a client could send one that makes it fail."""
        bare = await self._count_bare_chat(endpoint, model)
        with_schema = await self._count_bare_chat(endpoint, model, has_schema=True)
        if bare is None or with_schema is None:
            return None
        if with_schema - bare < _TRIAL_WORDS / 2:
            return 0
        tokens = await self._count_samples(endpoint, model, samples)
        return None if tokens is None else tokens + max(0, with_schema - bare - _TRIAL_WORDS)

    async def _count_bare_chat(
        self, endpoint: Endpoint, model: str, *, has_system_prompt: bool = False, has_schema: bool = False
    ) -> int | None:
        path = engine_named(endpoint.engine).template_count_path
        is_anthropic = path == COUNT_MESSAGES_PATH
        chat: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": "a"}]}
        if has_system_prompt and is_anthropic:
            chat["system"] = "a"
        elif has_system_prompt:
            chat["messages"].insert(0, {"role": "system", "content": "a"})
        if has_schema and is_anthropic:
            chat["output_config"] = {"format": {"type": "json_schema", "schema": _TRIAL_SCHEMA}}
        elif has_schema:
            schema = {"name": "a", "schema": _TRIAL_SCHEMA}
            chat["response_format"] = {"type": "json_schema", "json_schema": schema}
        return await self._count_tokens(endpoint, path, chat)
