"""What routing is told about a request."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from extproc.fleet.endpoint import Endpoint
from extproc.formats.volatile import without_volatile_bytes
from extproc.routing.prefix import FIRST_BLOCK_BYTES, NO_BLOCKS, Ending, Prefix, hash_prompt


@dataclass(slots=True, kw_only=True)
class RoutingRequest:
    """A request for one served model. It must not change once placed: load is released by its fields."""

    model: str = ""  # the served name
    is_adapter: bool = False
    # The prompt's raw JSON values in the order an engine lays them out: tools, system prompt, then the rest.
    # They are views of the request's body, so nothing may keep them once the request is placed.
    prompt: Sequence[memoryview] = ()
    cache_salt: bytes = b""
    prompt_tokens: int = 0  # estimated
    max_output_tokens: int | None = None
    stream: bool = False
    generates: bool = True  # False for requests that take no engine slot, such as GET /health
    body_bytes: int = 0
    tenant: str = ""
    priority: int = 0
    batch: bool = False
    is_prefilled: bool = False  # another server reads its prompt
    ranked_engines: Collection[str] = ()  # those that have ranks, and would obey one for this request
    pinned_to: Endpoint | None = None  # holds the stored response that this request names
    hashed_prompt: Prefix | None = None  # given only for another replica's request; read it with `prefix`

    def with_ranks(self, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """The caches and queues to choose among: in place of an endpoint, its ranks if it has any."""
        if not self.ranked_engines:
            return endpoints
        return [
            each
            for endpoint in endpoints
            for each in (endpoint.ranks if endpoint.engine in self.ranked_engines else ()) or (endpoint,)
        ]

    def prefix(self, earlier: Mapping[int, Ending] = {}) -> Prefix:
        """Hashes the prompt on first use, and lets go of its bytes. `earlier` matters only then."""
        if self.hashed_prompt is None:
            self.hashed_prompt = NO_BLOCKS
            if sum(map(len, self.prompt)) >= FIRST_BLOCK_BYTES:
                parts = without_volatile_bytes(self.prompt)
                self.hashed_prompt = hash_prompt(
                    parts, self.prompt_tokens, self.model, self.cache_salt, earlier
                )
            self.prompt = ()
            self.cache_salt = b""
        return self.hashed_prompt
