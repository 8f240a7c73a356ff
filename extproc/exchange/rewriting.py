"""The changes made to a request on its way to a server. Those to the body are undone in the response."""

from collections.abc import Collection
from itertools import filterfalse
from urllib.parse import quote

from msgspec import Struct

from extproc.config.schema import Config
from extproc.domain.values import Pick
from extproc.exchange import headers as names
from extproc.exchange.screening import Screening
from extproc.fleet.engines import Engine
from extproc.formats.apis import Api, usual_spelling
from extproc.formats.body_decoder import ResponseEdits
from extproc.formats.engine_controls import drop_fields
from extproc.formats.form_request import edit_form
from extproc.formats.jsonbytes import InvalidJson, set_member
from extproc.formats.request import ParsedRequest, with_model, with_settings, with_stream_options


class HeaderChanges(Struct, frozen=True):
    setting: dict[str, str]
    removing: tuple[str, ...]

    def also_setting(self, more: dict[str, str]) -> "HeaderChanges":
        return HeaderChanges(self.setting | more, tuple(name for name in self.removing if name not in more))


def rewrite_headers(
    tenant: str,
    pick: Pick | None,
    screening: Screening,
    engine: Engine,
    *,
    target: str | None,
    replaces_credentials: bool,
    api_key: str | None,
) -> HeaderChanges:
    """Sets our own headers, whatever the client sent. `api_key` is lent only in place of credentials."""
    setting = {names.TENANT: names.header_text(tenant)}
    removing = [*names.OWNED, "accept-encoding", *screening.dropped_headers]
    if engine.priority_header and screening.priority is not None:
        setting[engine.priority_header] = str(engine.priority_sign * screening.priority)
    if target:
        setting[":path"] = target
    if pick:
        setting[names.DESTINATION] = ",".join((pick.endpoint, *pick.fallbacks))
        setting[names.POOL] = pick.pool
        if pick.rank is not None:
            setting[names.RANK] = str(pick.rank)
    if replaces_credentials:
        removing += names.CREDENTIALS
        if api_key:
            setting["authorization"] = f"Bearer {api_key}"
    return HeaderChanges(setting, tuple(filterfalse(setting.__contains__, removing)))


def respelled_target(api: Api, path: str, query: str, engine: Engine) -> str | None:
    """The path and query with `/v1` added or taken off, if the engine needs that.

    A server that we do not recognise may have paths of its own, so it gets the client's.
    """
    usual = usual_spelling(api, path)
    if usual == path or not engine.name or path in engine.own_paths:
        return None
    return f"{quote(usual)}?{query}" if query else quote(usual)


def rewrite_body(
    body: bytes,
    api: Api,
    parsed: ParsedRequest,
    served_model: str,
    engine: Engine,
    config: Config,
    response_is_editable: bool,
    dropped_fields: Collection[tuple[str, ...]] = (),
) -> tuple[bytes, ResponseEdits]:
    """Drops fields, puts in the served name and asks for usage. Gives the very same object if none is due.

    Raises InvalidJson if the body is too irregular to take the served name or, when enforcing, our options.
    """
    alias = parsed.model if served_model != parsed.model else ""
    if parsed.form_parts:
        return edit_form(body, parsed, served_model, dropped_fields), ResponseEdits(alias)
    body = drop_fields(body, dropped_fields)
    if config.enforcing:  # or the server could do more than was held
        body = with_settings(body, parsed.ambiguous_settings)
    if alias:
        body = with_model(body, served_model)
    if response_is_editable and parsed.stream and api.dialect.takes_stream_options:
        try:
            return _ask_for_usage(body, parsed, engine, _needs_running_counts(config, engine), alias)
        except InvalidJson:
            if config.enforcing:  # or a client could choose to be counted by estimate
                raise
    return body, ResponseEdits(alias)


def with_tokens_per_chunk(body: bytes, api: Api, parsed: ParsedRequest, engine: Engine, tokens: int) -> bytes:
    """Gives the very same object if the engine cannot be asked, or the client has made its own choice.

    A request with tools is left alone too: how a call is parsed may depend on where its text is cut.
    """
    can_ask = engine.takes_stream_interval and api.dialect.takes_stream_options
    if tokens == 1 or not can_ask or parsed.sets_stream_interval or parsed.has_tools:
        return body
    try:
        return set_member(body, "stream_interval", b"%d" % tokens)
    except InvalidJson:
        return body


def _needs_running_counts(config: Config, engine: Engine) -> bool:
    """A server that we do not recognise may refuse the option, so only the setting itself sends it there."""
    setting = config.requests.continuous_usage
    is_wanted = config.enforcing and bool(engine.name) if setting is None else setting
    return is_wanted and engine.running_counts is not None


def _ask_for_usage(
    body: bytes, parsed: ParsedRequest, engine: Engine, needs_running_counts: bool, alias: str
) -> tuple[bytes, ResponseEdits]:
    """Adds what we need and the client did not ask for."""
    if needs_running_counts and engine.running_counts == "timings" and not parsed.wants_running_timings:
        return set_member(body, "timings_per_token", b"true"), ResponseEdits(alias, hide_running_timings=True)
    if engine.reports_usage_unasked:
        return body, ResponseEdits(alias)
    options = [] if parsed.wants_usage else ["include_usage"]
    if needs_running_counts and not parsed.wants_running_usage:
        options.append("continuous_usage_stats")
    asking = with_stream_options(body, *options) if options else body
    if asking is body:
        return body, ResponseEdits(alias)
    # Adding `include_usage` wakes a `continuous_usage_stats` that the client set, or the engine's default.
    woke_running_usage = parsed.wants_running_usage or engine.sends_running_usage_unasked
    hide_running_usage = "continuous_usage_stats" in options or woke_running_usage
    return asking, ResponseEdits(alias, "include_usage" in options, hide_running_usage)
