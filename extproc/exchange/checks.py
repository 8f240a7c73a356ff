"""Whether a caller may make a request. Each check raises a Refusal."""

from extproc.config.schema import Config
from extproc.domain.values import Refusal
from extproc.fleet.catalog import Catalog
from extproc.formats.apis import Api
from extproc.formats.form_request import repeats_model_part
from extproc.formats.forms import InvalidForm
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.request import ParsedRequest, repeats_model
from extproc.tenants.principal import Principal


def is_open(config: Config, path: str) -> bool:
    """Whether a request that may go uncounted is let through on this path."""
    return not config.enforcing or any(
        path.startswith(allowed[:-1]) if allowed.endswith("*") else path == (allowed.rstrip("/") or "/")
        for allowed in config.passthrough_paths
    )


def check_path(config: Config, api: Api, path: str) -> None:
    """When enforcing, a route is closed if it could make something that is never counted."""
    if not api.may_go_uncounted or is_open(config, path):
        return
    if api.kind == "unmetered":
        message = "This route's work cannot be counted, so it is closed unless `passthroughPaths` has it."
        raise Refusal(404, "unknown_path", message)
    raise Refusal(404, "unknown_path", "This gateway does not serve that method and path.")


def is_served(catalog: Catalog, model: str) -> bool:
    return catalog.knows(model) or bool(catalog.serving(model))


def check_model(
    catalog: Catalog, principal: Principal, api: Api, parsed: ParsedRequest, body: bytes | None
) -> None:
    """The model exists, and the caller may use it. One that they may not use does not exist for them."""
    model = parsed.model
    if principal.is_confined and api.kind not in ("models", "stored_response"):
        if not model or body is None:
            raise Refusal(400, "model_required", "The request must name a `model`.")
        if repeats_model_part(parsed) if parsed.form_parts else repeats_model(body):
            raise Refusal(400, "model_repeated", "The request names `model` more than once.")
        if not principal.may_use(catalog.listed_name(model)):
            raise no_such_model(model)
    if api.names_model and model and not is_served(catalog, model):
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


def unreadable_body(error: InvalidJson | InvalidForm, content_encoding: str = "") -> Refusal:
    if content_encoding not in ("", "identity"):
        message = f"The request body is encoded as `{content_encoding[:32]}`. Send it uncompressed."
        return Refusal(415, "unsupported_content_encoding", message, {"accept-encoding": "identity"})
    if isinstance(error, InvalidForm):
        return Refusal(400, "invalid_form", f"The request body is not a valid form: {error}.")
    return Refusal(400, "invalid_json", f"The request body is not valid JSON: {error}.")


def unusable_body_mode(direction: str) -> Refusal:
    message = (
        f"Envoy's processing mode hides the {direction} body, so tenants and limits cannot be enforced. "
        "Set the request body to Buffered and the response body to Streamed."
    )
    return Refusal(500, "unusable_body_mode", message)
