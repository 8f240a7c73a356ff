"""`extproc key`."""

import time
from typing import Annotated

import typer

from extproc.cli.admin_client import AdminClient, Json, one_of
from extproc.cli.common import DEFAULT_ADMIN_URL, AdminToken, AdminUrl, fail
from extproc.cli.limit_text import Limits, parse_limit, spell_limits
from extproc.cli.tables import Format, iso_time, print_json, print_table
from extproc.cli.tenants import Tenant
from extproc.domain.times import span_seconds, unix_time

app = typer.Typer()

_EXPIRY_HELP = "A UTC date or time (2027-03-01), a span (90m, 12h, 30d), or never."

Key = Annotated[str, typer.Argument(help="The key's name or id.")]
Expires = Annotated[str | None, typer.Option(help=_EXPIRY_HELP, metavar="TIME")]


@app.callback(invoke_without_command=True)
def key(context: typer.Context) -> None:
    """Manage API keys. With no command, make a key and the hash that goes under a tenant's `keys`."""
    if context.invoked_subcommand:
        return
    from extproc.tenants.records import key_digest, new_secret

    secret = new_secret()
    typer.echo(f"key:  {secret}\nhash: sha256:{key_digest(secret)}")
    typer.echo("Give the key to the tenant and put the hash in the config. Neither is stored.", err=True)


@app.command()
def create(
    tenant: Tenant,
    name: Annotated[str, typer.Argument(help="What will use the key. It names the service account too.")],
    expires: Expires = None,
    limits: Limits = None,
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """Make a key on a running gateway, and print its secret."""
    body = _terms(expires, limits) | {"name": name}
    client = AdminClient(admin_url, admin_token)
    accounts = ("projects", client.project_id(tenant), "service_accounts")
    if account := next((each for each in client.each(*accounts) if each["name"] == name), None):
        made = client.call("POST", *accounts, account["id"], "api_keys", json=body)
    else:
        made = client.call("POST", *accounts, json=body)["api_key"]
    typer.echo(made["value"])
    typer.echo(f"Made {made['id']}. Only its hash is stored, so it cannot be shown again.", err=True)


@app.command("list")
def list_keys(
    tenant: Tenant,
    revoked: Annotated[bool, typer.Option("--revoked", help="Show revoked ones too.")] = False,
    format: Format = "table",
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """List a tenant's keys, and when each was last used."""
    client = AdminClient(admin_url, admin_token)
    query = {"status": "all"} if revoked else {}
    keys = list(client.each("projects", client.project_id(tenant), "api_keys", **query))
    (print_json if format == "json" else _print_keys)(keys)


@app.command()
def update(
    tenant: Tenant,
    key: Key,
    expires: Expires = None,
    limits: Limits = None,
    no_limits: Annotated[bool, typer.Option("--no-limits", help="Lift the key's own limits.")] = False,
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """Change a key's expiry or its own limits."""
    body = ({"limits": None} if no_limits else {}) | _terms(expires, limits)
    if not body:
        fail("give --expires, --limit or --no-limits")
    client = AdminClient(admin_url, admin_token)
    _print_keys([client.call("POST", *_path_of(client, tenant, key), json=body)])


@app.command()
def revoke(
    tenant: Tenant, key: Key, admin_url: AdminUrl = DEFAULT_ADMIN_URL, admin_token: AdminToken = None
) -> None:
    """End a key on every replica, and cancel its batches."""
    client = AdminClient(admin_url, admin_token)
    typer.echo(f"Revoked {client.call('DELETE', *_path_of(client, tenant, key))['id']}.")


def _path_of(client: AdminClient, tenant: str, key: str) -> tuple[str, ...]:
    keys = ("projects", client.project_id(tenant), "api_keys")
    named = [each["id"] for each in client.each(*keys) if each["name"] == key]
    return (*keys, one_of(named, key, "key"))


def _terms(expires: str | None, limits: list[str] | None) -> Json:
    terms: Json = {"limits": [parse_limit(text) for text in limits]} if limits else {}
    if expires is not None:
        terms["expires_in_seconds"] = None if expires == "never" else _seconds_until(expires)
    return terms


def _seconds_until(text: str) -> int:
    try:
        seconds = span_seconds(text) or unix_time(text) - int(time.time())
    except ValueError:
        fail(f"cannot read `{text}` for --expires. {_EXPIRY_HELP}")
    if seconds <= 0:
        fail("--expires must be in the future")
    return seconds


def _print_keys(keys: list[Json]) -> None:
    rows = (
        (
            key["id"],
            key["name"],
            key["redacted_value"],
            "revoked" if key["deleted_at"] else key["status"],
            iso_time(key["expires_at"]),
            iso_time(key["last_used_at"]) or "not on record",
            spell_limits(key["limits"]),
        )
        for key in keys
    )
    print_table(("id", "name", "secret", "status", "expires", "last used", "limits"), rows, "No keys.")
