"""Where a request may go."""

from collections.abc import Mapping

from msgspec import Struct

from extproc.fleet.endpoint import Endpoint


class RouteTarget(Struct, frozen=True):
    """One served model that could answer the request."""

    model: str  # the served name; empty if the request names no model
    pools: frozenset[str]  # those known to serve it, whether or not they have pods now
    api_keys: Mapping[str, str]  # by pool: what its servers want in place of the client's credentials


class Route(Struct, frozen=True):
    """Fixed when the request is resolved. Which endpoints serve a target is looked up at each use."""

    targets: tuple[RouteTarget, ...]  # in the order in which they are tried
    pinned_to: Endpoint | None = None  # holds the stored response that the request names
