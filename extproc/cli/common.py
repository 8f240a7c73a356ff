"""What the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

from extproc.config import ConfigError


def option(name: str, help: str, metavar: str | None = None) -> Any:
    """A flag with its EXTPROC_* variable."""
    variable = "EXTPROC_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=help, metavar=metavar)


def repeatable(flag: str, help: str, metavar: str = "NAME") -> Any:
    return typer.Option(flag, help=f"{help} Repeatable.", metavar=metavar)


AdminToken = Annotated[str | None, option("admin-token", "Opens the admin routes.", "TOKEN")]
AdminUrl = Annotated[str, option("admin-url", "A running sidecar's admin listener.", "URL")]
DEFAULT_ADMIN_URL = "http://127.0.0.1:9090"
ApiKey = Annotated[str | None, option("api-key", "A tenant's key.", "KEY")]
GatewayUrl = Annotated[str, option("url", "The gateway.", "URL")]
DEFAULT_GATEWAY_URL = "http://127.0.0.1:8080/v1"


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns an error that the user can put right into one line, in place of a traceback."""
    try:
        yield
    except (ConfigError, OSError) as error:
        fail(str(error))
