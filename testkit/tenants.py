"""Tenants whose key is their name with a prefix."""

import secrets

from extproc.tenants.records import key_digest


def key_of(name):
    return f"sk-secret-of-{name}"


def _key(name):
    return {"hash": f"sha256:{key_digest(key_of(name))}", "name": f"{name}-key"}


def tenant(name, *limits, **rules):
    return {"name": name, "keys": [_key(name)], "limits": list(limits), **rules}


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


def keyed_tenant(name, *limits, **keys):
    """A tenant with named keys, each given as its list of limits. A key's secret is key_of("TENANT-KEY")."""
    entries = [_key(f"{name}-{key}") | {"name": key, "limits": own} for key, own in keys.items()]
    return {"name": name, "limits": list(limits), "keys": entries}
