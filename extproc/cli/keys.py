"""`extproc key`."""

import secrets

import typer


def key() -> None:
    """Make an API key, and the hash that goes under a tenant's `keys`."""
    from extproc.tenants.records import key_digest

    secret = "sk-" + secrets.token_urlsafe(32)
    typer.echo(f"key:  {secret}\nhash: sha256:{key_digest(secret)}")
    typer.echo("Give the key to the tenant and put the hash in the config. Neither is stored.", err=True)
