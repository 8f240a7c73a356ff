"""Checks of the settings in force on a way that calls the sidecar."""

from collections.abc import Iterator

from extproc.config.schema import MIB, Config
from extproc.doctor.attachment import Way
from extproc.doctor.findings import Finding, problem
from extproc.doctor.objects import Json, dig, merged, namespace_of, resolve, seconds, size, title
from extproc.exchange.headers import DESTINATION, OWNED

DEFAULT_BREAKER = 1024
MIN_ROUTE_SECONDS = 60
MIN_MESSAGE_SECONDS = 2

_FILTER = "envoy.filters.http."
# Envoy Gateway's order of the filters around ours, with the setting that brings each in.
_FILTERS = {
    "cors": "cors",
    "ext_authz": "extAuth",
    "api_key_auth": "apiKeyAuth",
    "basic_auth": "basicAuth",
    "oauth2": "oidc",
    "jwt_authn": "jwt",
    "buffer": "requestBuffer",
    "lua": "lua",
    "ext_proc": "extProc",
    "wasm": "wasm",
    "rbac": "authorization",
}


def check_processor(way: Way, processor: Json, config: Config) -> Iterator[Finding]:
    subject, steers = way.subject("EnvoyExtensionPolicy"), _steers(processor, config)
    request, response = (dig(processor, f"processingMode.{side}.body") for side in ("request", "response"))
    shadows = processor.get("shadowMode")
    if request not in (("Streamed",) if shadows else ("Buffered", "FullDuplexStreamed")):
        text = "The sidecar does not get the request's body in time to read its model and prompt."
        yield problem(
            subject, text, f"Set processingMode.request.body: {'Streamed' if shadows else 'Buffered'}."
        )
    if response not in ("Streamed", "FullDuplexStreamed"):
        text = "The reply's body is not streamed through the sidecar, so it is held back or goes uncounted."
        yield problem(subject, text, "Set processingMode.response.body: Streamed.")
    if steers and "upstream.address" not in dig(processor, "processingMode.response.attributes", ()):
        text = "The sidecar cannot tell which pod answered, so it misses retries and ignored picks."
        yield problem(subject, text, "Set processingMode.response.attributes: [upstream.address].")

    timeout = processor.get("messageTimeout", "200ms")
    hold = config.admission.max_wait_seconds if steers else 0
    if not shadows and (seconds(timeout) <= hold or seconds(timeout) < MIN_MESSAGE_SECONDS):
        text = (
            f"The message timeout is {timeout}, so one longer stall, or wait in the queue, fails a request."
        )
        yield problem(subject, text, f"Set messageTimeout: {hold + 10:.0f}s.")
    if low := _low_breakers(dig(processor, "backendSettings.circuitBreaker", {}), "maxParallelRequests"):
        text = f"Past {DEFAULT_BREAKER:,} requests at most, the rest get 500 or bypass the sidecar."
        yield problem(subject, text, f"Set backendSettings.circuitBreaker: {low}.")
    if config.enforcing and (shadows or processor.get("failOpen")):
        text = "There are keys, limits or prices, but requests pass unchecked while the sidecar is down."
        yield problem(subject, text, "Set failOpen: false, and no shadowMode.")


