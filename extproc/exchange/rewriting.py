"""The changes made to a request's body, each paired with the edit that undoes it in the reply."""

from extproc.config.schema import Config
from extproc.formats.apis import Api
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.reply import Edits
from extproc.formats.request import ParsedRequest, with_model, with_stream_options


def rewrite_request(
    body: bytes,
    api: Api,
    ask: ParsedRequest,
    served_model: str,
    engine: str,
    config: Config,
    reply_is_editable: bool,
) -> tuple[bytes, Edits]:
    alias = ask.model if served_model != ask.model else ""
    options = []
    # llama.cpp reports its counts unasked, in `timings`, and asking would move those onto the event we hide.
    if ask.stream and api.dialect in ("chat", "completions") and reply_is_editable and engine != "llama.cpp":
        if not ask.wants_usage:
            options.append("include_usage")
        # Other servers may refuse this option, so it goes only where the engine is vLLM or unknown.
        if config.requests.continuous_usage and engine in ("vllm", "") and not ask.wants_running_usage:
            options.append("continuous_usage_stats")
    if alias:
        body = with_model(body, served_model)
    try:
        asking = with_stream_options(body, *options) if options else body
    except InvalidJson:  # too irregular to splice: the stream is counted by estimate
        asking = body
    if asking is body:
        return body, Edits(alias)
    hide_usage = "include_usage" in options
    # The client's own `continuous_usage_stats` did nothing until we added `include_usage`.
    hide_running = "continuous_usage_stats" in options or (hide_usage and ask.wants_running_usage)
    return asking, Edits(alias, hide_usage, hide_running)
