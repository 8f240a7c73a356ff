"""The `extproc` command. Each command imports what it needs only when it runs, so that `--help` is quick."""

import typer

from extproc.cli import batch, doctor, keys, requests, serve, store, tenants, usage

app = typer.Typer(
    help="Makes a stock Envoy an LLM gateway: routing, metering, limits and batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serve.serve,
    serve.up,
    serve.demo,
    serve.check,
    usage.usage,
    requests.requests,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(tenants.app, name="tenant")
app.add_typer(keys.app, name="key")
app.add_typer(batch.app, name="batch")
app.add_typer(store.app, name="store")


def main() -> None:
    app(prog_name="extproc")
