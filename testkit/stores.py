"""A store on either database, which a test can also reach behind the product's back."""

import json
import sqlite3
import subprocess
from contextlib import closing

import psycopg

from extproc.store.drivers import SQLITE_FILE, driver_for
from testkit.product import EXTPROC, TRUST_NOBODY, chat
from testkit.waiting import wait_for

ENDED = ("completed", "failed", "expired", "cancelled")


class Store:
    def __init__(self, *, directory=None, url=None):
        self.directory, self.url = directory, url
        self.flags = ("--database", url) if url else ("--data-dir", str(directory))

    def driver(self):
        return driver_for(self.url, self.directory and str(self.directory))

    def connect(self):
        if self.url:
            return psycopg.connect(self.url, autocommit=True)
        return sqlite3.connect(self.directory / SQLITE_FILE, timeout=30, isolation_level=None)

    def sql(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None


def sdk(address, key="none"):
    """The official client, made to refuse any reply that does not match its types."""
    import openai  # slow, and every run of the tests imports this module

    return openai.OpenAI(
        base_url=f"http://{address}/v1",
        api_key=key,
        admin_api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(verify=TRUST_NOBODY),
        _strict_response_validation=True,
    )


def usage_of(sidecar, **query):
    """The ledger's one row for these filters; empty if it has none."""
    reply = sidecar.admin.get("/usage", params=query)
    return next(iter(reply.json()["data"]), {}) if reply.status_code == 200 else {}


def infer(gateway, times):
    for _ in range(times):
        assert gateway.http.post("/v1/chat/completions", json=chat()).status_code == 200


def wait_until_written(gateway):
    gateway.wait_until_idle()
    wait_for(
        lambda: gateway.metric("extproc_database_up") and not gateway.metric("extproc_ledger_unwritten_rows"),
        30,
    )


def command(*arguments, **options):
    return subprocess.run([*EXTPROC, *map(str, arguments)], capture_output=True, text=True, **options)


def request_line(custom_id, body=None, url="/v1/chat/completions", **fields):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or chat(custom_id), **fields}
    return json.dumps(line, ensure_ascii=False)


def jsonl(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def submit(client, content, endpoint="/v1/chat/completions", **options):
    data = content if isinstance(content, bytes) else jsonl(content)
    file = client.files.create(file=("input.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def batch_when(client, batch, condition, timeout=60):
    seen = [batch]

    def check():
        seen[0] = client.batches.retrieve(batch.id)
        return condition(seen[0])

    wait_for(check, timeout, lambda: seen[0])
    return seen[0]


def finish(client, batch, timeout=60):
    """The ended batch and the lines of its two files, once they are seen to agree with its counts."""
    batch = batch_when(client, batch, lambda now: now.status in ENDED, timeout)
    output, errors = (
        [json.loads(line) for line in client.files.content(file_id).text.splitlines()] if file_id else []
        for file_id in (batch.output_file_id, batch.error_file_id)
    )
    counts = batch.request_counts
    assert (len(output), len(errors)) == (counts.completed, counts.failed + counts.cancelled)
    assert len({line["line"] for line in output + errors}) == len(output + errors) == counts.total
    return batch, output, errors
