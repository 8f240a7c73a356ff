"""Checks of the policies in force on a route that calls the sidecar, against what the sidecar requires."""

from collections.abc import Iterable, Iterator

from extproc.config.schema import Config
from extproc.config.tuning import MIB
from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, not_checked, problem, warning
from extproc.doctor.objects import (
    Installation,
    Json,
    dig,
    merged,
    namespace_of,
    resolve,
    seconds,
    size,
    title,
)
from extproc.envoy.requirements import EnvoyRequirements, UpstreamRequirements
from extproc.exchange.headers import DESTINATION

DEFAULT_BREAKER = 1024
MIN_ROUTE_SECONDS = 60
MIN_MESSAGE_SECONDS = 2

_BACKEND = "BackendTrafficPolicy"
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


def check_processor(binding: RouteBinding, processor: Json, config: Config) -> Iterator[Finding]:
    """Checks the sidecar's extProc entry: what Envoy sends it, and how long and for how many it waits."""
    required = EnvoyRequirements.from_config(config)
    subject = binding.subject("EnvoyExtensionPolicy")
    steers = _steers(processor, config)
    shadows = processor.get("shadowMode")
    usable_modes = ("Streamed",) if shadows else ("Buffered", "FullDuplexStreamed")
    if dig(processor, "processingMode.request.body") not in usable_modes:
        text = "The sidecar does not get the request's body in time to read its model and prompt."
        yield problem(subject, text, f"Set processingMode.request.body: {usable_modes[0]}.")
    if dig(processor, "processingMode.response.body") not in ("Streamed", "FullDuplexStreamed"):
        text = "The reply's body is not streamed through the sidecar, so it is held back or goes uncounted."
        yield problem(subject, text, "Set processingMode.response.body: Streamed.")
    if steers and "upstream.address" not in dig(processor, "processingMode.response.attributes", ()):
        text = "The sidecar cannot tell which pod answered, so it misses retries and ignored picks."
        fix = f"Set processingMode.response.attributes: {_listed(required.response_attributes)}."
        yield problem(subject, text, fix)

    timeout = processor.get("messageTimeout", "200ms")
    hold = required.longest_hold_seconds if steers else 0
    if not shadows and (seconds(timeout) <= hold or seconds(timeout) < MIN_MESSAGE_SECONDS):
        text = (
            f"The message timeout is {timeout}, so one longer stall, or wait in the queue, fails a request."
        )
        yield problem(subject, text, f"Set messageTimeout: {required.message_timeout_seconds}s.")
    if _is_low(dig(processor, "backendSettings.circuitBreaker", {}), "maxParallelRequests"):
        text = f"Past {DEFAULT_BREAKER:,} requests at most, the rest get 500 or bypass the sidecar."
        yield problem(subject, text, f"Set backendSettings.circuitBreaker: {_breakers(required)}.")
    if not required.fail_open and (shadows or processor.get("failOpen")):
        text = "There are keys, limits or prices, but requests pass unchecked while the sidecar is down."
        yield problem(subject, text, "Set failOpen: false, and no shadowMode.")


def check_limits(binding: RouteBinding, processor: Json, config: Config) -> Iterator[Finding]:
    """Checks the timeouts, the buffer and the circuit breakers, whose defaults break LLM traffic."""
    binding.require(_BACKEND)
    required = EnvoyRequirements.from_config(config)
    subject = binding.subject(_BACKEND)
    spec = binding.settings(_BACKEND)
    on_rule = dig(binding.rule, "timeouts.backendRequest") or dig(binding.rule, "timeouts.request")
    timeout = on_rule or dig(spec, "timeout.http.requestTimeout", "15s")
    if 0 < seconds(timeout) < MIN_ROUTE_SECONDS:
        text = f"Its timeout of {timeout} cuts a live stream."
        yield problem(title(binding.route), text, "Set timeouts: {request: 0s} on its rules.")
    if processor.get("shadowMode"):
        return
    idle = dig(spec, "timeout.http.streamIdleTimeout", "0s")
    if _steers(processor, config) and 0 < seconds(idle) <= required.longest_hold_seconds:
        text = f"Its idle timeout of {idle} cuts a request that still waits in the sidecar."
        yield problem(subject, text, f"Set timeout.http.streamIdleTimeout: {required.stream_idle_seconds}s.")
    buffer = dig(spec, "requestBuffer.limit", "32Ki")
    if size(buffer) < min(MIB, required.request_buffer_bytes):
        text = f"A request over {buffer} gets 413."
        yield problem(subject, text, f'Set requestBuffer.limit: "{required.request_buffer_bytes}".')
    if _is_low(spec.get("circuitBreaker", {}), "maxConnections", "maxParallelRequests"):
        text = f"Past {DEFAULT_BREAKER:,} requests at most to a pool, the rest get 503."
        yield problem(subject, text, f"Set circuitBreaker: {_breakers(required, 'maxParallelRetries')}.")


