"""What all exchanges share."""

from dataclasses import dataclass

from extproc.config import LiveConfig
from extproc.exchange.outcomes import OutcomeBus
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.router import Router
from extproc.telemetry import Faults
from extproc.usage.limits import Limiter


@dataclass
class Gateway:
    config: LiveConfig
    fleet: Fleet
    catalog: Catalog
    router: Router
    admission: Admission
    limiter: Limiter
    outcomes: OutcomeBus
    faults: Faults
    buffered_bytes: int = 0  # large request bodies on their way in, or waiting
