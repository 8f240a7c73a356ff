"""Whether a caller may make a request. Each check raises a Refusal."""

from extproc.config.schema import Config
from extproc.domain.values import Refusal
from extproc.fleet.catalog import Catalog
from extproc.formats.apis import Api
from extproc.formats.request import ParsedRequest, repeats_model
from extproc.tenants.principal import Principal


def check_path(config: Config, api: Api, path: str) -> None:
    """When enforcing, an unknown route is closed: it could make tokens that are never counted."""
    if api.kind != "unknown" or not config.enforcing:
        return
    for allowed in config.passthrough_paths:
        if path.startswith(allowed[:-1]) if allowed.endswith("*") else path == (allowed.rstrip("/") or "/"):
            return
    raise Refusal(404, "unknown_path", "This gateway does not serve that method and path.")


def check_model(catalog: Catalog, principal: Principal, api: Api, model: str, body: bytes | None) -> None:
    """The model exists, and the caller may use it. One that they may not use does not exist for them."""
    if principal.is_confined and api.kind not in ("models", "stored_response"):
        if not model or body is None:
            raise Refusal(400, "model_required", "The request must name a `model`.")
        if repeats_model(body):
            raise Refusal(400, "model_repeated", "The request names `model` more than once.")
        if not principal.may_use(model):
            raise no_such_model(model)
    if api.takes_json and model and not (catalog.knows(model) or catalog.serving(model)):
        raise no_such_model(model)


def check_fields(config: Config, api: Api, parsed: ParsedRequest) -> None:
    if parsed.chooses_id and api.operation == "responses" and config.identifies_tenants:
        message = "`request_id` could name another tenant's response, so this gateway does not take it."
        raise Refusal(400, "request_id_not_supported", message)
    if parsed.background and config.enforcing:
        message = "Background responses report no usage, so this gateway does not take them."
        raise Refusal(400, "background_not_supported", message)


def no_such_model(name: str) -> Refusal:
    message = f"The model `{name[:100]}` does not exist. GET /v1/models lists those that do."
    return Refusal(404, "model_not_found", message)


def unusable_body_mode(direction: str) -> Refusal:
    message = (
        f"Envoy's processing mode hides the {direction} body, so tenants and limits cannot be enforced. "
        "Set the request body to Buffered and the response body to Streamed."
    )
    return Refusal(500, "unusable_body_mode", message)
