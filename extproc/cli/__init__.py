"""The `extproc` command. Each command imports what it needs only when it runs, so that `--help` is quick."""

import typer

from extproc.cli import batch, diagnosis, keys, recorded, running, store, usage

app = typer.Typer(
    help="Makes a stock Envoy an LLM gateway: routing, metering, limits and batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    running.serve,
    running.up,
    running.demo,
    running.check,
    keys.key,
    usage.usage,
    recorded.requests,
    diagnosis.doctor,
):
    app.command()(command)
app.add_typer(batch.app, name="batch")
app.add_typer(store.app, name="store")


def main() -> None:
    app(prog_name="extproc")
