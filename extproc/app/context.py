"""What the wiring of every feature starts from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import aiohttp
from aiohttp import web
from prometheus_client import CollectorRegistry

from extproc.app.lifecycle import Lifecycle
from extproc.config import LiveConfig
from extproc.exchange.outcomes import OutcomeBus
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.telemetry import Faults
from extproc.tenants.directory import TenantDirectory
from extproc.usage.labels import Labels

if TYPE_CHECKING:
    from extproc.cluster.connection import Cluster


@dataclass(frozen=True)
class AppContext:
    """Only the functions of `app` see this. They hand each class the members that it uses."""

    config: LiveConfig
    lifecycle: Lifecycle
    faults: Faults
    metrics: CollectorRegistry
    labels: Labels
    fleet: Fleet
    catalog: Catalog
    tenants: TenantDirectory
    outcomes: OutcomeBus
    http: aiohttp.ClientSession  # for requests to model servers; it has no timeout of its own
    admin: web.Application  # routes added here need the admin token
    api: web.Application  # routes that Envoy sends around ext_proc
    cluster: "Cluster | None"  # the other replicas, if Valkey is configured
