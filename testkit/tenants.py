"""Tenants whose key is their name with a prefix."""

import secrets

from extproc.tenants.records import key_digest


def key_of(name):
    return f"sk-secret-of-{name}"


def tenant(name, *limits, **rules):
    key = {"hash": f"sha256:{key_digest(key_of(name))}", "name": f"{name}-key"}
    return {"name": name, "keys": [key], "limits": list(limits), **rules}


def signed(name):
    return bearer(key_of(name))


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def usd(cents):
    """A spend limit, as OpenAI's admin API takes it."""
    return {"currency": "USD", "interval": "month", "threshold_amount": cents}


def onboard(organization, name=None, **members):
    """Makes a project with one key, through the SDK's admin client. Gives the project and the key."""
    project = organization.projects.create(name=name or f"team {secrets.token_hex(4)}", extra_body=members)
    return project, organization.projects.service_accounts.create(project.id, name="app").api_key