def check_backend(way: Way, processor: Json, config: Config) -> Iterator[Finding]:
    way.require("BackendTrafficPolicy")
    subject, spec = way.subject("BackendTrafficPolicy"), way.settings("BackendTrafficPolicy")
    on_rule = dig(way.rule, "timeouts.backendRequest") or dig(way.rule, "timeouts.request")
    timeout = on_rule or dig(spec, "timeout.http.requestTimeout", "15s")
    if 0 < seconds(timeout) < MIN_ROUTE_SECONDS:
        text = f"Its timeout of {timeout} cuts a live stream."
        yield problem(title(way.route), text, "Set timeouts: {request: 0s} on its rules.")
    if processor.get("shadowMode"):
        return
    buffer = dig(spec, "requestBuffer.limit", "32Ki")
    if size(buffer) < min(MIB, config.requests.max_body_bytes):
        text = f"A request over {buffer} gets 413."
        yield problem(subject, text, f"Set requestBuffer.limit: {config.requests.max_body_bytes}.")
    if low := _low_breakers(spec.get("circuitBreaker", {}), "maxConnections", "maxParallelRequests"):
        text = f"Past {DEFAULT_BREAKER:,} requests at most to a pool, the rest get 503."
        yield problem(subject, text, f"Set circuitBreaker: {low}.")
    if not _steers(processor, config):
        return
    sources = dig(spec, "loadBalancer.endpointOverride.extractFrom", ())
    if DESTINATION not in (source.get("header", "").lower() for source in sources):
        override = f"{{extractFrom: [{{header: {DESTINATION}}}]}}"
        fix = f"Set loadBalancer: {{type: LeastRequest, endpointOverride: {override}}}."
        yield problem(subject, "There is no endpoint override, so Envoy ignores the sidecar's picks.", fix)
    if config.routing.fallbacks and not ("retry" in spec or "retry" in way.rule):
        fix = "Set retry: {numRetries: 2, retryOn: {triggers: [connect-failure, reset-before-request]}}."
        yield problem(subject, "There is no retry policy, so Envoy never tries a pick's fallbacks.", fix)


def check_client_headers(way: Way, _processor: Json, config: Config) -> Iterator[Finding]:
    way.snapshot.within("ClientTrafficPolicy", namespace_of(way.gateway))
    early = dig(way.settings("ClientTrafficPolicy"), "headers.earlyRequestHeaders", {})
    closed = [*early.get("remove", ()), *(each["name"] for each in early.get("set", ()))]
    ours = {name.lower() for name in (*OWNED, config.tenant_header) if name}
    if names := ", ".join(sorted(ours - {name.lower() for name in closed})):
        yield problem(
            way.subject("ClientTrafficPolicy"),
            f"A client can set {names}, and so may choose its own pod or tenant.",
            f"Add [{names}] to headers.earlyRequestHeaders.remove.",
        )


def check_authorisation(way: Way, processor: Json, config: Config) -> Iterator[Finding]:
    way.require("SecurityPolicy")
    if not (_steers(processor, config) and way.settings("SecurityPolicy").get("authorization")):
        return
    kinds = ("SecurityPolicy", "BackendTrafficPolicy", "EnvoyExtensionPolicy")
    settings = {key for kind in kinds for key in way.settings(kind)}
    order = [_FILTER + name for name, setting in _FILTERS.items() if setting in settings]
    for move in _proxy_settings(way).get("filterOrder", ()):
        name, anchor = move["name"], move.get("before") or move.get("after")
        if name in order and anchor in order and name != anchor:
            order.remove(name)
            order.insert(order.index(anchor) + ("after" in move), name)
    if order.index(f"{_FILTER}rbac") > order.index(f"{_FILTER}ext_proc"):
        yield problem(
            way.subject("SecurityPolicy"),
            "Its authorization runs after the sidecar, so a denied client can list models and use up limits.",
            "In the Gateway's EnvoyProxy, set "
            f"filterOrder: [{{name: {_FILTER}rbac, before: {_FILTER}ext_proc}}].",
        )


def _steers(processor: Json, config: Config) -> bool:
    return not (config.meter_only or processor.get("shadowMode"))


def _low_breakers(breaker: Json, *names: str) -> str:
    """The settings that would raise them."""
    low = [name for name in names if breaker.get(name, DEFAULT_BREAKER) <= DEFAULT_BREAKER]
    return "{" + ", ".join(f"{name}: 16384" for name in (*names, "maxPendingRequests")) + "}" if low else ""


def _proxy_settings(way: Way) -> Json:
    """The Gateway's EnvoyProxy, else its class's, or both if the first merges."""

    def spec_of(reference: Json | None) -> Json:
        found = reference and way.snapshot.find("EnvoyProxy", *resolve(reference, way.gateway))
        return dict(dig(found, "spec", {}))

    own = spec_of(dig(way.gateway, "spec.infrastructure.parametersRef"))
    if own and "mergeType" not in own:
        return own
    gateway_class = way.snapshot.find("GatewayClass", "", way.gateway["spec"]["gatewayClassName"])
    return dict(merged(spec_of(dig(gateway_class, "spec.parametersRef")), own))
