"""Checks that inference requests take a route that calls the sidecar."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, not_checked, problem, warning
from extproc.doctor.objects import (
    Installation,
    Json,
    Snapshot,
    Unreadable,
    conflict_order,
    dig,
    labels_of,
    name_of,
    namespace_of,
    resolve,
    service_selects,
    title,
)
from extproc.exchange.headers import POOL
from extproc.formats.apis import INFERENCE_PATHS

EXTENSION = "EnvoyExtensionPolicy"
POLICY_KINDS = (EXTENSION, "BackendTrafficPolicy", "ClientTrafficPolicy", "SecurityPolicy")
OLDEST_ENVOY_GATEWAY = (1, 9)

_PATH_TYPES = ("PathPrefix", "RegularExpression", "Exact")  # in rising precedence


def processor_in(policy: Json, installation: Installation) -> Json | None:
    processors: list[Json] = dig(policy, "spec.extProc", [])
    for processor in processors:
        if any(installation.is_named_by(ref, policy) for ref in processor.get("backendRefs", ())):
            return processor
    return None


def processor_on(binding: RouteBinding, installation: Installation) -> Json | None:
    """The sidecar's extProc entry, if one is in force here. Lists do not merge, so the nearest counts."""
    holders = [policy for policy in binding.policies(EXTENSION) if dig(policy, "spec.extProc")]
    return processor_in(holders[0], installation) if holders else None


def is_meant_for(binding: RouteBinding, installation: Installation) -> bool:
    """Whether it carries inference under a policy of ours. A Gateway's covers other routes too."""
    ours = [
        any(processor_in(each, installation) for each in level)
        for level in binding.policies_by_level(EXTENSION)
    ]
    if any(ours[:2]):
        return not any(
            installation.is_named_by(ref, binding.route) for ref in binding.rule.get("backendRefs", ())
        )
    infers = any(match_ranks(binding, path) for path in _inference_paths(installation)) and bool(
        binding.rule.get("backendRefs")
    )
    return any(ours) and infers and _pods_behind(binding, installation) != set()


def check_controllers(snapshot: Snapshot) -> Iterator[Finding]:
    for deployment in snapshot.controllers:
        found = re.match(r"v?([1-9]\d*)\.(\d+)", labels_of(deployment).get("app.kubernetes.io/version", ""))
        if found and (int(found[1]), int(found[2])) < OLDEST_ENVOY_GATEWAY:
            text = f"Envoy Gateway {found[0]} is out of support, and lacks shadow mode and merged processors."
            yield warning(title(deployment), text, "Upgrade it to 1.9 or 1.10.")


def check_policy_targets(installation: Installation, snapshot: Snapshot) -> Iterator[Finding]:
    """Says why no route calls an installation, unless it is an InferencePool's picker."""
    snapshot.within("Service", installation.namespace)
    for pool in snapshot.visible("InferencePool"):
        if installation.is_named_by(dig(pool, "spec.endpointPickerRef", {}), pool):
            yield Finding("ok", title(pool), "It names the sidecar as its endpoint picker.")
            yield from _check_picker(pool, installation)
            return
    for kind in ("InferencePool", EXTENSION, "HTTPRoute"):
        snapshot.within(kind, installation.namespace)
    policies = [each for each in snapshot.visible(EXTENSION) if processor_in(each, installation)]
    routes = snapshot.visible("HTTPRoute")
    if not routes and "HTTPRoute" in snapshot.only_in:
        raise Unreadable("there is no HTTPRoute in the namespaces that you may see")
    for namespace in {resolve(ref, each)[0] for each in routes for ref in dig(each, "spec.parentRefs", ())}:
        snapshot.within("Gateway", namespace)
        snapshot.within(EXTENSION, namespace)
    for policy in policies:
        text = "It targets no HTTPRoute that is attached to a Gateway, so the sidecar is never called."
        fix = "Check its targetRefs, and the route's parentRefs and hostnames (the chart's `gateway` values)."
        yield problem(title(policy), text, fix)
    if not policies:
        fix = (
            "Add one (the chart's envoyExtensionPolicy.enabled), or set an InferencePool's endpointPickerRef."
        )
        if EXTENSION in snapshot.missing_crds:
            fix = "Install Envoy Gateway 1.9 or later, whose CRDs are missing. Then: " + fix
        text = f"No {EXTENSION} or InferencePool names its Service, so the sidecar is never called."
        yield problem(title(installation.deployment), text, fix)


