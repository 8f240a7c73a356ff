"""What routing is told about a request."""

from collections.abc import Sequence
from dataclasses import dataclass

from extproc.fleet.endpoint import Endpoint
from extproc.routing.prefix import Prefix, hash_prompt


@dataclass(slots=True, kw_only=True)
class RoutingRequest:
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
    pinned_to: Endpoint | None = None  # holds the stored response that this request names
    _prefix: Prefix | None = None

    def prefix(self) -> Prefix:
        """Hashes the prompt on first use, and lets go of its bytes."""
        if self._prefix is None:
            self._prefix = hash_prompt(self.prompt, self.prompt_tokens, self.model, self.cache_salt)
            self.prompt = ()
        return self._prefix
