"""Who is calling the Files and Batch API, whose requests Envoy sends around ext_proc."""

from aiohttp import web

from extproc.config import LiveConfig
from extproc.formats.jsonbytes import text
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal


def caller_of(request: web.Request, config: LiveConfig) -> Principal:
    headers = {name.lower(): text(",".join(request.headers.getall(name)), 8192) for name in request.headers}
    caller = TenantDirectory(config).identify(headers)
    caller.check_not_suspended()
    return caller
