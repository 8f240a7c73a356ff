"""Tenants whose key is their name with a prefix."""

from extproc.tenants.records import key_digest


def key_of(name):
    return f"sk-secret-of-{name}"


def tenant(name, *limits, **rules):
    key = {"hash": f"sha256:{key_digest(key_of(name))}", "name": f"{name}-key"}
    return {"name": name, "keys": [key], "limits": list(limits), **rules}


def signed(name):
    return {"authorization": f"Bearer {key_of(name)}"}
