"""Who is calling on the routes that Envoy sends around ext_proc: files, batches and `/v1/me`."""

from aiohttp import web

from extproc.formats.jsonbytes import text
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.principal import Principal


def caller_of(request: web.Request, directory: TenantDirectory) -> Principal:
    headers = {name.lower(): text(",".join(request.headers.getall(name)), 8192) for name in request.headers}
    caller = directory.identify(headers)
    caller.check_not_suspended()
    return caller
