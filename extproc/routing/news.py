"""What replicas tell each other, as MessagePack. It holds hashes of prompts and never their text.

During a rolling update two releases talk. A field may be added at the end, with a default; any other change
needs a new TOPIC.
"""

from typing import Literal

from msgspec import Raw, Struct

from extproc.fleet.endpoint import EngineLoad
from extproc.routing.prefix import Prefix
from extproc.routing.stored_responses import ResponseOwner

TOPIC = "routing.1"

# `refused` is an error that says nothing of the endpoint, but means that it did not cache the prompt.
Verdict = Literal["succeeded", "failed", "refused", "unknown"]


class _Event(Struct, frozen=True, array_like=True, tag=True, gc=False):
    pass


class Placed(_Event, frozen=True):
    id: int  # unique within its replica
    endpoint_key: str
    prefix: Prefix
    prompt_tokens: int
    model: str
    tenant: str
    is_adapter: bool
    stream: bool
    batch: bool


class Started(_Event, frozen=True):
    id: int


class Finished(_Event, frozen=True):
    id: int
    verdict: Verdict = "unknown"
    seconds_per_token: float = 0  # 0 if not measured


class Stored(_Event, frozen=True):
    homes: dict[str, ResponseOwner]  # by response id


class LoadRead(_Event, frozen=True):
    endpoint_key: str
    engine: str
    load: EngineLoad | None  # its `read_at` counts from the event, since replicas share no clock


class ModelsRead(_Event, frozen=True):
    endpoint_key: str
    models: bytes  # JSON, which is `null` if the probe failed


class SnapshotBegins(_Event, frozen=True):
    open_ids: frozenset[int]
    seconds: float  # how far back it reaches


class Cached(_Event, frozen=True):
    endpoint_key: str
    cache_tokens: int
    blocks: dict[int, int]


class SnapshotEnds(_Event, frozen=True):
    pass


Event = Placed | Started | Finished | Stored | LoadRead | ModelsRead | SnapshotBegins | Cached | SnapshotEnds


class Message(Struct, frozen=True, array_like=True):
    sender: str
    sequence: int
    uptime: float
    wants: dict[str, float]  # the replicas whose snapshot the sender needs, and how many seconds of it
    # Two lists of events, which only those who need them decode.
    events: Raw
    snapshot: Raw
