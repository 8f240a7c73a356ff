"""The changes made to a request on its way to a server. Those to the body are undone in the response."""

from msgspec import Struct

from extproc.config.schema import Config
from extproc.domain.values import Pick
from extproc.exchange import headers as names
from extproc.fleet.engines import Engine
from extproc.formats.apis import Api
from extproc.formats.body_decoder import ResponseEdits
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.request import ParsedRequest, with_model, with_stream_options


class HeaderChanges(Struct, frozen=True):
    setting: dict[str, str]
    removing: tuple[str, ...]


def rewrite_headers(
    tenant: str, pick: Pick | None, *, replaces_credentials: bool, api_key: str | None
) -> HeaderChanges:
    """Sets our own headers, whatever the client sent. `api_key` is lent only in place of credentials."""
    setting = {names.TENANT: names.header_text(tenant)}
    removing = [*names.OWNED, "accept-encoding"]
    if pick:
        setting[names.DESTINATION] = ",".join((pick.endpoint, *pick.fallbacks))
        setting[names.POOL] = pick.pool
    if replaces_credentials:
        removing += names.CREDENTIALS
        if api_key:
            setting["authorization"] = f"Bearer {api_key}"
    return HeaderChanges(setting, tuple(name for name in removing if name not in setting))


def rewrite_body(
    body: bytes,
    api: Api,
    parsed: ParsedRequest,
    served_model: str,
    engine: Engine,
    config: Config,
    response_is_editable: bool,
) -> tuple[bytes, ResponseEdits]:
    """Puts in the served name, and asks for usage. Gives the very same object if nothing changes.

    Raises InvalidJson if the body is too irregular to take the served name.
    """
    alias = parsed.model if served_model != parsed.model else ""
    if alias:
        body = with_model(body, served_model)
    options = _usage_options(api, parsed, engine, config) if response_is_editable else []
    try:
        asking = with_stream_options(body, *options) if options else body
    except InvalidJson:  # too irregular to splice: the stream is counted by estimate
        asking = body
    if asking is body:
        return body, ResponseEdits(alias)
    hide_usage = "include_usage" in options
    # The client's own `continuous_usage_stats` did nothing until we added `include_usage`.
    hide_running = "continuous_usage_stats" in options or (hide_usage and parsed.wants_running_usage)
    return asking, ResponseEdits(alias, hide_usage, hide_running)


def _usage_options(api: Api, parsed: ParsedRequest, engine: Engine, config: Config) -> list[str]:
    """The members of `stream_options` that we need and the client did not set."""
    if not (parsed.stream and api.dialect.takes_stream_options) or engine.reports_usage_unasked:
        return []
    options = [] if parsed.wants_usage else ["include_usage"]
    if config.requests.continuous_usage and engine.supports_running_usage and not parsed.wants_running_usage:
        options.append("continuous_usage_stats")
    return options
