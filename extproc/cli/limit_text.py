"""A limit as a command takes and shows it: `spend=500/month`, or `tokens=50000/minute,model=chat`."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from extproc.cli.common import fail
from extproc.cli.tables import iso_time, print_table

Json = dict[str, Any]

_KINDS = ("requests", "tokens", "spend", "concurrent")
_FORM = re.compile(
    rf"(?P<kind>{'|'.join(_KINDS)})=(?P<size>\d{{1,18}}(\.\d+)?)(/(?P<per>\w+))?"
    r"(,model=(?P<model>[^,]+))?(?P<report_only>,reportOnly)?"
)
_EXAMPLES = "spend=500/month, tokens=50000/minute,model=chat, requests=100/hour,reportOnly or concurrent=32"

Limits = Annotated[
    list[str] | None,
    typer.Option("--limit", help=f"Repeatable; replaces all limits. Such as {_EXAMPLES}.", metavar="LIMIT"),
]


def parse_limit(text: str) -> Json:
    """Gives the config file's form, which the gateway checks."""
    found = _FORM.fullmatch(text)
    if found is None:
        fail(f"cannot read the limit `{text}`. Write it like {_EXAMPLES}.")
    size = found["size"]
    return {
        found["kind"]: int(size) if size.isdecimal() else size,
        "per": found["per"],
        "model": found["model"],
        "reportOnly": bool(found["report_only"]),
    }


def spell_limits(limits: Iterable[Json]) -> str:
    return " ".join(map(_spell, limits))


def print_use_of_limits(statuses: list[Json]) -> None:
    """`statuses` are as `/v1/me` gives them."""
    rows = (
        (
            status["kind"] + (" (report only)" if status["report_only"] else ""),
            status["per"],
            status["model"],
            status["key"],
            _amount(status["used"]),
            _amount(status["size"]),
            iso_time(status["resets_at"]),
        )
        for status in statuses
    )
    print_table(("limit", "per", "model", "key", "used", "size", "resets"), rows, if_empty="No limits.")


def _amount(value: float) -> str:
    """To the millionth, as costs are shown, and never with an exponent."""
    return f"{value:,.6f}".rstrip("0").removesuffix(".")


def _spell(limit: Json) -> str:
    text = next(f"{kind}={limit[kind]}" for kind in _KINDS if kind in limit)
    text += f"/{limit['per']}" if "per" in limit else ""
    text += f",model={limit['model']}" if "model" in limit else ""
    return text + (",reportOnly" if limit.get("reportOnly") else "")
