"""Wires the sources of endpoints."""

from extproc.app.parts import Parts
from extproc.fleet.discovery import Discovery


def attach(parts: Parts) -> None:
    discovery = Discovery(parts.config, parts.gateway.fleet)
    parts.readiness.append(lambda: "" if discovery.synced else "discovery has not synced")
    parts.spawn(discovery.run)
