"""Checks that the way in which Envoy calls the sidecar suits its transport."""

from collections.abc import Iterator

from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, problem
from extproc.doctor.objects import Installation, Json, Snapshot, dig, title


def check_hand_over(installation: Installation, snapshot: Snapshot) -> Iterator[Finding]:
    """An InferencePool's gateway dials its picker's Service, and keeps a connection until told to leave."""
    grpc = installation.config.grpc
    if grpc.transport != "grpcio" or grpc.max_connection_age_seconds:
        return
    pools = snapshot.visible("InferencePool")
    if any(installation.is_named_by(dig(pool, "spec.endpointPickerRef", {}), pool) for pool in pools):
        text = "As a picker, a draining replica keeps getting requests, and cuts their streams when it exits."
        fix = "Set `grpc.maxConnectionAgeSeconds`, or `grpc.transport: nghttp2`."
        yield problem(title(installation.deployment), text, fix)


def check_health_check(
    binding: RouteBinding, processor: Json, installation: Installation
) -> Iterator[Finding]:
    kind = dig(processor, "backendSettings.healthCheck.active.type")
    if kind == "GRPC" and installation.config.grpc.transport == "nghttp2":
        text = "Every replica fails its gRPC health check, whose authority nghttp2 refuses."
        fix = "Use `type: TCP` and `tcp: {}` in backendSettings.healthCheck.active."
        yield problem(binding.subject("EnvoyExtensionPolicy"), text, fix)