def _check_picker(pool: Json, installation: Installation) -> Iterator[Finding]:
    config = installation.config
    if config.meter_only and config.pools:
        text = "Its picker has meterOnly, and so never names a pod."
        yield problem(title(pool), text, "Remove meterOnly from the sidecar's settings.")
    if dig(pool, "spec.endpointPickerRef.failureMode") != "FailOpen":
        return
    if config.enforcing:
        text = "There are keys, limits or prices, but requests may pass unchecked while the sidecar is down."
        yield warning(title(pool), text, "Set endpointPickerRef.failureMode: FailClose.")
    elif dig(installation.deployment, "spec.replicas") == 1:
        text = "Envoy AI Gateway ignores FailOpen, and fails requests while the sidecar is down."
        yield warning(title(pool), text, "If that is your gateway, run two replicas.")


def check_attachment(binding: RouteBinding, installation: Installation) -> Iterator[Finding]:
    """Finds policies that conflict, and one that displaces ours."""
    binding.require(EXTENSION)
    for kind in POLICY_KINDS:
        for winner, *losers in filter(None, binding.policies_by_level(kind)):
            for loser in losers:
                text = f"It is in conflict with {title(winner)}, which has the same target and wins."
                yield problem(title(loser), text, "Move the settings of both into one, and delete the other.")
    if not processor_on(binding, installation):
        text = (
            f"It replaces the sidecar's policy on {title(binding.route)}, so the sidecar is not called there."
        )
        yield problem(binding.subject(EXTENSION), text, "Add the sidecar's extProc entry to it.")


def check_statuses(binding: RouteBinding) -> Iterator[Finding]:
    """Reports what the controller has not accepted."""
    reconciled = any(each["status"] != "Unknown" for each in dig(binding.gateway, "status.conditions", ()))
    if not reconciled:
        text = "Whether its routes and policies are accepted: no controller has given it a status."
        yield not_checked(title(binding.gateway), text)
    for item in (binding.route, *(policy for kind in POLICY_KINDS for policy in binding.policies(kind))):
        if reconciled and not _status_entries(item):
            fix = "If it is not brand new, check that Envoy Gateway runs and watches this namespace."
            yield problem(title(item), "Envoy Gateway has not accepted it: it has no status.", fix)
        yield from refusals_in_status(item)


def refusals_in_status(item: Json) -> Iterator[Finding]:
    for condition in (each for entry in _status_entries(item) for each in entry.get("conditions", ())):
        if condition["type"] in ("Accepted", "ResolvedRefs") and condition["status"] == "False":
            text = f"It is not accepted ({condition['reason']}): {condition['message']}"
            yield problem(title(item), text, "Put right what that message names.")


def _status_entries(item: Json) -> list[Json]:
    """A policy's status for each ancestor, or a route's for each parent."""
    return list(dig(item, "status.ancestors") or dig(item, "status.parents", ()))


def check_precedence(
    ours: list[RouteBinding], others: list[RouteBinding], installation: Installation
) -> Iterator[Finding]:
    """Finds routes that would take inference requests before ours do."""
    for binding in ours:
        beside = [each for each in ours if share_a_port(binding, each) and each.hostnames & binding.hostnames]
        if all(_needs_pool_header(each) for each in beside):
            text = f"Every rule needs {POOL}, which only the sidecar sets, so the sidecar is never called."
            yield problem(
                title(binding.route), text, "Add a rule without that header, under the same policy."
            )
        for other in (each for each in others if share_a_port(binding, each)):
            if paths := [
                path
                for path in _inference_paths(installation)
                if _outranks(other, beside, path, installation)
            ]:
                other.require(EXTENSION)
                text = f"It outranks our routes for {', '.join(paths)}, so those requests go uncounted."
                fix = "Narrow or delete it, or give it our policies too (the chart's existingRoutes)."
                yield problem(title(other.route), text, fix)


