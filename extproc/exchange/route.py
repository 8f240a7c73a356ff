"""Where a request may go."""

from collections.abc import Mapping

from msgspec import Struct

from extproc.config.upstreams import Provider
from extproc.fleet.endpoint import Endpoint
from extproc.routing.stored_responses import ResponseOwner


class RouteTarget(Struct, frozen=True):
    """One served model that could answer the request: in our pools, or at a provider."""

    model: str  # its name in prices, limits and records; empty if the request names no model
    pools: frozenset[str] = frozenset()  # those known to serve it, whether or not they have pods now
    api_keys: Mapping[str, str] = {}  # by pool: what its servers want in place of the client's credentials
    provider: Provider | None = None  # which has its own key. `model` is then PROVIDER/MODEL
    is_fallback: bool = False

    @property
    def upstream_model(self) -> str:
        """The name that its server knows."""
        return self.model.removeprefix(f"{self.provider.name}/") if self.provider else self.model


class Route(Struct, frozen=True):
    """Fixed when the request is resolved. Which endpoints serve a target is looked up at each use."""

    targets: tuple[RouteTarget, ...]  # in the order in which they are tried; never empty
    pinned_to: Endpoint | None = None  # holds the stored response that the request names
    fallback_after_seconds: float | None = None  # the longest wait for a full target while another has room
    stored_response: ResponseOwner | None = None  # of the response that the request reads or continues
