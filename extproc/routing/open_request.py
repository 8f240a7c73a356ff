"""A request while it counts against a server."""

from dataclasses import dataclass

from extproc.routing.request import RoutingRequest


@dataclass(eq=False, slots=True)
class OpenRequest:
    """One request on one server, whichever replica sent it. Compared by identity."""

    request: RoutingRequest
    server: str
    placed_at: float
    matched_blocks: int  # that the server had cached
    uncached_tokens: int
    tokens_ahead: float = 0  # of prefill, when it was placed
    rank: int | None = None  # if `server` is a data-parallel rank
    on_pod: "OpenRequest | None" = None  # then the same request, as the pod's own counts and health see it
    has_started: bool = False  # it is a stream, and has had its first token
