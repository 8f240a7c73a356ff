"""Who is calling the Files and Batch API, whose requests Envoy sends around ext_proc."""

from aiohttp import web

from extproc.config import LiveConfig
from extproc.exchange.identity import Caller, check_not_suspended, identify
from extproc.formats.jsonbytes import text


def caller_of(request: web.Request, config: LiveConfig) -> Caller:
    headers = {name.lower(): text(",".join(request.headers.getall(name)), 8192) for name in request.headers}
    caller = identify(config.current, headers)
    check_not_suspended(config.current, caller.tenant)
    return caller
