"""Checks a prompt's estimate against its model's own tokenizer, beside the request and never before it.

Text can be made to fool any estimate. So where an estimate would be billed, or stands in the way of a limit,
a pod counts the sample that it was made from: a few kilobytes, however long the prompt is.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.engines import engine_named
from extproc.formats.prompt_size import SampledField

TIMEOUT_SECONDS = 5
MAX_AT_ONCE = 16
# Those that wait included. Past this, a tenant's estimates stand, at the rates that its recounts have taught.
MAX_PER_TENANT = 256

# Takes an endpoint, a model and a text. Gives None if the pod does not say.
CountTokens = Callable[[Endpoint, str, str], Awaitable[int | None]]


class Recounter:
    """Runs the recounts of all exchanges."""

    def __init__(self, catalog: Catalog, count_tokens: CountTokens) -> None:
        self.results: Counter[str] = Counter()  # counted, failed or skipped
        self._catalog = catalog
        self._count_tokens = count_tokens
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._tasks: dict[str, set[asyncio.Task[None]]] = {}  # by tenant

    def start(
        self,
        tenant: str,
        model: str,
        endpoint: Endpoint | None,
        samples: Sequence[SampledField],
        on_count: Callable[[int], None],
    ) -> asyncio.Task[None] | None:
        """None if no pod can be asked. A request that has no `endpoint` yet asks one of its model's."""
        endpoint = endpoint or next(iter(self._catalog.serving(model)), None)
        if not (samples and endpoint and engine_named(endpoint.engine).tokenize_field):
            return None
        tasks = self._tasks.setdefault(tenant, set())
        if len(tasks) >= MAX_PER_TENANT:
            self.results["skipped"] += 1
            return None

        def forget(task: asyncio.Task[None]) -> None:
            tasks.remove(task)
            if not tasks:
                del self._tasks[tenant]

        task = asyncio.create_task(self._count(endpoint, model, samples, on_count))
        task.add_done_callback(forget)
        tasks.add(task)
        return task

    async def finish(self) -> None:
        """Waits for those that have begun, since outcomes wait for them."""
        if tasks := set().union(*self._tasks.values()):
            await asyncio.wait(tasks)

    async def _count(
        self, endpoint: Endpoint, model: str, samples: Sequence[SampledField], on_count: Callable[[int], None]
    ) -> None:
        tokens = None
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS), self._slots:
                tokens = await self._count_samples(endpoint, model, samples)
        self.results["failed" if tokens is None else "counted"] += 1
        if tokens is not None:
            on_count(tokens)

    async def _count_samples(
        self, endpoint: Endpoint, model: str, samples: Sequence[SampledField]
    ) -> int | None:
        total = 0.0
        for sample in samples:
            text = sample.text()
            tokens = await self._count_tokens(endpoint, model, text) if text else 0
            if tokens is None:
                return None
            total += sample.whole_tokens(tokens)
        return round(total)
