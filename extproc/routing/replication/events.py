"""What replicas tell each other, as MessagePack. It holds hashes of prompts and never their text.

During a rolling update two releases talk, so tags and the order of fields are fixed. A field may be added
at the end, with a default. Any other change, a new event too, needs a new TOPIC. Nothing outside
this package uses these classes, so a change to a record in memory is never a change of protocol.
"""

from typing import Literal, Self

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from extproc.domain.values import Usage
from extproc.fleet.endpoint import EngineLoad
from extproc.routing.prefix import Ending, Prefix
from extproc.routing.request import RoutingRequest
from extproc.routing.stored_responses import ResponseOwner
from extproc.routing.verdict import Verdict

TOPIC = "routing.1"

# All the verdicts that release 1 knows.
BasicVerdict = Literal["succeeded", "failed", "refused", "unknown"]
_BASIC_VERDICTS: dict[Verdict, BasicVerdict] = {
    Verdict.SUCCEEDED: "succeeded",
    **dict.fromkeys((Verdict.FAILED, Verdict.BROKE, Verdict.UNAVAILABLE, Verdict.PASSED_OVER), "failed"),
    **dict.fromkeys((Verdict.BUSY, Verdict.SKIPPED, Verdict.REFUSED), "refused"),
}
_VERDICTS_BY_VALUE = {verdict.value: verdict for verdict in Verdict}


class _Event(Struct, frozen=True, array_like=True, gc=False):
    pass


class WirePrefix(Struct, frozen=True, array_like=True, gc=False):
    blocks: list[int] = []
    tokens_per_byte: float = 0
    ending: tuple[int, int, int] | None = None  # its offset, its digest and the blocks continued

    @classmethod
    def of(cls, prefix: Prefix) -> Self:
        ending = prefix.ending
        fields = (ending.offset, ending.digest, ending.continued_blocks) if ending else None
        return cls(prefix.blocks, prefix.tokens_per_byte, fields)

    def prefix(self) -> Prefix:
        return Prefix(self.blocks, self.tokens_per_byte, Ending(*self.ending) if self.ending else None)


class RequestOpened(_Event, frozen=True, tag="Placed"):
    id: int  # unique within its replica
    endpoint_key: str
    prefix: WirePrefix
    prompt_tokens: int
    model: str
    tenant: str
    is_adapter: bool
    stream: bool
    batch: bool
    is_prefilled: bool = False
    rank: int | None = None  # a replica that knows no ranks counts it against the pod

    @classmethod
    def of(cls, id: int, endpoint_key: str, request: RoutingRequest, rank: int | None = None) -> Self:
        return cls(
            id=id,
            endpoint_key=endpoint_key,
            prefix=WirePrefix.of(request.prefix()),
            prompt_tokens=request.prompt_tokens,
            model=request.model,
            tenant=request.tenant,
            is_adapter=request.is_adapter,
            stream=request.stream,
            batch=request.batch,
            is_prefilled=request.is_prefilled,
            rank=rank,
        )

    def request(self) -> RoutingRequest:
        return RoutingRequest(
            hashed_prompt=self.prefix.prefix(),
            prompt_tokens=self.prompt_tokens,
            model=self.model,
            tenant=self.tenant,
            is_adapter=self.is_adapter,
            stream=self.stream,
            batch=self.batch,
            is_prefilled=self.is_prefilled,
        )


class RequestStarted(_Event, frozen=True, tag="Started"):
    id: int


class RequestClosed(_Event, frozen=True, tag="Finished"):
    id: int
    basic_verdict: BasicVerdict = "unknown"
    seconds_per_token: float = 0  # 0 if not measured
    exact_verdict: str = ""  # a replica that does not know this one goes by the basic one
    tokens: tuple[int, int, int | None] | None = None  # input, output and cached, as the server counted

    @classmethod
    def of(cls, id: int, verdict: Verdict, seconds_per_token: float, usage: Usage | None) -> Self:
        tokens = (usage.input, usage.output, usage.cached_input) if usage else None
        return cls(id, _BASIC_VERDICTS.get(verdict, "unknown"), seconds_per_token, verdict.value, tokens)

    def usage(self) -> Usage | None:
        return Usage(*self.tokens) if self.tokens else None

    def verdict(self) -> Verdict:
        return _VERDICTS_BY_VALUE.get(self.exact_verdict) or _VERDICTS_BY_VALUE[self.basic_verdict]


class WireOwner(Struct, frozen=True, array_like=True, gc=False):
    tenant: str
    endpoint_key: str
    pool: str
    tokens: int = 0
    alias: str = ""

    @classmethod
    def of(cls, owner: ResponseOwner) -> Self:
        return cls(owner.tenant, owner.endpoint_key, owner.pool, owner.tokens, owner.alias)

    def owner(self) -> ResponseOwner:
        return ResponseOwner(self.tenant, self.endpoint_key, self.pool, self.tokens, self.alias)


class ResponsesStored(_Event, frozen=True, tag="Stored"):
    owners: dict[str, WireOwner]  # by response id


class WireRank(Struct, frozen=True, gc=False):
    waiting: float
    running: float | None = None
    cache_use: float | None = None
    cache_tokens: int | None = None


class WireLoad(Struct, frozen=True, kw_only=True):
    """An EngineLoad. It travels as a map, so here it is the names that are fixed."""

    read_at: float  # counted from the event, since replicas share no clock
    waiting: float | None = None
    running: float | None = None
    cache_use: float | None = None
    cache_tokens: int | None = None
    adapters: frozenset[str] = frozenset()
    max_adapters: int | None = None
    asleep: bool = False
    steps: float | None = None
    is_step_a_token: bool = False
    ranks: tuple[WireRank, ...] = ()
    expired_handles: float | None = None

    @classmethod
    def of(cls, load: EngineLoad, now: float) -> Self:
        return replace(msgspec.convert(load, cls, from_attributes=True), read_at=load.read_at - now)

    def load(self, now: float) -> EngineLoad:
        return replace(msgspec.convert(self, EngineLoad, from_attributes=True), read_at=self.read_at + now)


class LoadRead(_Event, frozen=True, tag="LoadRead"):
    endpoint_key: str
    engine: str
    load: WireLoad | None  # None if the probe failed
    is_reachable: bool | None = None


class ModelsRead(_Event, frozen=True, tag="ModelsRead"):
    endpoint_key: str
    models: bytes  # JSON, which is `null` if the probe failed


class SnapshotBegins(_Event, frozen=True, tag="SnapshotBegins"):
    open_ids: frozenset[int]
    seconds: float  # how far back it reaches


class BlocksCached(_Event, frozen=True, tag="Cached"):
    endpoint_key: str
    cache_tokens: int
    blocks: dict[int, int]  # tokens by block


class SnapshotEnds(_Event, frozen=True, tag="SnapshotEnds"):
    pass


Event = (
    RequestOpened
    | RequestStarted
    | RequestClosed
    | ResponsesStored
    | LoadRead
    | ModelsRead
    | SnapshotBegins
    | BlocksCached
    | SnapshotEnds
)


class Message(Struct, frozen=True, array_like=True):
    """What one replica publishes to all."""

    sender: str
    sequence: int
    uptime: float
    wants: dict[str, float]  # the replicas whose snapshot the sender needs, and how many seconds of it
    # Two lists of events, which only those who need them decode.
    events: Raw
    snapshot: Raw
