"""`extproc batch run`."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from extproc.cli.common import DEFAULT_GATEWAY_URL, ApiKey, GatewayUrl, fail, plain_errors

if TYPE_CHECKING:
    from rich.progress import Progress

Json = dict[str, Any]
T = TypeVar("T")

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 600
CAUSES_SHOWN = 5
_ENDED = ("completed", "failed", "expired", "cancelled")

app = typer.Typer(help="Run batches on a gateway.", no_args_is_help=True)


@app.command()
def run(
    file: Annotated[
        Path, typer.Argument(help="Requests, in OpenAI's batch format.", dir_okay=False, exists=True)
    ],
    url: GatewayUrl = DEFAULT_GATEWAY_URL,
    api_key: ApiKey = None,
    output: Annotated[Path | None, typer.Option(help="For the results (FILE.output.jsonl).")] = None,
    errors: Annotated[Path | None, typer.Option(help="For failed lines (FILE.errors.jsonl).")] = None,
    resume: Annotated[
        str | None, typer.Option(help="Follow this batch of FILE instead.", metavar="ID")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace earlier results.")] = False,
) -> None:
    """Upload a file, run it as a batch and save the results. Exits with 1 unless every line succeeded."""
    targets = {
        "output_file_id": output or file.with_suffix(".output.jsonl"),
        "error_file_id": errors or file.with_suffix(".errors.jsonl"),
    }
    if len({path.resolve() for path in (file, *targets.values())}) < 3:
        fail("the input, --output and --errors must be three different files")
    for path in targets.values():
        if path.exists() and not (force and path.is_file()):
            fail(f"{path} exists; name another file, or give --force to replace one")
        if not path.parent.is_dir():
            fail(f"the folder {path.parent} does not exist")
    with plain_errors():
        batch = asyncio.run(_Client(url, api_key).run(file, targets, resume))
    counts = batch["request_counts"]
    typer.echo(f"{batch['status']}: {counts['completed']} of {counts['total']} lines succeeded")
    for key, path in targets.items():
        if batch[key]:
            typer.echo(f"saved {path}")
    causes = [(error["line"], error["message"]) for error in (batch["errors"] or {}).get("data", [])]
    if batch["error_file_id"]:
        with targets["error_file_id"].open("rb") as lines:
            causes += [_cause(json.loads(line)) for line in islice(lines, CAUSES_SHOWN)]
    for number, message in causes[:CAUSES_SHOWN]:
        typer.echo(f"line {number}: {message}" if number else message, err=True)
    if batch["status"] != "completed" or counts["completed"] < counts["total"]:
        raise typer.Exit(1)


def _cause(result: Json) -> tuple[int, str]:
    reply = result["response"]
    message = (
        f"{reply['status_code']} {json.dumps(reply['body']):.200}" if reply else result["error"]["message"]
    )
    return result["line"], message


class _Client:
    """Takes one file through a gateway's Files and Batch API."""

    def __init__(self, url: str, key: str | None) -> None:
        from extproc.cli.http_client import call

        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._call = partial(call, token=key)

    async def run(self, file: Path, targets: dict[str, Path], batch_id: str | None) -> Json:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        if batch_id is None:
            batch_id = await self._submit(file)
            typer.echo(
                f"It runs on if you stop this command. To follow it again: --resume {batch_id}", err=True
            )
        batch = await self._json("GET", f"/batches/{batch_id}")
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)
        ) as bar:
            batch = await self._follow(batch, bar)
        for key, path in targets.items():
            if batch[key]:
                await _through_outages(partial(self._download, batch[key], path))
            else:
                path.unlink(missing_ok=True)  # an earlier run's, which --force let us replace
        return batch

    async def _submit(self, file: Path) -> str:
        from aiohttp import FormData

        endpoint = _endpoint_of(file)
        with file.open("rb") as content:
            form = FormData({"purpose": "batch"})
            form.add_field("file", content, filename=file.name)
            uploaded = await self._json("POST", "/files", data=form)
        order = {"input_file_id": uploaded["id"], "endpoint": endpoint, "completion_window": "24h"}
        return str((await self._json("POST", "/batches", json=order))["id"])

    async def _follow(self, batch: Json, bar: "Progress") -> Json:
        task = bar.add_task("", total=None)
        while True:
            counts = batch["request_counts"]
            done = counts["completed"] + counts["failed"] + counts.get("cancelled", 0)
            bar.update(task, description=batch["status"], total=counts["total"] or None, completed=done)
            if batch["status"] in _ENDED:
                return batch
            await asyncio.sleep(POLL_SECONDS)
            batch = await _through_outages(partial(self._json, "GET", f"/batches/{batch['id']}"))

    async def _download(self, file_id: str, path: Path) -> None:
        draft = path.with_name(f".{file_id}.part")
        try:
            async with self._call("GET", f"{self._url}/files/{file_id}/content") as reply:
                with draft.open("wb") as out:
                    async for chunk in reply.content.iter_any():
                        out.write(chunk)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    async def _json(self, method: str, path: str, **options: Any) -> Json:
        async with self._call(method, self._url + path, **options) as reply:
            return dict(await reply.json())


async def _through_outages(step: Callable[[], Awaitable[T]]) -> T:
    """Repeats a step while the gateway is unavailable, for `OUTAGE_SECONDS` at most."""
    from extproc.cli.http_client import Unavailable

    for _ in range(int(OUTAGE_SECONDS / POLL_SECONDS)):
        try:
            return await step()
        except Unavailable:
            await asyncio.sleep(POLL_SECONDS)
    return await step()


def _endpoint_of(file: Path) -> str:
    """The endpoint of the file's first good line. With none, any will do: the gateway says what is wrong."""
    from extproc.batch.reader import ENDPOINTS, MAX_INPUT_BYTES, BadInput, InputReader

    readers = {endpoint: InputReader(endpoint, MAX_INPUT_BYTES) for endpoint in ENDPOINTS}
    good: list[tuple[int, str]] = []
    with file.open("rb") as content:
        for piece in chain(iter(partial(content.read, 65536), b""), [b""]):
            for endpoint, reader in readers.items():
                with suppress(BadInput):
                    good += [
                        (line.number, endpoint) for line in reader.feed(piece) if line.state == "pending"
                    ]
            if good:
                return min(good)[1]
    return "/v1/chat/completions"
