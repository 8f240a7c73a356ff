"""Checks of what browsers, proxies and tools need of a Gateway, and of what an open gateway lets them do."""

from collections.abc import Iterator

from extproc.config.schema import Config
from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, problem, warning
from extproc.doctor.objects import Installation, dig, namespace_of, title
from extproc.doctor.routes import match_ranks, share_a_port
from extproc.envoy.requirements import COPIED_REQUEST_ID, WEBSOCKET_PATH
from extproc.exchange.checks import is_open

# One of vLLM's and one of SGLang's.
_ADMIN_PATHS = ("/reset_prefix_cache", "/update_weights_from_disk")


def check_admin_routes(installation: Installation) -> Iterator[Finding]:
    """An open gateway is a choice, and is only pointed out. One that enforces should keep these out."""
    subject = title(installation.deployment)
    config = installation.config
    paths = " and ".join(path for path in _ADMIN_PATHS if is_open(config, path))
    if not config.enforcing:
        text = f"It is not enforcing, so any client can call a pod's {paths}."
        yield warning(subject, text, "Set auth: keys, unless you trust all who can reach it.")
    elif paths:
        yield problem(subject, f"Every tenant can call a pod's {paths}.", "Narrow passthroughPaths.")


def check_cors(binding: RouteBinding, config: Config) -> Iterator[Finding]:
    """Envoy applies CORS, so the config's origins do nothing unless a policy has them too."""
    if not config.cors.origins:
        return
    binding.require("SecurityPolicy")
    allowed = dig(binding.settings("SecurityPolicy"), "cors.allowOrigins", ())
    missing = ", ".join(origin for origin in config.cors.origins if origin not in allowed)
    if missing and "*" not in allowed:
        text = f"Pages of {missing} cannot call the gateway, though its `cors.origins` has them."
        fix = 'Add them to cors.allowOrigins, with allowHeaders: ["*"] and allowMethods: [GET, POST, DELETE].'
        yield problem(binding.subject("SecurityPolicy"), text, fix)


def check_listener(binding: RouteBinding) -> Iterator[Finding]:
    """Points out what a ClientTrafficPolicy of the user's own leaves out. Most clients do without it."""
    binding.snapshot.within("ClientTrafficPolicy", namespace_of(binding.gateway))
    subject = binding.subject("ClientTrafficPolicy")
    settings = binding.settings("ClientTrafficPolicy")
    if dig(settings, "http1.http10") is None:
        yield warning(subject, "It refuses HTTP/1.0, which nginx sends by default.", "Set http1.http10: {}.")
    if dig(settings, "headers.withUnderscoresAction", "RejectRequest") == "RejectRequest":
        text = "A request gets 400 if a header's name has an underscore."
        yield warning(subject, text, "Set headers.withUnderscoresAction: DropHeader.")
    added = dig(settings, "headers.earlyRequestHeaders.addIfAbsent", ())
    name, value = COPIED_REQUEST_ID
    if name not in (header["name"].lower() for header in added):
        text = f"A client's x-request-id may be lost, since nothing copies it to {name}."
        fix = f'Add {{name: {name}, value: "{value}"}} to headers.earlyRequestHeaders.addIfAbsent.'
        yield warning(subject, text, fix)


def check_websocket_route(
    binding: RouteBinding, others: list[RouteBinding], installation: Installation
) -> Iterator[Finding]:
    """Where Envoy would refuse Codex's WebSocket, a rule to the sidecar's API port must take it first."""
    binding.require("BackendTrafficPolicy")
    path = installation.config.path_prefix + WEBSOCKET_PATH
    own_ranks = match_ranks(binding, path, "GET")
    if not own_ranks or _takes_websockets(binding):
        return
    answering = [
        other
        for other in others
        if share_a_port(binding, other)
        and other.hostnames & binding.hostnames
        and any(rank > max(own_ranks) for rank in match_ranks(other, path, "GET"))
        and any(installation.is_named_by(ref, other.route) for ref in other.rule.get("backendRefs", ()))
    ]
    text = f"A WebSocket to {path} gets 403, and Codex turns to HTTP at once only on 426."
    if not answering:
        fix = "Route it to the sidecar's API port (the chart's batchRoute.enabled)."
        yield warning(title(binding.gateway), text, fix)
    elif not any(map(_takes_websockets, answering)):
        fix = f"Keep requestBuffer off {title(answering[0].route)}, and websocket in any httpUpgrade."
        yield warning(answering[0].subject("BackendTrafficPolicy"), text, fix)


def _takes_websockets(binding: RouteBinding) -> bool:
    settings = binding.settings("BackendTrafficPolicy")
    if upgrades := settings.get("httpUpgrade"):
        return any(upgrade["type"] == "websocket" for upgrade in upgrades)
    return "requestBuffer" not in settings
