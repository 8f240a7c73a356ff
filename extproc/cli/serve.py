"""The commands that run the sidecar."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from extproc.cli.common import AdminToken, option, plain_errors
from extproc.config import Config, LiveConfig, load_config
from extproc.config.chained_aliases import CHAINED_ALIAS_FIX, chained_aliases
from extproc.config.section import DEFAULT_NAME
from extproc.telemetry import configure_logs

ADDRESS = "HOST:PORT"

ConfigFile = Annotated[Path | None, option("config", "A YAML file, reloaded when it changes.", "FILE")]
ConfigMap = Annotated[str | None, option("config-map", "Watch the ConfigMap behind the file.", "NAME")]
Endpoints = Annotated[
    list[str] | None, option("endpoint", "A model server. Repeatable; a URL works too.", ADDRESS)
]
Listen = Annotated[str | None, option("listen", "Where Envoy takes requests (127.0.0.1:8080).", ADDRESS)]
GrpcListen = Annotated[
    str | None, option("grpc-listen", "ext_proc and gRPC health (127.0.0.1:9002).", ADDRESS)
]
ApiListen = Annotated[
    str | None, option("api-listen", "Files, batches and /v1/me (127.0.0.1:8081).", ADDRESS)
]
AdminListen = Annotated[
    str | None, option("admin-listen", "Metrics and the console (127.0.0.1:9090).", ADDRESS)
]
DataDir = Annotated[str | None, option("data-dir", "Keeps the ledger, batches and tenants in SQLite.", "DIR")]
Database = Annotated[str | None, option("database", "Keeps them in PostgreSQL instead.", "URL")]
Valkey = Annotated[str | None, option("valkey", "Shares live state between replicas.", "URL")]
UpstreamKey = Annotated[str | None, option("upstream-api-key", "The key that the model servers want.", "KEY")]
RecordBodies = Annotated[bool | None, option("record-bodies", "Keep recent prompts and replies in memory.")]
MeterOnly = Annotated[bool | None, option("meter-only", "Count, but never steer or refuse.")]
DebugHeaders = Annotated[bool | None, option("debug-headers", "Tell clients which endpoint answered.")]
Replicas = Annotated[int | None, option("replicas", "How many sidecars there are. `up` starts them.", "N")]

_ANY_PORT = "127.0.0.1:0"
_UNDER_UP = {"grpcListen": _ANY_PORT, "apiListen": _ANY_PORT, "debugHeaders": True}


def serve(
    context: typer.Context,
    config: ConfigFile = None,
    config_map: ConfigMap = None,
    endpoint: Endpoints = None,
    grpc_listen: GrpcListen = None,
    api_listen: ApiListen = None,
    admin_listen: AdminListen = None,
    admin_token: AdminToken = None,
    data_dir: DataDir = None,
    database: Database = None,
    valkey: Valkey = None,
    replicas: Replicas = None,
    upstream_api_key: UpstreamKey = None,
    record_bodies: RecordBodies = None,
    meter_only: MeterOnly = None,
    debug_headers: DebugHeaders = None,
) -> None:
    """Run the sidecar, for an Envoy of your own."""
    from extproc.app import process, sidecar

    with plain_errors():
        live = _live_config(config, _overrides(context))
        process.run(sidecar.serve(live, configure_logs(live.current.log.level)))


def up(
    context: typer.Context,
    config: ConfigFile = None,
    endpoint: Endpoints = None,
    listen: Listen = None,
    admin_listen: AdminListen = None,
    admin_token: AdminToken = None,
    data_dir: DataDir = None,
    database: Database = None,
    valkey: Valkey = None,
    replicas: Replicas = None,
    upstream_api_key: UpstreamKey = None,
    record_bodies: RecordBodies = None,
    meter_only: MeterOnly = None,
) -> None:
    """Run the sidecar and a real Envoy, for model servers outside Kubernetes."""
    from extproc.app import process
    from extproc.local.up import up as run_up

    async def announce(gateway: str, admin: str) -> bool:
        typer.echo(
            f"Gateway: http://{gateway}{live.current.path_prefix}/v1\nConsole: http://{admin}/", err=True
        )
        if live.current.data_dir == scratch:
            typer.echo(
                "Usage, batches and new keys last only until exit. Give --data-dir to keep them.", err=True
            )
        return False

    with plain_errors(), tempfile.TemporaryDirectory(prefix="extproc-data-") as scratch:
        overrides = _overrides(context) | _UNDER_UP
        given = load_config(config, overrides)
        if not (given.data_dir or given.database):
            overrides["dataDir"] = scratch
        live = _live_config(config, overrides)
        process.run(run_up(live, configure_logs(live.current.log.level), announce))


def demo(
    context: typer.Context,
    listen: Listen = None,
    admin_listen: AdminListen = None,
    admin_token: AdminToken = None,
    data_dir: DataDir = None,
    once: Annotated[bool, typer.Option("--once", help="Stop after showing the counts.")] = False,
) -> None:
    """Run `up` with simulated model servers and sample traffic."""
    from extproc.app import process
    from extproc.local.demo import demo as run_demo

    with plain_errors(), tempfile.TemporaryDirectory(prefix="extproc-demo-") as directory:
        overrides = {"dataDir": directory} | _overrides(context) | _UNDER_UP
        process.run(run_demo(overrides, configure_logs("warning"), once))


def check(file: Annotated[Path, typer.Argument(help="The config file.")]) -> None:
    """Check a config file, and say what it sets up."""
    with plain_errors():
        config = load_config(file)
    for title, entries in (("pools", config.pools), ("aliases", config.models), ("tenants", config.tenants)):
        typer.echo(f"{title}: {', '.join(entry.name for entry in entries) or 'none'}")
    if config.providers:
        typer.echo(f"providers: {', '.join(config.providers_by_name)}")
    typer.echo(f"auth: {config.auth_mode}")
    typer.echo(f"enforcing: {'yes' if config.enforcing else 'no'}")
    if config.grpc.transport != "grpcio":
        typer.echo(f"transport: {config.grpc.transport}")
    _warn_of_unreachable_tenants(config)
    _warn_of_chained_aliases(config)
    _warn_of_billing_gaps(config)
    _warn_of_unknown_engine_fields(config)


def _warn_of_chained_aliases(config: Config) -> None:
    for text in chained_aliases(config):
        typer.echo(f"warning: {text} {CHAINED_ALIAS_FIX}", err=True)


def _warn_of_billing_gaps(config: Config) -> None:
    from extproc.usage.billing_gaps import gaps_in_file

    for gap in gaps_in_file(config):
        caveat = "" if gap.is_certain else "going by the pools' `models`: "
        typer.echo(f"warning: {caveat}{gap.text} {gap.fix}", err=True)


def _warn_of_unknown_engine_fields(config: Config) -> None:
    from extproc.formats.engine_controls import is_control

    for name in config.requests.allow_engine_fields:
        if not is_control(name):
            typer.echo(
                f"warning: requests.allowEngineFields: {name} is not an engine control's name", err=True
            )


def _warn_of_unreachable_tenants(config: Config) -> None:
    if names := config.unreachable_tenants:
        typer.echo(
            f"warning: no request can come from {', '.join(names)}: set `keys` or `tenantHeader`", err=True
        )


def _overrides(context: typer.Context) -> dict[str, Any]:
    """The flags and variables that were given, under the file's names for them."""
    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    if endpoints := given.pop("endpoint", None):
        split = [address for entry in endpoints for address in entry.split(",") if address]
        given["pools"] = [{"name": DEFAULT_NAME, "endpoints": split}]
    return {_camel(name): value for name, value in given.items() if name not in ("config", "once")}


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def _live_config(path: Path | None, overrides: dict[str, Any]) -> LiveConfig:
    config = load_config(path, overrides)
    _warn_of_unreachable_tenants(config)
    _warn_of_chained_aliases(config)
    return LiveConfig(config, path, overrides)
