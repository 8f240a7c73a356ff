"""`extproc requests`."""

import asyncio
import json
import time
from typing import Annotated, Any

import typer

from extproc.cli.common import DEFAULT_ADMIN_URL, AdminToken, AdminUrl, plain_errors

POLL_SECONDS = 0.5
_HEADINGS = ("TIME", "ID", "STATUS", "TENANT", "MODEL", "INPUT", "OUTPUT", "SECONDS", "ENDPOINT")
_LINE = "{:<8}  {:<28}  {:<6}  {:<12}  {:<24}  {:>7}  {:>7}  {:>7}  {}"


def requests(
    model: Annotated[str, typer.Option(help="An alias or a served name.")] = "",
    tenant: Annotated[str, typer.Option(help="Only this tenant's, by name or id.")] = "",
    request_id: Annotated[str, typer.Option("--id", help="The reply's x-request-id, or the client's.")] = "",
    failed: Annotated[bool, typer.Option("--failed", help="Only failures.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print each request as it ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Whole records, one to a line.")] = False,
    admin_url: AdminUrl = DEFAULT_ADMIN_URL,
    admin_token: AdminToken = None,
) -> None:
    """List a running sidecar's recent requests."""
    state = "failed" if failed else "finished" if follow else "all"
    query = {"model": model, "tenant": tenant, "id": request_id, "state": state, "limit": "1000"}
    query["bodies"] = json.dumps(as_json)
    with plain_errors():
        asyncio.run(_print_records(f"{admin_url.rstrip('/')}/requests", admin_token, query, follow, as_json))


async def _print_records(
    url: str, token: str | None, query: dict[str, str], follow: bool, as_json: bool
) -> None:
    from extproc.cli.http_client import call

    async def fetch() -> list[dict[str, Any]]:
        async with call("GET", url, token, params=query) as reply:
            page = await reply.json()
        for replica in page["unreachable_replicas"]:
            typer.echo(f"warning: the replica {replica} did not answer", err=True)
        return list(page["records"])

    records = await fetch()
    if not records and not follow:
        typer.echo("No recorded request matches.", err=True)
    elif not as_json:
        typer.echo(_LINE.format(*_HEADINGS))
    printed: set[str] = set()
    while True:
        for record in records:
            if record["id"] not in printed:
                typer.echo(json.dumps(record) if as_json else _line(record))
        if not follow:
            return
        printed = {record["id"] for record in records}
        await asyncio.sleep(POLL_SECONDS)
        records = await fetch()


def _line(record: dict[str, Any]) -> str:
    usage = record["usage"] or {}
    seconds = record["timings"]["duration_seconds"]
    cells = (
        time.strftime("%H:%M:%S", time.localtime(record["timestamp"])),
        record["id"],
        record["status_code"] or "open",
        record.get("tenant_name", record["tenant"]),  # release 1 gives only the id
        record["model"] or "-",
        usage.get("input", "-"),
        usage.get("output", "-"),
        "-" if seconds is None else f"{seconds:.2f}",
        f"{record['endpoint'] or '-'}  {record['error_code'] or ''}".strip(),
    )
    # A client chooses the model's name, and must not get to steer the terminal with it.
    return _LINE.format(*(text if text.isprintable() else ascii(text)[1:-1] for text in map(str, cells)))