def check_steering(binding: RouteBinding, processor: Json, config: Config) -> Iterator[Finding]:
    """Checks that on a pool's rule Envoy follows the pick, and tries its fallbacks."""
    binding.require(_BACKEND)
    if not _steers(processor, config):
        return
    required = EnvoyRequirements.from_config(config).pools
    subject = binding.subject(_BACKEND)
    spec = binding.settings(_BACKEND)
    sources = dig(spec, "loadBalancer.endpointOverride.extractFrom", ())
    if DESTINATION not in (source.get("header", "").lower() for source in sources):
        override = f"{{extractFrom: [{{header: {DESTINATION}}}]}}"
        fix = f"Set loadBalancer: {{type: LeastRequest, endpointOverride: {override}}}."
        yield problem(subject, "There is no endpoint override, so Envoy ignores the sidecar's picks.", fix)
    if config.routing.fallbacks and not ("retry" in spec or "retry" in binding.rule):
        text = "There is no retry policy, so Envoy never tries a pick's fallbacks."
        yield problem(subject, text, retry_fix(required))
    elif config.routing.fallbacks and (missed := set(required.retry_statuses) - retried_statuses(binding)):
        # An installation may well have chosen so, and worked before `retryOn` had a default.
        text = f"Whether you mean it to retry no {_listed(sorted(missed))} of routing.retryOn. If not: "
        yield not_checked(subject, text + retry_fix(required))


def check_routing_type(binding: RouteBinding, processor: Json, config: Config) -> Iterator[Finding]:
    binding.require(_BACKEND)
    if not _steers(processor, config):
        return
    if (
        binding.settings(_BACKEND).get("routingType") or proxy_settings(binding).get("routingType")
    ) == "Service":
        text = "With routingType: Service, Envoy knows no pods and so ignores the sidecar's picks."
        yield problem(binding.subject(_BACKEND), text, "Set routingType: Endpoint.")


def check_dead_replicas(
    binding: RouteBinding, processor: Json, installation: Installation
) -> Iterator[Finding]:
    """Checks that Envoy itself can tell a dead replica from the others."""
    if dig(installation.deployment, "spec.replicas", 1) < 2:
        return
    effect = "a dead replica gets its share of the requests until Kubernetes notices."
    if not dig(processor, "backendSettings.healthCheck.active"):
        fix = "Set backendSettings.healthCheck as in deploy/examples/existing-route.yaml."
        yield warning(binding.subject("EnvoyExtensionPolicy"), f"It has no health check, so {effect}", fix)
    elif proxy_settings(binding).get("routingType") == "Service":
        text = f"Its EnvoyProxy has routingType: Service, so {effect}"
        fix = "Move that setting to a BackendTrafficPolicy on the Gateway."
        yield warning(title(binding.gateway), text, fix)


def retried_statuses(binding: RouteBinding) -> set[int]:
    """The statuses on which Envoy sends a request again. The defaults are Envoy Gateway's."""
    retry = binding.settings(_BACKEND).get("retry")
    if "retry" in binding.rule:
        return set(dig(binding.rule, "retry.codes", [503]))
    if retry is None or retry.get("numRetries") == 0:
        return set()
    triggers = dig(retry, "retryOn.triggers", ["retriable-status-codes"])
    listed = dig(retry, "retryOn.httpStatusCodes", ()) if "retryOn" in retry else [503]
    by_trigger = {"retriable-status-codes": listed, "5xx": range(500, 600), "gateway-error": (502, 503, 504)}
    return {status for trigger in triggers for status in by_trigger.get(trigger, ())}


