"""Checks of the sidecar and its pools."""

import re
from collections.abc import Iterator

from extproc.config.chained_aliases import CHAINED_ALIAS_FIX, chained_aliases
from extproc.config.upstreams import Pool
from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, not_checked, problem, warning
from extproc.doctor.objects import (
    Installation,
    Json,
    Snapshot,
    dig,
    envoy_pods,
    is_ready,
    labels_of,
    namespace_of,
    resolve,
    selects,
    title,
)
from extproc.doctor.routes import pool_header_values

CACHED_TOKENS_FLAGS = {"vLLM": "--enable-prompt-tokens-details", "SGLang": "--enable-cache-report"}


def check_aliases(installation: Installation) -> Iterator[Finding]:
    for text in chained_aliases(installation.config):
        yield warning(title(installation.deployment), text, CHAINED_ALIAS_FIX)


def check_selectors(installation: Installation) -> Iterator[Finding]:
    for pool, pods in installation.pods.items():
        subject = f"pool {pool.name}"
        selector = pool.selector or f"of the InferencePool {pool.inference_pool}"
        is_up = any(map(is_ready, pods))
        may_be_at_zero = pool.wake or (pool.models and not pods)
        if may_be_at_zero and not is_up:
            yield not_checked(
                subject, "Its selector and pods: none is ready, which is right if it is at zero."
            )
        elif not pods:
            text = f"The selector {selector} matches no pod in {pool.namespace or installation.namespace}."
            fix = "Compare it with `kubectl get pods --show-labels`, and check the pool's `namespace`."
            fix += " If it is meant to scale to zero, give it `models` and `wake`."
            yield problem(subject, text, fix)
        elif not is_up:
            yield problem(subject, "None of its pods is ready.", f"Start with the log of {title(pods[0])}.")


def check_waking(binding: RouteBinding, installation: Installation) -> Iterator[Finding]:
    """Checks that the rule of a pool that wakes keeps an endpoint while the pool has no pod."""
    for pool in (each for each in installation.config.pools if each.wake):
        for reference in (
            binding.rule.get("backendRefs", ()) if _is_rule_of(pool, binding, installation) else ()
        ):
            namespace, name = resolve(reference, binding.route)
            service = binding.snapshot.find("Service", namespace, name)
            ports = [each for each in dig(service, "spec.ports", ()) if each["port"] == reference.get("port")]
            slices = binding.snapshot.slices_of(namespace, name)
            served = {port.get("name", "") for each in slices for port in dig(each, "ports", ())}
            if any(port.get("name", "") not in served for port in ports):
                text = (
                    "With no pod, Envoy Gateway makes its rule a fixed 503, which waiting requests then get."
                )
                fix = (
                    "Let the chart route it, with the right service.portName. It adds a placeholder endpoint."
                )
                yield problem(f"pool {pool.name}", text, fix)


def _is_rule_of(pool: Pool, binding: RouteBinding, installation: Installation) -> bool:
    """Whether the rule matches the pool's header, or is a catch-all, which leads to the first pool."""
    values = pool_header_values(binding.rule)
    if values:
        return pool.name in values
    beside = (header for rule in binding.route["spec"]["rules"] for header in pool_header_values(rule))
    return pool == installation.config.pools[0] and pool.name not in beside


def check_rights(installation: Installation) -> Iterator[Finding]:
    for namespace, resource in sorted(
        {(each["namespace"], each["resource"]) for each in installation.denied}
    ):
        loss = "learns of a new config late" if resource == "configmaps" else "cannot follow its pools"
        yield problem(
            f"ServiceAccount {installation.namespace}/{installation.account}",
            f"It may not list and watch {resource} in {namespace}, so the sidecar {loss}.",
            f"Bind it to a Role there with `list` and `watch` on {resource} (the chart's rbac.create).",
        )


def check_cached_tokens(installation: Installation) -> Iterator[Finding]:
    """Where cached tokens have a price of their own, the servers must report them."""
    servers = [
        (pool, engine, flag, words)
        for pool, pods in (*installation.pods.items(), *installation.prefillers.items())
        for pod in pods
        for engine, flag in CACHED_TOKENS_FLAGS.items()
        if (words := words_of(pod, engine))
    ]
    for price in installation.config.prices:
        if price.cached_input in (None, price.input):
            continue
        is_checked = False
        for pool, engine, flag, words in servers:
            if price.model not in (*pool.models, *words):
                continue
            is_checked = True
            if flag in {word.replace("_", "-") for word in words}:
                continue
            if "--config" in words:
                yield not_checked(f"pool {pool.name}", f"Whether {engine}'s own file sets {flag}.")
            else:
                text = f"{engine} does not report cached tokens, so {price.model} bills them in full."
                yield problem(f"pool {pool.name}", text, f"Add {flag} to {engine}'s arguments.")
        if not is_checked:
            text = "Whether its servers report cached tokens: no vLLM or SGLang pod names this model."
            yield not_checked(f"price of {price.model}", text)


def words_of(pod: Json, engine: str) -> set[str]:
    """Every word of the commands and variables of the pod's containers that run this engine."""
    words: set[str] = set()
    for container in pod["spec"]["containers"]:
        command = " ".join([container["image"], *container.get("command", ()), *container.get("args", ())])
        if engine.lower() in command:
            variables = (each.get("value", "") for each in container.get("env", ()))
            words.update(re.split(r"[\s='\";]+", " ".join([command, *variables])))
    return words


def check_network_policies(
    installation: Installation, snapshot: Snapshot, gateway: Json
) -> Iterator[Finding]:
    """The NetworkPolicies on the sidecar must let in the pods of this Gateway's Envoy."""

    def admits(peer: Json, pod: Json) -> bool:
        if "namespaceSelector" in peer:
            near = selects(peer["namespaceSelector"], snapshot.namespace_labels(namespace_of(pod)))
        else:
            near = namespace_of(pod) == installation.namespace
        return "ipBlock" in peer or (near and selects(peer.get("podSelector", {}), labels_of(pod)))

    policies = [
        policy
        for policy in snapshot.within("NetworkPolicy", installation.namespace)
        if "Ingress" in policy["spec"]["policyTypes"]
        and selects(dig(policy, "spec.podSelector", {}), installation.pod_labels)
    ]
    rules = [
        rule
        for policy in policies
        for rule in dig(policy, "spec.ingress", ())
        if any(port.get("port") not in (9090, "admin") for port in rule.get("ports") or [{}])
    ]
    for pod in envoy_pods(snapshot, gateway) if policies else ():
        if not any(not rule.get("from") or any(admits(peer, pod) for peer in rule["from"]) for rule in rules):
            text = f"It keeps Envoy's pods, which are in {namespace_of(pod)}, from calling the sidecar."
            yield problem(
                title(policies[0]), text, "Set the chart's gateway.envoyNamespace and envoyPodLabels."
            )
