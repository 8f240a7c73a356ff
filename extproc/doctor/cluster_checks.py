"""Runs every check of a cluster."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from json import JSONDecodeError

from extproc.doctor import (
    billing,
    clients,
    policies,
    pools,
    prefill,
    providers,
    replicas,
    routes,
    running,
    tenants,
    transport,
)
from extproc.doctor.attachment import RouteBinding, route_bindings
from extproc.doctor.fetching import SIDECAR_LABEL, Fetcher
from extproc.doctor.findings import Finding, not_checked, problem
from extproc.doctor.objects import Installation, Json, Snapshot, Unreadable, envoy_pods, title
from extproc.fleet.kubernetes_api import KubernetesError, connect


async def examine_cluster(
    kubeconfig: str | None, context: str | None, namespace: str | None
) -> list[Finding]:
    """Reads the cluster, and examines each installation in it. No finding is given twice."""
    try:
        # As lenient as kubectl with an old cluster's CA.
        async with connect(False, kubeconfig, context) as api:
            fetcher = Fetcher(api)
            installations = await fetcher.fetch(namespace)
            findings = fetcher.findings
            for installation in installations:
                findings += await running.ask_sidecars(api, installation)
                findings += await running.ask_envoys(api, _envoys_calling(installation, fetcher.snapshot))
    except (KubernetesError, JSONDecodeError) as error:
        fix = "Check --kubeconfig, --context and --namespace. Outside Kubernetes, give only --url."
        return [problem("cluster", f"It cannot be examined. {error}", fix)]
    snapshot = fetcher.snapshot
    findings += routes.check_controllers(snapshot)
    if snapshot.only_in:
        kinds = ", ".join(snapshot.only_in)
        findings.append(
            not_checked("cluster", f"Other namespaces: you may not list these everywhere: {kinds}.")
        )
    if not installations:
        text = f"No Deployment of the sidecar, labelled {SIDECAR_LABEL}, is in {namespace or 'sight'}."
        findings.append(
            problem("cluster", text, "Install the chart, or name its namespace with --namespace.")
        )
    for installation in installations:
        findings += _guarded(title(installation.deployment), "Its routes", examine(installation, snapshot))
    return list(dict.fromkeys(findings))


def _envoys_calling(installation: Installation, snapshot: Snapshot) -> list[Json]:
    with suppress(Unreadable):  # the examination of its routes says so
        calling = (each for each in route_bindings(snapshot) if routes.processor_on(each, installation))
        return list(
            {title(pod): pod for each in calling for pod in envoy_pods(snapshot, each.gateway)}.values()
        )
    return []


def examine(installation: Installation, snapshot: Snapshot) -> Iterator[Finding]:
    """Runs every check of one installation."""
    subject = title(installation.deployment)
    for check in (replicas.check_readiness, replicas.check_starts, replicas.check_exits):
        yield from check(installation)
    for check in (pools.check_selectors, pools.check_rights, pools.check_cached_tokens):
        yield from check(installation)
    yield from prefill.check_prefillers(installation)
    yield from pools.check_aliases(installation)
    yield from billing.check_file(installation)
    yield from clients.check_admin_routes(installation)
    yield from tenants.check_keys_can_exist(installation)
    yield from transport.check_picker_hand_over(installation, snapshot)

    bindings = list(route_bindings(snapshot))
    meant = [binding for binding in bindings if routes.is_meant_for(binding, installation)]
    if not meant:
        yield from routes.check_policy_targets(installation, snapshot)
    calling = []
    for binding in meant:
        yield from _guarded(
            subject, "Conflicts between policies", routes.check_attachment(binding, installation)
        )
        yield from routes.check_statuses(binding)
        if processor := routes.processor_on(binding, installation):
            calling.append(binding)
            yield Finding("ok", title(binding.route), f"It calls {subject}.")
            yield from _examine_binding(binding, processor, installation)
    others = [binding for binding in bindings if not routes.processor_on(binding, installation)]
    yield from _guarded(subject, "Other routes", routes.check_precedence(calling, others, installation))
    to_pools = [each for each in calling if not providers.provider_behind(each, installation)]
    yield from routes.check_backends(to_pools, installation)
    for binding in to_pools:
        yield from _guarded(
            subject, "WebSockets", clients.check_websocket_route(binding, others, installation)
        )
    yield from _guarded(subject, "Providers", providers.check_all_routed(calling, installation, snapshot))


def _examine_binding(binding: RouteBinding, processor: Json, installation: Installation) -> Iterator[Finding]:
    """Checks the settings of a rule that calls the sidecar."""
    subject = title(installation.deployment)
    config = installation.config
    checks = {
        "The processor's settings": policies.check_processor(binding, processor, config),
        "Timeouts and buffers": policies.check_limits(binding, processor, config),
        "The health check": transport.check_health_check(binding, processor, installation),
        "Whether a dead replica is noticed": policies.check_dead_replicas(binding, processor, installation),
        "Whether a draining replica hands over": transport.check_routed_hand_over(binding, installation),
        "Whether clients can set our headers": policies.check_client_headers(binding, config),
        "Whether browsers may call": clients.check_cors(binding, config),
        "HTTP/1.0 and clients' request ids": clients.check_listener(binding),
        "When authorization runs": policies.check_authorisation(binding, processor, config),
        "Whether Envoy may call it": pools.check_network_policies(
            installation, binding.snapshot, binding.gateway
        ),
    }
    if provider := providers.provider_behind(binding, installation):
        checks["A provider's route"] = providers.check_route(binding, processor, provider, installation)
        checks["A provider's address and TLS"] = providers.check_backends(binding, provider)
    else:
        checks["The endpoint override"] = policies.check_steering(binding, processor, config)
        checks["The routing type"] = policies.check_routing_type(binding, processor, config)
        checks["Retries of split requests"] = prefill.check_retries(binding, installation)
        checks["Whether a pool can wake"] = pools.check_waking(binding, installation)
    for topic, findings in checks.items():
        yield from _guarded(subject, topic, findings)


def _guarded(subject: str, topic: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Runs a check, and says "not checked" if it needs what the user may not see."""
    try:
        yield from findings
    except Unreadable as reason:
        yield not_checked(subject, f"{topic}: {reason}.")
