"""Keeps recent exchanges in memory. It only files values; `records.py` does the work when someone reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.config.schema import Config
from extproc.domain.values import Body, Outcome, Request
from extproc.fleet.catalog import Catalog
from extproc.formats.excerpts import without_credentials, without_media
from extproc.usage.holdings import Holdings

# What a record without bodies counts against the byte budget.
RECORD_BYTES = 4096

State = Literal["all", "open", "finished", "failed"]


class RecordFilter(Struct, frozen=True, kw_only=True):
    """Which recorded exchanges are wanted. An empty field matches all."""

    model: str = ""  # an alias stands for its targets
    tenant: str = ""
    id: str = ""  # ours, or the client's x-request-id
    text: str = ""  # part of any name, id or error, in any case
    state: State | None = None

    @property
    def is_model_only(self) -> bool:
        return not (self.tenant or self.id or self.text or self.state)


class Excerpt(Body, frozen=True):
    """What is kept of a body. It notes a cut itself, since hiding a credential also changes the length."""

    is_cut: bool = False


@dataclass(slots=True)
class RecordedExchange:
    """One request as the recorder keeps it. It has no outcome while it is open."""

    request: Request
    model: str
    prompt: Excerpt | None = None
    reply: Excerpt | None = None
    outcome: Outcome | None = None

    @property
    def size(self) -> int:
        prompt_bytes = len(self.prompt.data) if self.prompt else 0
        reply_bytes = len(self.reply.data) if self.reply else 0
        return RECORD_BYTES + prompt_bytes + reply_bytes

    @property
    def searched_text(self) -> str:
        request = self.request
        words = [request.id, request.client_request_id, request.tenant, request.model, self.model]
        if outcome := self.outcome:
            pod = outcome.pod_names.get(outcome.endpoint, "")
            words += [outcome.error_type, outcome.error_code, outcome.pool, outcome.endpoint, pod]
        return "\n".join(words).casefold()


class Recorder:
    """Keeps the open requests, the last few of each model and the last failures, within a byte budget.

    An entry lives while it is open, or is in its model's ring or among the failures. When the failures or the
    budget are full, the tenant that holds most gives up its oldest.
    """

    def __init__(self, config: LiveConfig, catalog: Catalog) -> None:
        self._catalog = catalog
        self._config = config
        self._previous = config.current
        self._entries: dict[str, RecordedExchange] = {}
        # Open requests with no body to keep. Most settle unseen, so they get an entry only when one looks.
        self._unfiled: dict[str, Request] = {}
        self._rings: dict[str, dict[str, None]] = {}
        self._failures = Holdings()
        self._bytes = Holdings()
        self._open_size = 0
        config.subscribe(self._on_reload)

    @property
    def size(self) -> int:
        return self._bytes.total

    def start(self, request: Request, body: bytes | None) -> None:
        if body:
            self._file_open(request, body)
        else:
            self._unfiled[request.id] = request

    def settle(self, outcome: Outcome) -> None:
        config = self._config.current
        key = outcome.request.id
        started = None if self._unfiled.pop(key, None) else self._remove_entry(key)
        entry = RecordedExchange(
            outcome.request, outcome.model, started.prompt if started else None, None, outcome
        )
        if outcome.reply or outcome.prompt:  # `log.text` alone also sets these
            entry.outcome = replace(outcome, prompt=None, reply=None)
            if outcome.reply and config.record_bodies:
                entry.reply = self._excerpt(outcome.reply, config.recorder.max_bytes)
        self._add(entry)
        if outcome.result != "ok":
            self._failures.add(key, outcome.request.tenant)
        if outcome.error_code != "model_not_found":  # a made-up name gets no ring
            self._rings.setdefault(entry.model, {})[key] = None
            self._trim_ring(self._rings[entry.model])
        self._trim_failures()
        self._keep_to_budget()

    def find(self, query: RecordFilter, limit: int) -> list[RecordedExchange]:
        """The newest entries that match, oldest first."""
        found = sorted(filter(self._matcher(query), self._all_entries()), key=_arrival)
        return found[-limit:] if limit else []

    def clear(self, model: str) -> int:
        return self._remove_all(self._matcher(RecordFilter(model=model, state="all")))

    def _file_open(self, request: Request, body: bytes | None) -> None:
        settings = self._config.current.recorder
        if settings.per_model or settings.failures:
            # Open requests get half of the budget, so that a burst cannot push out every finished one.
            room = max(0, settings.max_bytes // 2 - self._open_size)
            prompt = self._excerpt(Body(body, len(body)), room) if body else None
            self._add(RecordedExchange(request, request.served_model, prompt))
            self._keep_to_budget()

    def _all_entries(self) -> Iterable[RecordedExchange]:
        for request in self._unfiled.values():
            self._file_open(request, None)
        self._unfiled.clear()
        return self._entries.values()

    def _matcher(self, query: RecordFilter) -> Callable[[RecordedExchange], bool]:
        models = [target.full_name for target in self._catalog.expand(query.model)]
        text = query.text.casefold()

        def matches(entry: RecordedExchange) -> bool:
            request = entry.request
            outcome = entry.outcome
            match query.state:
                case "open" | "finished":
                    in_state = (outcome is None) == (query.state == "open")
                case "failed":
                    in_state = outcome is not None and outcome.result != "ok"
                case _:
                    in_ring = outcome is None or request.id in self._rings.get(entry.model, ())
                    in_state = in_ring or not query.is_model_only
            return (
                in_state
                and (not query.model or entry.model in models or request.model == query.model)
                and query.tenant in ("", request.tenant)
                and query.id in ("", request.id, request.client_request_id)
                and (not text or text in entry.searched_text)
            )

        return matches

    def _excerpt(self, body: Body, room: int) -> Excerpt:
        settings = self._config.current.recorder
        limit = min(room, settings.max_body_bytes, settings.max_bytes // 4)
        start = body.data if len(body.data) <= limit else without_media(body.data, limit)
        safe = without_credentials(start)
        return Excerpt(
            safe[:limit], body.size, body.is_event_stream, len(start) < body.size or len(safe) > limit
        )

    def _add(self, entry: RecordedExchange) -> None:
        self._entries[entry.request.id] = entry
        self._bytes.add(entry.request.id, entry.request.tenant, entry.size)
        if entry.outcome is None:
            self._open_size += entry.size

    def _trim_ring(self, ring: dict[str, None]) -> None:
        while len(ring) > self._config.current.recorder.per_model:
            key = next(iter(ring))
            del ring[key]
            self._remove_unless_held(key)

    def _trim_failures(self) -> None:
        while self._failures.total > self._config.current.recorder.failures:
            key = self._failures.first_to_go()
            self._failures.discard(key)
            self._remove_unless_held(key)

    def _remove_unless_held(self, key: str) -> None:
        if key not in self._failures and key not in self._rings.get(self._entries[key].model, ()):
            self._remove_entry(key)

    def _keep_to_budget(self) -> None:
        while self._bytes.total > self._config.current.recorder.max_bytes:
            self._remove_entry(self._bytes.first_to_go())

    def _remove_entry(self, key: str) -> RecordedExchange | None:
        if entry := self._entries.pop(key, None):
            if entry.outcome is None:
                self._open_size -= entry.size
            self._bytes.discard(key)
            self._failures.discard(key)
            ring = self._rings.get(entry.model, {})
            ring.pop(key, None)
            if not ring:
                self._rings.pop(entry.model, None)
        return entry

    def _remove_all(self, matches: Callable[[RecordedExchange], bool]) -> int:
        keys = [entry.request.id for entry in self._all_entries() if matches(entry)]
        for key in keys:
            self._remove_entry(key)
        return len(keys)

    def _on_reload(self) -> None:
        """Drops what the new config has no place for: removed models and pools, and unwanted bodies."""
        old = self._previous
        new = self._config.current
        self._previous = new
        models = _declared_models(old) - _declared_models(new)
        pools = {pool.name for pool in old.pools} - {pool.name for pool in new.pools}
        self._remove_all(
            lambda entry: (
                not models.isdisjoint((entry.model, entry.request.model))
                or (entry.outcome is not None and entry.outcome.pool in pools)
                or (not new.record_bodies and bool(entry.prompt or entry.reply))
            )
        )
        for ring in list(self._rings.values()):
            self._trim_ring(ring)
        self._trim_failures()
        self._keep_to_budget()


def _declared_models(config: Config) -> set[str]:
    return {*config.aliases, *(model for pool in config.pools for model in pool.models)}


def _arrival(entry: RecordedExchange) -> float:
    return entry.request.received_at
