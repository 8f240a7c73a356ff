"""Whether a tenant may make a request, and which endpoints may serve it."""

from collections.abc import Collection, Sequence

import msgspec

from extproc.config.schema import Config
from extproc.domain.address import split_address
from extproc.domain.values import Refusal
from extproc.exchange.gateway import Gateway
from extproc.fleet.endpoint import Endpoint
from extproc.formats.apis import Api
from extproc.formats.request import ParsedRequest, repeats_model


def check_path(config: Config, api: Api, path: str) -> None:
    """An unknown route could make tokens that are never counted."""
    if api.kind != "unknown" or not config.enforcing:
        return
    for allowed in config.passthrough_paths:
        if path.startswith(allowed[:-1]) if allowed.endswith("*") else path == (allowed.rstrip("/") or "/"):
            return
    raise Refusal(404, "unknown_path", "This gateway does not serve that method and path.")


def check_ask(gateway: Gateway, tenant: str, api: Api, ask: ParsedRequest, body: bytes | None) -> None:
    config = gateway.config.current
    allowed = config.rules_for(tenant).models
    if allowed is not None and api.kind not in ("models", "stored_response"):
        if not ask.model or body is None:
            raise Refusal(400, "model_required", "The request must name a `model`.")
        if repeats_model(body):
            raise Refusal(400, "model_repeated", "The request names `model` more than once.")
        if ask.model not in allowed:
            raise _no_such_model(ask.model)
    catalog = gateway.catalog
    if api.takes_json and ask.model and not (catalog.knows(ask.model) or catalog.serving(ask.model)):
        raise _no_such_model(ask.model)
    if ask.chooses_id and api.operation == "responses" and config.identifies_tenants:
        message = "`request_id` could name another tenant's response, so this gateway does not take it."
        raise Refusal(400, "request_id_not_supported", message)
    if ask.background and config.enforcing:
        message = "Background responses report no usage, so this gateway does not take them."
        raise Refusal(400, "background_not_supported", message)


def find_home(gateway: Gateway, tenant: str, response_id: str) -> Endpoint | None:
    """The endpoint that stores a response, if it is still there. Another tenant's does not exist."""
    home = gateway.router.responses.find(response_id)
    if gateway.config.current.identifies_tenants and (home is None or home.tenant != tenant):
        raise Refusal(404, "response_not_found", f"The response `{response_id[:100]}` does not exist.")
    return gateway.fleet.pools.get(home.pool, {}).get(home.endpoint_key) if home else None


def candidates(
    gateway: Gateway, api: Api, model: str, subset: Collection[str] | None, home: Endpoint | None
) -> Sequence[Endpoint]:
    """`subset` is Envoy's hint: addresses, with or without a port, outside which we must not pick."""
    catalog = gateway.catalog
    if model and (api.takes_json or catalog.serving(model)):
        endpoints = catalog.serving(model)
    elif subset is None:
        endpoints = catalog.any_endpoints()
    else:
        endpoints = [endpoint for endpoint in gateway.fleet.endpoints if not endpoint.cordoned]
    # Cordoned or not, only the home has the conversation.
    if home is not None and (not model or not home.models or model in home.models):
        endpoints = [home] if subset is None or _is_in(subset, home) else endpoints
    return endpoints if subset is None else [each for each in endpoints if _is_in(subset, each)]


def list_models(gateway: Gateway, tenant: str, model_id: str) -> bytes:
    allowed = gateway.config.current.rules_for(tenant).models
    cards = {
        name: card for name, card in gateway.catalog.cards().items() if allowed is None or name in allowed
    }
    if not model_id:
        return msgspec.json.encode({"object": "list", "data": list(cards.values())})
    if model_id not in cards:
        raise _no_such_model(model_id)
    return msgspec.json.encode(cards[model_id])


def unusable_body_mode(direction: str) -> Refusal:
    message = (
        f"Envoy's processing mode hides the {direction} body, so tenants and limits cannot be enforced. "
        "Set the request body to Buffered and the response body to Streamed."
    )
    return Refusal(500, "unusable_body_mode", message)


def _is_in(subset: Collection[str], endpoint: Endpoint) -> bool:
    return endpoint.address in subset or split_address(endpoint.address)[0] in subset


def _no_such_model(name: str) -> Refusal:
    message = f"The model `{name[:100]}` does not exist. GET /v1/models lists those that do."
    return Refusal(404, "model_not_found", message)
