"""`/requests` on the admin listener: the recorder, of this replica and of the others."""

import asyncio
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.domain.broadcast import AskOthers
from extproc.domain.values import OpenState, Refusal
from extproc.exchange.outcomes import OutcomeBus
from extproc.fleet.catalog import Catalog
from extproc.tenants.directory import TenantDirectory
from extproc.usage.recorder import RecordedExchange, Recorder, RecordFilter
from extproc.usage.records import BODY_FIELDS, Record, to_record
from extproc.web.replies import json_page

DEFAULT_LIMIT = 100
# Valkey hangs up on a subscriber that falls 32 MiB behind.
MAX_ANSWER_BODY_CHARACTERS = 4_000_000


class Search(RecordFilter, frozen=True, kw_only=True):
    """The query of `/requests`."""

    limit: Annotated[int, Meta(ge=1, le=1000)] | None = None
    bodies: bool = True


class Question(Struct):
    """What one replica asks the others. Like `Answer`, its fields are the wire format."""

    search: Search
    clear: bool = False


class Answer(Struct):
    """One replica's records, or how many it cleared."""

    records: list[Record] = []
    cleared: int = 0


class RecorderApi:
    """Lists and clears the records of every replica."""

    def __init__(
        self,
        config: LiveConfig,
        catalog: Catalog,
        tenants: TenantDirectory,
        outcomes: OutcomeBus,
        recorder: Recorder,
        replica: str,
        ask_others: AskOthers,
    ) -> None:
        self._ask_others = ask_others
        self._config = config
        self._catalog = catalog
        self._tenants = tenants
        self._outcomes = outcomes
        self._recorder = recorder
        self._replica = replica

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/requests", self._get), web.delete("/requests", self._delete)]

    async def answer_replica(self, question: bytes) -> bytes:
        """Answers another replica, cutting the oldest bodies so that the answer fits a Valkey message."""
        answer = await self._answer(msgspec.json.decode(question, type=Question))
        room = MAX_ANSWER_BODY_CHARACTERS
        for record in reversed(answer.records):
            for field in record.keys() & BODY_FIELDS:
                if len(record[field]) > room:
                    record[field] = record[field][:room]
                    record["request_truncated" if field == "request" else "response_truncated"] = True
                room -= len(record[field])
        return msgspec.json.encode(answer)

    async def _get(self, request: web.Request) -> web.Response:
        search = _read_search(request)
        if search.is_model_only and not search.model:
            raise Refusal(
                400, "model_required", "Name a `model`, or search by `tenant`, `id`, `text` or `state`."
            )
        search = replace(search, tenant=self._tenants.id_of(search.tenant))
        answers, unreachable = await self._ask_all(Question(search))
        records = [record for answer in answers for record in answer.records]
        records = sorted(records, key=lambda record: record["timings"]["received_at"])[-self._limit(search) :]
        if search.is_model_only and not records:
            note = f" {len(unreachable)} of the replicas did not answer." if unreachable else ""
            raise Refusal(404, "no_records", f"There are no records of `{search.model[:100]}`.{note}")
        for record in records:
            record["tenant_name"] = self._tenants.name_of(record["tenant"])
        page = {
            "model": search.model or None,
            "count": len(records),
            "config": self._describe(search.model) if search.model else None,
            "records": records,
            "currency": self._config.current.currency,
            "unreachable_replicas": unreachable,
        }
        return json_page(page)

    async def _delete(self, request: web.Request) -> web.Response:
        search = _read_search(request)
        if not (search.model and search.is_model_only):
            raise Refusal(400, "model_required", "Name the `model` to clear, and no other filter.")
        answers, unreachable = await self._ask_all(Question(search, clear=True))
        deleted = sum(answer.cleared for answer in answers)
        return json_page({"model": search.model, "deleted": deleted, "unreachable_replicas": unreachable})

    async def _ask_all(self, question: Question) -> tuple[list[Answer], list[str]]:
        """Each replica's answer, and the names of those that gave none."""
        others = await self._ask_others(msgspec.json.encode(question))
        answers = [msgspec.json.decode(answer, type=Answer) for answer in others.values() if answer]
        return [await self._answer(question), *answers], [name for name in others if not others[name]]

    async def _answer(self, question: Question) -> Answer:
        search = question.search
        if question.clear:
            return Answer(cleared=self._recorder.clear(search.model))

        def show(found: list[tuple[RecordedExchange, OpenState | None]]) -> list[Record]:
            replica = {"replica": self._replica}
            return [to_record(entry, search.bodies, state) | replica for entry, state in found]

        entries = self._recorder.find(search, self._limit(search))
        found = [(entry, self._outcomes.state_of(entry.request.id)) for entry in entries]
        return Answer(await asyncio.to_thread(show, found))

    def _limit(self, search: Search) -> int:
        per_model = self._config.current.recorder.per_model
        return search.limit or (per_model if search.is_model_only else DEFAULT_LIMIT)

    def _describe(self, model: str) -> dict[str, Any]:
        config = self._config.current
        catalog = self._catalog
        expanded = catalog.expand(model)
        served = [target.full_name for target in expanded]
        servers = [
            {
                "endpoint": endpoint.address,
                "pool": endpoint.pool,
                "engine": endpoint.engine,
                "model": endpoint.models.get(name),
                "cache_tokens": endpoint.load and endpoint.load.cache_tokens,
            }
            for name in served
            for endpoint in catalog.serving(name)
        ]
        declared = [pool.name for pool in config.pools if not set(served).isdisjoint(pool.models)]
        pools = list(dict.fromkeys([server["pool"] for server in servers] + [*declared]))
        targets = [{"model": target.full_name, "weight": target.weight} for target in expanded]
        return {"pool": next(iter(pools), None), "pools": pools, "targets": targets, "servers": servers}


def _read_search(request: web.Request) -> Search:
    try:
        return msgspec.convert(dict(request.query), Search, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, "invalid_parameter", f"{error}.".replace("$.", "")) from None