def retry_fix(required: UpstreamRequirements) -> str:
    retry_on = f"triggers: {_listed(required.retry_triggers)}"
    if required.retry_statuses:
        retry_on += f", httpStatusCodes: {_listed(required.retry_statuses)}"
    return f"Set retry: {{numRetries: {required.retries}, retryOn: {{{retry_on}}}}}."


def check_client_headers(binding: RouteBinding, config: Config) -> Iterator[Finding]:
    """Checks that the Gateway drops a client's own copies of our headers."""
    binding.snapshot.within("ClientTrafficPolicy", namespace_of(binding.gateway))
    early = dig(binding.settings("ClientTrafficPolicy"), "headers.earlyRequestHeaders", {})
    closed = [*early.get("remove", ()), *(each["name"] for each in early.get("set", ()))]
    ours = set(EnvoyRequirements.from_config(config).stripped_from_clients)
    if names := ", ".join(sorted(ours - {name.lower() for name in closed})):
        yield problem(
            binding.subject("ClientTrafficPolicy"),
            f"A client can set {names}, and so may choose its own pod or tenant.",
            f"Add [{names}] to headers.earlyRequestHeaders.remove.",
        )


def check_authorisation(binding: RouteBinding, processor: Json, config: Config) -> Iterator[Finding]:
    """Checks that the user's authorization rules run before the sidecar, whose own replies skip them."""
    binding.require("SecurityPolicy")
    if not (_steers(processor, config) and binding.settings("SecurityPolicy").get("authorization")):
        return
    kinds = ("SecurityPolicy", _BACKEND, "EnvoyExtensionPolicy")
    settings = {key for kind in kinds for key in binding.settings(kind)}
    order = [_FILTER + name for name, setting in _FILTERS.items() if setting in settings]
    for move in proxy_settings(binding).get("filterOrder", ()):
        name = move["name"]
        anchor = move.get("before") or move.get("after")
        if name in order and anchor in order and name != anchor:
            order.remove(name)
            order.insert(order.index(anchor) + ("after" in move), name)
    if order.index(f"{_FILTER}rbac") > order.index(f"{_FILTER}ext_proc"):
        yield problem(
            binding.subject("SecurityPolicy"),
            "Its authorization runs after the sidecar, so a denied client can list models and use up limits.",
            "In the Gateway's EnvoyProxy, set "
            f"filterOrder: [{{name: {_FILTER}rbac, before: {_FILTER}ext_proc}}].",
        )


def _steers(processor: Json, config: Config) -> bool:
    return not (config.meter_only or processor.get("shadowMode"))


def _is_low(breaker: Json, *names: str) -> bool:
    return any(breaker.get(name, DEFAULT_BREAKER) <= DEFAULT_BREAKER for name in names)


def _breakers(required: EnvoyRequirements, *more: str) -> str:
    """The circuit breakers to set, as YAML."""
    names = ("maxConnections", "maxParallelRequests", "maxPendingRequests", *more)
    return "{" + ", ".join(f"{name}: {required.max_parallel}" for name in names) + "}"


def _listed(values: Iterable[object]) -> str:
    return "[" + ", ".join(map(str, values)) + "]"


def proxy_settings(binding: RouteBinding) -> Json:
    """The Gateway's EnvoyProxy, else its class's, or both if the first merges."""

    def spec_of(reference: Json | None) -> Json:
        found = reference and binding.snapshot.find("EnvoyProxy", *resolve(reference, binding.gateway))
        return dict(dig(found, "spec", {}))

    own = spec_of(dig(binding.gateway, "spec.infrastructure.parametersRef"))
    if own and "mergeType" not in own:
        return own
    gateway_class = binding.snapshot.find("GatewayClass", "", binding.gateway["spec"]["gatewayClassName"])
    return dict(merged(spec_of(dig(gateway_class, "spec.parametersRef")), own))
