"""Checks of the routes and the TLS by which Envoy reaches hosted providers."""

from collections.abc import Iterator

from extproc.config.upstreams import Provider
from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, problem
from extproc.doctor.objects import Installation, Json, Snapshot, dig, resolve, title
from extproc.doctor.policies import retried_statuses, retry_fix
from extproc.doctor.routes import EXTENSION, pool_header_values, refusals_in_status
from extproc.envoy.requirements import EnvoyRequirements, routed_providers


def provider_behind(binding: RouteBinding, installation: Installation) -> Provider | None:
    """The provider that a rule is for, by the pool header that it matches."""
    values = pool_header_values(binding.rule)
    return next((each for each in installation.config.providers if each.route_name in values), None)


def check_all_routed(
    calling: list[RouteBinding], installation: Installation, snapshot: Snapshot
) -> Iterator[Finding]:
    """Finds providers without a rule. `calling` has the rules that call the sidecar."""
    routed = {provider_behind(binding, installation) for binding in calling}
    for provider in set(routed_providers(installation.config)) - routed if calling else ():
        for kind in ("HTTPRoute", EXTENSION):
            snapshot.within(kind, installation.namespace)
        text = "No rule under the sidecar's policy leads to it, so its requests, with its key, go to a pool."
        yield problem(f"provider {provider.name}", text, "Run `helm upgrade` again, with httpRoute.enabled.")


def check_route(
    binding: RouteBinding, processor: Json, provider: Provider, installation: Installation
) -> Iterator[Finding]:
    """Checks who can take a provider's rule, and what goes out by it."""
    required = EnvoyRequirements.from_config(installation.config)
    subject = title(binding.route)
    if processor.get("failOpen") or processor.get("shadowMode") or installation.config.meter_only:
        text = f"A client that sets our pool header may reach {provider.name} unchecked."
        fix = "Set failOpen: false on this route, or delete the route while the sidecar only meters."
        yield problem(binding.subject(EXTENSION), text, fix)
    filters = {each["type"]: each for each in binding.rule.get("filters", ())}
    if dig(filters, "URLRewrite.urlRewrite.hostname") != provider.host:
        text = f"It sends our own Host header to {provider.name}."
        yield problem(subject, text, f"Add a URLRewrite filter with hostname: {provider.host}.")
    removed = {
        name.lower() for name in dig(filters, "RequestHeaderModifier.requestHeaderModifier.remove", ())
    }
    if names := ", ".join(name for name in required.kept_from_providers if name not in removed):
        text = f"It lets {names} through to {provider.name}."
        yield problem(subject, text, f"Add [{names}] to a RequestHeaderModifier filter's `remove`.")
    binding.require("BackendTrafficPolicy")
    if retried_statuses(binding):
        text = f"It resends requests that {provider.name} has answered, and may have billed."
        yield problem(binding.subject("BackendTrafficPolicy"), text, retry_fix(required.providers))


def check_backends(binding: RouteBinding, provider: Provider) -> Iterator[Finding]:
    """Checks that each Service of a provider's rule leads to its address, by TLS that checks its name."""
    snapshot = binding.snapshot
    for reference in binding.rule.get("backendRefs", ()):
        if reference.get("kind", "Service") != "Service":
            continue
        namespace, name = resolve(reference, binding.route)
        subject = f"Service {namespace}/{name}"
        addresses = {
            (address, port["port"])
            for each in snapshot.slices_of(namespace, name)
            for endpoint in dig(each, "endpoints", ())
            for address in endpoint["addresses"]
            for port in dig(each, "ports", ())
        }
        if addresses != {(provider.host, provider.port)}:
            text = f"Its endpoints are not {provider.host}:{provider.port} alone."
            yield problem(subject, text, "Give it one EndpointSlice, of addressType FQDN, with that address.")
        policies = [
            policy
            for policy in snapshot.within("BackendTLSPolicy", namespace)
            if any(target["name"] == name for target in dig(policy, "spec.targetRefs", ()))
        ]
        if not policies:
            text = (
                f"It has no BackendTLSPolicy, so prompts and the key of {provider.name} go out in plain text."
            )
            yield problem(subject, text, f"Add one, with validation.hostname: {provider.host}.")
        for policy in policies:
            yield from refusals_in_status(policy)
            if dig(policy, "spec.validation.hostname") != provider.host:
                text = f"It checks the certificate against another name than that of {provider.name}."
                yield problem(title(policy), text, f"Set validation.hostname: {provider.host}.")
