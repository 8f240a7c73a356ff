"""A request while it counts against a server, and the ways in which that ends."""

from dataclasses import dataclass
from enum import Enum

from extproc.routing.request import RoutingRequest


class Ending(Enum):
    """What the end of a request says about its server."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"  # a server error, or Envoy had to try another server
    REFUSED = "refused"  # an error that says nothing of the server, except that it did not cache the prompt
    UNKNOWN = "unknown"


@dataclass(eq=False, slots=True)
class OpenRequest:
    """One request on one server, whichever replica sent it. Compared by identity."""

    request: RoutingRequest
    server: str
    placed_at: float
    matched_blocks: int  # that the server had cached
    uncached_tokens: int
    tokens_ahead: float = 0  # of prefill, when it was placed
    has_started: bool = False  # it is a stream, and has had its first token
