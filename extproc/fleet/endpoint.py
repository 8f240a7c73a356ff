"""One port of one model server, and what its probes last said."""

from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from extproc.fleet.progress import Progress

ModelCard = dict[str, Any]
# A decoder takes requests, and a prefiller only reads their prompts. An ordinary server is a decoder.
Role = Literal["decode", "prefill", "both"]

STALE_SECONDS = 5


class Member(Struct, frozen=True):
    """A ready server as discovery sees it."""

    uid: str  # the pod's UID; the address for a static endpoint
    address: str  # IP:PORT
    name: str
    cordoned: bool = False
    role: Role = "decode"
    has_helper: bool = False  # llm-d's proxy is in front of the engine, and calls prefillers itself


class RankLoad(Struct, frozen=True):
    """One data-parallel engine's part of a reading."""

    waiting: float
    running: float | None = None
    cache_use: float | None = None
    cache_tokens: int | None = None


class EngineLoad(Struct, frozen=True, kw_only=True):
    """One reading of an engine's /metrics. None means that the engine does not say."""

    read_at: float  # monotonic time at which the scrape began
    waiting: float | None = None
    running: float | None = None
    cache_use: float | None = None  # 0 to 1
    cache_tokens: int | None = None
    adapters: frozenset[str] = frozenset()  # LoRA adapters in use
    max_adapters: int | None = None
    asleep: bool = False  # it has put its weights away, and would hang on a request
    steps: float | None = None  # a counter that moves whenever the engine generates
    is_step_a_token: bool = False  # each step gives every running request a token
    expired_handles: float | None = None  # prefills whose blocks it let go before any decoder read them
    ranks: tuple[RankLoad, ...] = ()  # only if there are several, in the order of their numbers


@dataclass(eq=False, slots=True)
class Endpoint:
    """One port of one model server, as a member of one pool.

    It is compared by identity, and outlives its place in the fleet for as long as a request holds it.
    """

    key: str  # the same on every replica: pool, UID and address
    pool: str
    address: str
    name: str = ""
    cordoned: bool = False
    role: Role = "decode"
    has_helper: bool = False
    engine: str = ""  # vllm, sglang, llama.cpp or tensorrt-llm; empty if not recognised
    models: dict[str, ModelCard] = field(default_factory=dict)  # from /v1/models; adapters have a `parent`
    load: EngineLoad | None = None
    progress: Progress = field(default_factory=Progress)
    probed: bool = False  # the first probe has ended, well or badly
    is_reachable: bool | None = None  # whether the last probe could connect; None if that is unclear
    asleep: bool = False  # as it last said
    # One for each data-parallel engine behind the port, if there are several. Only routing's costs see them.
    ranks: tuple["Endpoint", ...] = ()
    rank: int | None = None  # set in those
    pod: "Endpoint | None" = field(default=None, repr=False)  # likewise: the endpoint that it is a rank of
    server: str = field(init=False)  # see server_of

    def __post_init__(self) -> None:
        self.server = server_of(self.key)

    @property
    def is_active(self) -> bool:
        return not (self.cordoned or self.asleep)

    @property
    def takes_requests(self) -> bool:
        return not (self.cordoned or self.asleep or self.role == "prefill")

    def set_load(self, load: EngineLoad | None) -> None:
        """Takes a reading, and gives each rank its part. Ranks outlast a failed probe."""
        self.load = load
        if load:
            self.progress.queue.note_reading(load.read_at, load.waiting or 0, load.running)
        if load and len(load.ranks) != len(self.ranks):
            self.ranks = tuple(
                Endpoint(of_rank(self.key, rank), self.pool, self.address, rank=rank, pod=self)
                for rank in range(len(load.ranks))
            )
        for at, each in enumerate(self.ranks):
            each.load = load and replace(load, ranks=(), **asdict(load.ranks[at]))

    def fresh_load(self, now: float) -> EngineLoad | None:
        """The last reading, unless it is stale. None means unknown, which is neither idle nor full."""
        load = self.load
        return load if load and now - load.read_at < STALE_SECONDS else None


def of_rank(name: str, rank: int | None) -> str:
    """The key or server of one rank of an endpoint, from the endpoint's own."""
    return name if rank is None else f"{name}#{rank}"


def without_rank(name: str) -> str:
    return name.partition("#")[0]


def server_of(endpoint_key: str) -> str:
    """An endpoint's key without its pool. A pod in two pools is two endpoints, but one server."""
    return endpoint_key.partition("/")[2]
