"""Checks that the way in which Envoy calls the sidecar suits its transport."""

from collections.abc import Iterator

from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, problem
from extproc.doctor.objects import Installation, Json, Snapshot, dig, title
from extproc.doctor.policies import proxy_settings


def check_picker_hand_over(installation: Installation, snapshot: Snapshot) -> Iterator[Finding]:
    """An InferencePool's gateway dials its picker's Service."""
    pools = snapshot.visible("InferencePool")
    if any(installation.is_named_by(dig(pool, "spec.endpointPickerRef", {}), pool) for pool in pools):
        yield from _check_hand_over(installation)


def check_routed_hand_over(binding: RouteBinding, installation: Installation) -> Iterator[Finding]:
    """So does Envoy Gateway, if its EnvoyProxy says so."""
    if proxy_settings(binding).get("routingType") == "Service":
        yield from _check_hand_over(installation)


def _check_hand_over(installation: Installation) -> Iterator[Finding]:
    """Behind a Service's address, Envoy keeps a connection until it is told to leave."""
    config = installation.config
    if config.grpc.transport == "grpcio" and not config.connection_age_seconds:
        text = "Behind its Service's address, a draining replica keeps getting requests until it exits."
        fix = "Set `drain.delaySeconds`, and leave `grpc.maxConnectionAgeSeconds` unset."
        yield problem(title(installation.deployment), text, fix)


def check_health_check(
    binding: RouteBinding, processor: Json, installation: Installation
) -> Iterator[Finding]:
    kind = dig(processor, "backendSettings.healthCheck.active.type")
    if kind == "GRPC" and installation.config.grpc.transport == "nghttp2":
        text = "Every replica fails its gRPC health check, whose authority nghttp2 refuses."
        fix = "Use `type: TCP` in backendSettings.healthCheck.active, as the chart does."
        yield problem(binding.subject("EnvoyExtensionPolicy"), text, fix)
