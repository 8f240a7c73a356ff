"""Runs every check of a cluster."""

from collections.abc import Iterable, Iterator
from json import JSONDecodeError

from extproc.doctor import policies, pools, routes
from extproc.doctor.attachment import ways_through
from extproc.doctor.fetching import SIDECAR_LABEL, Fetcher
from extproc.doctor.findings import Finding, not_checked, problem
from extproc.doctor.objects import Installation, Snapshot, Unreadable, title
from extproc.fleet.kubernetes_api import KubernetesError, connect


async def examine_cluster(
    kubeconfig: str | None, context: str | None, namespace: str | None
) -> list[Finding]:
    try:
        # As lenient as kubectl with an old cluster's CA.
        async with connect(False, kubeconfig, context) as api:
            fetcher = Fetcher(api)
            installations = await fetcher.fetch(namespace)
    except (KubernetesError, JSONDecodeError) as error:
        fix = "Check --kubeconfig, --context and --namespace. Outside Kubernetes, give only --url."
        return [problem("cluster", f"It cannot be examined. {error}", fix)]
    findings, snapshot = fetcher.findings, fetcher.snapshot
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


def examine(installation: Installation, snapshot: Snapshot) -> Iterator[Finding]:
    subject, config = title(installation.deployment), installation.config
    for check in (pools.check_replicas, pools.check_selectors, pools.check_rights, pools.check_cached_tokens):
        yield from check(installation)

    ways = list(ways_through(snapshot))
    meant = [way for way in ways if routes.is_meant_for(way, installation)]
    if not meant:
        yield from routes.check_policy_targets(installation, snapshot)
    calling = []
    for way in meant:
        yield from _guarded(subject, "Conflicts between policies", routes.check_attachment(way, installation))
        yield from routes.check_statuses(way)
        if processor := routes.processor_on(way, installation):
            calling.append(way)
            yield Finding("ok", title(way.route), f"It calls {subject}.")
            for topic, findings in (
                ("The processor's settings", policies.check_processor(way, processor, config)),
                (
                    "Timeouts, buffers and the endpoint override",
                    policies.check_backend(way, processor, config),
                ),
                (
                    "Whether clients can set our headers",
                    policies.check_client_headers(way, processor, config),
                ),
                ("When authorization runs", policies.check_authorisation(way, processor, config)),
                (
                    "Whether Envoy may call it",
                    pools.check_network_policies(installation, snapshot, way.gateway),
                ),
            ):
                yield from _guarded(subject, topic, findings)
    others = [way for way in ways if not routes.processor_on(way, installation)]
    yield from _guarded(subject, "Other routes", routes.check_precedence(calling, others, installation))
    yield from routes.check_backends(calling, installation)


def _guarded(subject: str, topic: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except Unreadable as reason:
        yield not_checked(subject, f"{topic}: {reason}.")
