"""Reads a request's body into its exchange, as JSON or as a form."""

from msgspec.structs import replace

from extproc.exchange import checks
from extproc.exchange.exchange import Exchange
from extproc.fleet.catalog import Catalog
from extproc.formats.form_request import read_form
from extproc.formats.forms import InvalidForm, is_form
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.request import read_request
from extproc.telemetry import Faults


def read_body(exchange: Exchange, body: bytes | None, faults: Faults) -> None:
    """Raises Refusal if it cannot be read, and may not pass unread."""
    if not body:
        return
    api = exchange.api
    shown = body
    try:
        if api.takes_forms and is_form(exchange.head.content_type):
            parsed, shown = read_form(body, exchange.head.content_type, api.dialect)
        else:
            parsed = read_request(body, api.dialect)
        exchange.note_parsed(parsed)
    except (InvalidJson, InvalidForm) as error:
        if not _may_pass_unread(exchange):
            faults.parse_failures["request"] += 1
            raise checks.unreadable_body(error, exchange.head.content_encoding) from None
    finally:
        exchange.note_body(shown, len(body))


def excuse_unknown_model(exchange: Exchange, catalog: Catalog) -> None:
    """Where a lenient API's request may name any model, sends it on as that of an unknown route."""
    model = exchange.parsed.model
    if model and _is_lenient(exchange) and not checks.is_served(catalog, model):
        exchange.api = replace(exchange.api, kind="unknown")


def _may_pass_unread(exchange: Exchange) -> bool:
    if not exchange.api.names_model or _is_lenient(exchange):
        return True
    is_opaque = bool(exchange.head.content_encoding) or is_form(exchange.head.content_type)
    return is_opaque and not exchange.config.enforcing


def _is_lenient(exchange: Exchange) -> bool:
    return exchange.api.is_lenient and checks.is_open(exchange.config, exchange.head.path)
