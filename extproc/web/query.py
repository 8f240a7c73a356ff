"""Reads a request's query. What is wrong gets a 400 that names the parameter."""

from collections.abc import Collection

from aiohttp import web

from extproc.domain.ledger import MAX_TIME
from extproc.domain.values import Refusal


def integer(request: web.Request, name: str, default: int | None, low: int = 0, high: int = MAX_TIME) -> int:
    given = request.query.get(name)
    if given is None and default is not None:
        return default
    if given is None or not (given.isdecimal() and len(given) < 20 and low <= int(given) <= high):
        raise invalid(f"`{name}` must be a whole number from {low} to {high}.")
    return int(given)


def choice(request: web.Request, name: str, allowed: Collection[str], default: str = "") -> str:
    return next(iter(several(request, name, allowed)), default)


def flag(request: web.Request, name: str) -> bool:
    return choice(request, name, ("true", "false")) == "true"


def several(request: web.Request, name: str, allowed: Collection[str] | None = None) -> list[str]:
    """The values of a parameter that may be repeated. OpenAI's SDKs add brackets to its name."""
    values = list(dict.fromkeys([*request.query.getall(name, ()), *request.query.getall(f"{name}[]", ())]))
    if allowed is not None and any(value not in allowed for value in values):
        raise invalid(f"`{name}` must be one of: {', '.join(allowed)}.")
    return values


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_parameter", message)
