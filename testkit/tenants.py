"""Tenants whose key is their name with a prefix."""

from extproc.tenants.directory import key_digest


def key_of(name):
    return f"sk-secret-of-{name}"


def tenant(name, *limits, **rules):
    return {"name": name, "keys": [f"sha256:{key_digest(key_of(name))}"], "limits": list(limits), **rules}


def signed(name):
    return {"authorization": f"Bearer {key_of(name)}"}
