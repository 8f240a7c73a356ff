"""Checks what Kubernetes says of the sidecar's own pods."""

from collections.abc import Iterator

from extproc.doctor.findings import Finding, not_checked, problem, warning
from extproc.doctor.objects import Installation, dig, title


def check_readiness(installation: Installation) -> Iterator[Finding]:
    deployment = installation.deployment
    if not dig(deployment, "status.observedGeneration"):
        yield not_checked(title(deployment), "Whether a replica is ready: it has no status yet.")
    elif not dig(deployment, "status.readyReplicas"):
        text = "No replica is ready, so Envoy refuses requests or lets them pass uncounted."
        yield problem(title(deployment), text, "`kubectl describe` and `kubectl logs` on its pods say why.")
    elif dig(deployment, "spec.replicas") == 1:
        text = "It has one replica, so a node drain or an eviction takes it down until the next is ready."
        yield warning(title(deployment), text, "For maintenance without a gap, set replicas: 2.")


def check_starts(installation: Installation) -> Iterator[Finding]:
    """Finds new pods that cannot start, which is easy to miss while old ones are ready."""
    for condition in dig(installation.deployment, "status.conditions", ()):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            text = f"Its pods cannot be made: {condition.get('message', '')}"
            fix = "Put right what that names. On OpenShift, set the ids in podSecurityContext to null."
            yield problem(title(installation.deployment), text, fix)
    for pod in installation.replicas:
        for status in dig(pod, "status.initContainerStatuses", ()):
            ended = dig(status, "state.terminated") or dig(status, "lastState.terminated", {})
            if ended.get("exitCode") and not status["ready"]:
                text = f"Its init container {status['name']} fails. {ended.get('message', '')}".strip()
                yield problem(title(pod), text, f"`kubectl logs -c {status['name']}` has the rest.")


def check_exits(installation: Installation) -> Iterator[Finding]:
    """Finds a process that was killed. Its successor's metrics know nothing of what it lost."""
    for pod in installation.replicas:
        for status in dig(pod, "status.containerStatuses", ()):
            ended = dig(status, "lastState.terminated", {})
            if ended.get("exitCode"):
                cause = ended.get("reason") or f"status {ended['exitCode']}"
                text = f"Its container {status['name']} has died ({cause}), with any usage not yet stored."
                yield warning(title(pod), text, "See ExtprocUsageLostAtExit in the runbook.")
