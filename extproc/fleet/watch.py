"""Keeps a copy of some Kubernetes objects: list, then watch, and after any fault list again."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NoReturn, TypeVar

import msgspec
import structlog
from msgspec import Raw, Struct

from extproc.fleet.kubernetes_api import ApiStatus, KubernetesApi, KubernetesError, connect

PAGE_SIZE = 100
# The server ends each watch within this range. One that outlasts it by the margin is half-open.
WATCH_SECONDS = (30, 45)
WATCH_MARGIN_SECONDS = 10
FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 5
GONE = 410

log = structlog.get_logger()


class Metadata(Struct, rename="camel"):
    uid: str = ""
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    next_page: str = msgspec.field(default="", name="continue")


class Resource(Struct):
    metadata: Metadata


class _Page(Resource):
    items: list[Raw] | None = None


class _Event(Struct):
    type: str
    object: Raw


Kept = TypeVar("Kept")


@dataclass
class Freshness:
    heard_at: float = field(default_factory=time.monotonic)  # when the copy was last known to be current
    problem: str = ""


@dataclass
class Watch(Generic[Kept]):
    collection: str  # a path, with {} for the namespace
    namespace: str | None  # None is that of the credentials
    query: Mapping[str, str]
    keep: Callable[[Raw], Kept | None]  # what matters of an object; None leaves it out
    publish: Callable[[list[Kept]], None]
    freshness: Freshness
    log_fields: Mapping[str, str]  # what is watched
    strict_certificates: bool
    # By UID: a late delete must not remove a replacement of the same name.
    _kept: dict[str, Kept] = field(default_factory=dict)
    _version: str = ""

    async def run(self) -> NoReturn:
        pause = FIRST_RETRY_SECONDS
        while True:
            started = time.monotonic()
            try:
                async with connect(self.strict_certificates) as api:
                    path = self.collection.format(self.namespace or api.namespace)
                    if not self._version:
                        await self._list(api, path)
                    await self._watch(api, path)
            except KubernetesError as error:
                self._version = ""
                if error.status != GONE:
                    self._report(str(error))
            except msgspec.DecodeError as error:
                self._version = ""
                self._report(f"The API server's answer cannot be read: {error}")
            if time.monotonic() - started > MAX_RETRY_SECONDS:
                pause = FIRST_RETRY_SECONDS
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, MAX_RETRY_SECONDS)

    async def _list(self, api: KubernetesApi, path: str) -> None:
        kept: dict[str, Kept] = {}
        query = {**self.query, "continue": ""}
        while True:
            page = msgspec.json.decode(await api.get(path, limit=PAGE_SIZE, **query), type=_Page)
            for item in page.items or ():
                if (value := self.keep(item)) is not None:
                    kept[_metadata(item).uid] = value
                await asyncio.sleep(0)
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        self._kept, self._version = kept, page.metadata.resource_version
        self.freshness.heard_at = time.monotonic()
        self.publish(list(kept.values()))

    async def _watch(self, api: KubernetesApi, path: str) -> None:
        seconds = random.randint(*WATCH_SECONDS)
        async with api.lines(
            path,
            seconds + WATCH_MARGIN_SECONDS,
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=self._version,
            timeoutSeconds=seconds,
            **self.query,
        ) as lines:
            self._report("")
            async for line in lines:
                self._apply(msgspec.json.decode(line, type=_Event))
                self.freshness.heard_at = time.monotonic()
                await asyncio.sleep(0)  # a burst of buffered lines must not hold the loop
        self.freshness.heard_at = time.monotonic()

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":  # this is how 410 usually comes, inside a 200
            raise msgspec.json.decode(event.object, type=ApiStatus).as_error()
        metadata = _metadata(event.object)
        self._version = metadata.resource_version
        if event.type == "BOOKMARK":
            return
        value = None if event.type == "DELETED" else self.keep(event.object)
        if value == self._kept.get(metadata.uid):
            return
        if value is None:
            del self._kept[metadata.uid]
        else:
            self._kept[metadata.uid] = value
        self.publish(list(self._kept.values()))

    def _report(self, problem: str) -> None:
        if problem == self.freshness.problem:
            return
        self.freshness.problem = problem
        if problem:
            log.warning("cannot watch Kubernetes; what is known stays", **self.log_fields, cause=problem)
        else:
            log.info("watching Kubernetes again", **self.log_fields)


def _metadata(item: Raw) -> Metadata:
    return msgspec.json.decode(item, type=Resource).metadata
