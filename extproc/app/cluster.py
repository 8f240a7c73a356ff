"""Wires the connection to the other replicas."""

from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from extproc.app.lifecycle import Lifecycle
from extproc.telemetry import export_value

if TYPE_CHECKING:
    from extproc.cluster.connection import Cluster


def build_cluster(url: str | None, lifecycle: Lifecycle, metrics: CollectorRegistry) -> "Cluster | None":
    if not url:
        return None
    from extproc.cluster.connection import Cluster  # one replica need not import a Valkey client

    cluster = Cluster(url)
    lifecycle.at_start(cluster.beat)
    lifecycle.at_stop(cluster.close)
    lifecycle.spawn(cluster.run)
    export_value(metrics, "extproc_valkey_up", "1 while Valkey answers.", lambda: cluster.is_up)
    export_value(metrics, "extproc_replicas", "Replicas seen alive.", lambda: len(cluster.replicas))
    return cluster
