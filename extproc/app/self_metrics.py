"""The sidecar's metrics about itself."""

from prometheus_client import ProcessCollector

from extproc.app.context import AppContext
from extproc.envoy.body_budget import BodyBudget
from extproc.telemetry import LogWriter, export, export_value


def add_self_metrics(context: AppContext, logs: LogWriter, budget: BodyBudget) -> None:
    registry = context.metrics
    ProcessCollector(registry=registry)
    help = "Requests that have not settled."
    export_value(registry, "extproc_open_requests", help, lambda: context.outcomes.open_requests)
    help = "Large request bodies in memory."
    export_value(registry, "extproc_buffered_request_bytes", help, lambda: budget.reserved_bytes)
    help = "Lines lost to a slow reader of the log."
    export_value(registry, "extproc_log_lines_dropped_total", help, lambda: logs.dropped)
    transport = context.config.current.grpc.transport
    help = "Always 1. The label names what serves the gRPC port."
    export(registry, "extproc_grpc_transport_info", help, ("transport",), lambda: [((transport,), 1)])
    help = "0 while the config file has a bad edit."
    export_value(registry, "extproc_config_valid", help, lambda: context.config.last_reload_ok)
    export(
        registry,
        "extproc_parse_failures_total",
        "Requests and replies that could not be fully read.",
        ("reason",),
        lambda: [((reason,), count) for reason, count in context.faults.parse_failures.items()],
    )
    export(
        registry,
        "extproc_engine_controls_total",
        "Engine controls that clients sent, and that were dropped or got their request refused.",
        ("control", "action"),
        lambda: list(context.faults.engine_controls.items()),
    )
    export(
        registry,
        "extproc_internal_faults_total",
        "Unexpected errors in the sidecar.",
        ("stage",),
        lambda: [((stage,), count) for stage, count in context.faults.internal.items()],
    )
