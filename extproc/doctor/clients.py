"""Checks of what browsers, proxies and tools need of a Gateway, and of what an open gateway lets them do."""

from collections.abc import Iterator

from extproc.config.schema import Config
from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, problem, warning
from extproc.doctor.objects import Installation, dig, namespace_of, title
from extproc.envoy.requirements import COPIED_REQUEST_ID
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
