"""The `extproc` command. Each command imports what it needs only when it runs, so that `--help` is quick."""

import typer

from extproc.cli import diagnosis, keys, recorded, running, stored

app = typer.Typer(
    help="Makes a stock Envoy an LLM gateway: routing, metering, limits and batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (running.serve, running.up, running.demo, running.check, keys.key):
    app.command()(command)
for module in (stored, recorded, diagnosis):
    module.register(app)


def main() -> None:
    app(prog_name="extproc")
