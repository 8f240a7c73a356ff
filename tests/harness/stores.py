"""A store on either database, which a test can also reach behind the product's back."""

import hashlib
import sqlite3
import subprocess
from contextlib import closing

import openai
import psycopg

from extproc.store.drivers import SQLITE_FILE, driver_for
from tests.harness.product import EXTPROC

KINDS = ("sqlite", "postgres")


class Store:
    def __init__(self, *, directory=None, url=None):
        self.directory, self.url = directory, url
        self.flags = ("--database", url) if url else ("--data-dir", str(directory))

    def driver(self):
        return driver_for(self.url, self.directory and str(self.directory))

    def connect(self):
        if self.url:
            return psycopg.connect(self.url, autocommit=True)
        return sqlite3.connect(self.directory / SQLITE_FILE, 30, isolation_level=None)

    def sql(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None


def tenant(name, **rules):
    """Its key is its name."""
    key = {"hash": f"sha256:{hashlib.sha256(name.encode()).hexdigest()}", "name": f"{name}-key"}
    return {"name": name, "keys": [key], **rules}


def sdk(address, key="none"):
    """The official client, made to refuse any reply that does not match its types."""
    return openai.OpenAI(
        base_url=f"http://{address}/v1",
        api_key=key,
        admin_api_key=key,
        max_retries=0,
        _strict_response_validation=True,
    )


def usage_of(sidecar, **query):
    """The ledger's one row for these filters; empty if it has none."""
    reply = sidecar.admin.get("/usage", params=query)
    return next(iter(reply.json()["data"]), {}) if reply.status_code == 200 else {}


def command(*arguments, **options):
    return subprocess.run([*EXTPROC, *map(str, arguments)], capture_output=True, text=True, **options)
