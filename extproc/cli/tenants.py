"""`extproc tenant`."""

import json
from enum import StrEnum
from itertools import islice
from typing import Annotated

import typer

from extproc.cli.admin_client import AdminClient, Json
from extproc.cli.common import DEFAULT_ADMIN_URL, AdminToken, AdminUrl, fail, repeatable
from extproc.cli.limit_text import Limits, parse_limit, print_use_of_limits, spell_limits
from extproc.cli.tables import Format, iso_time, print_json, print_table

app = typer.Typer(help="Make and change tenants on a running gateway.", no_args_is_help=True)


class Setting(StrEnum):
    LIMITS = "limits"
    MODELS = "models"
    DENIED_MODELS = "deniedModels"
    PROVIDERS = "providers"
    LABELS = "labels"


Tenant = Annotated[str, typer.Argument(help="The tenant's name or id.")]
Models = Annotated[list[str] | None, repeatable("--model", "The only models that it may use.")]
Denied = Annotated[list[str] | None, repeatable("--deny-model", "Models that it may not use.")]
Providers = Annotated[list[str] | None, repeatable("--provider", "Providers that it may reach.")]
Labels = Annotated[list[str] | None, repeatable("--label", "Its labels, for invoices.", "NAME=VALUE")]
Priority = Annotated[int | None, typer.Option(help="Higher leaves the queue first.")]


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="A name that no other tenant has.")],
    limits: Limits = None,
    models: Models = None,
    denied: Denied = None,
    providers: Providers = None,
    labels: Labels = None,
    priority: Priority = None,
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """Make a tenant, and print its id."""
    members = _settings(limits, models, denied, providers, labels, priority) | {"name": name}
    typer.echo(AdminClient(admin_url, admin_token).call("POST", "projects", json=members)["id"])


@app.command()
def update(
    tenant: Tenant,
    name: Annotated[str | None, typer.Option(help="A new name. Its id, budget and usage stay.")] = None,
    limits: Limits = None,
    models: Models = None,
    denied: Denied = None,
    providers: Providers = None,
    labels: Labels = None,
    priority: Priority = None,
    suspended: Annotated[bool | None, typer.Option("--suspend/--resume", help="Refuse its requests.")] = None,
    clear: Annotated[list[Setting] | None, typer.Option(help="Unset this. Repeatable.")] = None,
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """Change a tenant. Each option that is given replaces that whole setting."""
    members: Json = {setting.value: None for setting in clear or ()}
    members |= _settings(limits, models, denied, providers, labels, priority)
    members |= _given(name=name, suspended=suspended)
    if not members:
        fail("give something to change; see --help")
    client = AdminClient(admin_url, admin_token)
    _print_tenants([client.call("POST", "projects", client.project_id(tenant), json=members)])


@app.command("list")
def list_tenants(
    archived: Annotated[bool, typer.Option("--archived", help="Show archived ones too.")] = False,
    format: Format = "table",
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """List the tenants, those of the config file too."""
    projects = list(
        AdminClient(admin_url, admin_token).each("projects", include_archived=json.dumps(archived))
    )
    (print_json if format == "json" else _print_tenants)(projects)


@app.command()
def show(
    tenant: Tenant,
    format: Format = "table",
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """Show a tenant, and how much of each limit it has used."""
    client = AdminClient(admin_url, admin_token)
    project = client.call("GET", "projects", client.project_id(tenant))
    statuses = client.call("GET", "projects", project["id"], "limits")["data"]
    if format == "json":
        print_json(project | {"use": statuses})
    else:
        _print_tenants([project])
        print_use_of_limits(statuses)


@app.command()
def archive(
    tenant: Tenant,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """End a tenant for good: its keys and batches stop, and its usage stays."""
    client = AdminClient(admin_url, admin_token)
    project_id = client.project_id(tenant)
    if not yes:
        typer.confirm(f"Archive {project_id}? This cannot be undone", abort=True)
    _print_tenants([client.call("POST", "projects", project_id, "archive")])


@app.command()
def audit(
    tenant: Annotated[str | None, typer.Argument(help="Only this tenant, by name or id.")] = None,
    last: Annotated[int, typer.Option(help="How many changes to show.", min=1)] = 50,
    format: Format = "table",
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """Show the latest changes to tenants and keys."""
    client = AdminClient(admin_url, admin_token)
    only = {"project_ids": client.project_id(tenant)} if tenant else {}
    events = list(islice(client.each("audit_logs", **only), last))
    if format == "json":
        print_json(events)
    else:
        print_table(("time", "event", "tenant", "id", "change"), map(_event_row, events), "No changes.")


def _settings(
    limits: Limits, models: Models, denied: Denied, providers: Providers, labels: Labels, priority: Priority
) -> Json:
    """The members of a project for the options that `create` and `update` share."""
    if not all("=" in label for label in labels or ()):
        fail("--label takes NAME=VALUE")
    return _given(
        limits=limits and [parse_limit(text) for text in limits],
        labels=labels and dict(label.split("=", 1) for label in labels),
        models=models,
        deniedModels=denied,
        providers=providers,
        priority=priority,
    )


def _given(**members: object) -> Json:
    return {name: value for name, value in members.items() if value not in (None, [])}


def _print_tenants(projects: list[Json]) -> None:
    headings = ("id", "name", "status", "priority", "models", "providers", "limits", "labels")
    print_table(headings, map(_tenant_row, projects), "No tenants.")


def _tenant_row(project: Json) -> tuple[object, ...]:
    status = "suspended" if project["suspended"] and project["status"] == "active" else project["status"]
    if project["models"] is not None:
        models = " ".join(project["models"]) or "none"
    else:
        models = " ".join(("all but", *project["deniedModels"])) if project["deniedModels"] else "all"
    return (
        project["id"],
        project["name"],
        f"{status}, in the config file" if project["read_only"] else status,
        project["priority"],
        models,
        " ".join(project["providers"]),
        spell_limits(project["limits"]),
        " ".join(f"{name}={value}" for name, value in project["labels"].items()),
    )


def _event_row(event: Json) -> tuple[object, ...]:
    details = event[event["type"]]
    change = details.get("changes_requested") or details.get("data")
    shown = json.dumps(change, ensure_ascii=False) if change else ""
    return iso_time(event["effective_at"]), event["type"], event["project"]["name"], details["id"], shown
