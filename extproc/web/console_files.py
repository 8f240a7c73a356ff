"""Serves the console's page, scripts and styles."""

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


def file_routes() -> list[web.RouteDef]:
    def serve(file: Path) -> Handler:
        body = file.read_bytes()

        async def handle(_request: web.Request) -> web.Response:
            headers = {
                "content-security-policy": _POLICY,
                "x-content-type-options": "nosniff",
                "cache-control": "no-cache",
            }
            return web.Response(body=body, content_type=_TYPES[file.suffix], charset="utf-8", headers=headers)

        return handle

    files = [file for file in Path(__file__).with_name("console").iterdir() if file.suffix in _TYPES]
    return [
        web.get("/" if file.name == "index.html" else f"/console/{file.name}", serve(file)) for file in files
    ]