def check_backends(ours: list[RouteBinding], installation: Installation) -> Iterator[Finding]:
    """Finds pods that the sidecar may pick but Envoy does not know."""
    behind = [_pods_behind(binding, installation) for binding in ours]
    if installation.config.meter_only or not ours or None in behind:
        return
    for pool, pods in installation.pods.items():
        if unknown := [pod for pod in pods if not any(title(pod) in (each or ()) for each in behind)]:
            text = f"No Service behind our routes selects {title(unknown[0])}, so Envoy ignores picks of it."
            yield problem(
                f"pool {pool.name}", text, "Give the pool a rule whose Service selects all its pods."
            )


def pool_header_values(rule: Json) -> set[str]:
    """The values of the pool header that the rule matches."""
    headers = (header for match in rule.get("matches", ()) for header in match.get("headers", ()))
    return {header["value"] for header in headers if header["name"].lower() == POOL}


def _inference_paths(installation: Installation) -> list[str]:
    return [installation.config.path_prefix + path for path in INFERENCE_PATHS]


def share_a_port(one: RouteBinding, other: RouteBinding) -> bool:
    return one.gateway is other.gateway and one.listener["port"] == other.listener["port"]


def _needs_pool_header(binding: RouteBinding) -> bool:
    matches = binding.rule.get("matches") or [{}]
    return all(POOL in (header["name"].lower() for header in match.get("headers", ())) for match in matches)


def _outranks(other: RouteBinding, ours: list[RouteBinding], path: str, installation: Installation) -> bool:
    theirs = match_ranks(other, path)
    entries = [
        (rank, binding)
        for binding in ours
        if not _needs_pool_header(binding)
        for rank in match_ranks(binding, path)
    ]
    if not (theirs and entries):
        return False
    best, binding = max(entries, key=lambda entry: entry[0])
    if other.hostnames & binding.hostnames:
        return max(theirs) > best or (
            max(theirs) == best and conflict_order(other.route) < conflict_order(binding.route)
        )
    # A narrower hostname always wins, but is most often another application's.
    narrower = any(fnmatchcase(name, pattern) for name in other.hostnames for pattern in binding.hostnames)
    return narrower and bool(_pods_behind(other, installation))


def match_ranks(binding: RouteBinding, path: str, method: str = "POST") -> list[tuple[int, ...]]:
    """The precedence of each match that can take a request for the path."""
    ranks: list[tuple[int, ...]] = []
    for match in binding.rule.get("matches") or [{}]:
        kind = dig(match, "path.type", "PathPrefix")
        value = dig(match, "path.value", "/")
        literal = re.escape(value.rstrip("/")) + "(/.*)?" if kind == "PathPrefix" else re.escape(value)
        with suppress(re.error):  # Envoy's RE2 takes a few patterns that Python does not
            pattern = value if kind == "RegularExpression" else literal
            if match.get("method", method) == method and re.fullmatch(pattern, path):
                headers = len(match.get("headers", ())) + ("method" in match)
                ranks.append(
                    (_PATH_TYPES.index(kind), len(value), headers, len(match.get("queryParams", ())))
                )
    return ranks


def _pods_behind(binding: RouteBinding, installation: Installation) -> set[str] | None:
    """The pools' pods that the rule's Services select, or None where that cannot be told."""
    pods = [pod for pods in installation.pods.values() for pod in pods]
    services = {(namespace_of(each), name_of(each)): each for each in binding.snapshot.visible("Service")}
    found: set[str] = set()
    for ref in binding.rule.get("backendRefs", ()):
        service = services.get(resolve(ref, binding.route), {}) if ref.get("kind") == "Service" else {}
        if not (pods and dig(service, "spec.selector")):
            return None
        near = (pod for pod in pods if namespace_of(pod) == namespace_of(service))
        found |= {title(pod) for pod in near if service_selects(service, labels_of(pod))}
    return found
