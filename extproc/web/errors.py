"""Every error of our HTTP listeners is JSON in OpenAI's shape."""

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from extproc.domain.values import Refusal
from extproc.formats.errors import openai_error


async def refuse_websocket(_request: web.Request) -> web.Response:
    raise Refusal(426, "websocket_not_supported", "This gateway takes no WebSocket. Send a POST instead.")


@web.middleware
async def refusals_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        refusal = Refusal(error.status, error.reason.lower().replace(" ", "_"), f"{error.reason}.")
    except web.RequestPayloadError:
        refusal = Refusal(400, "invalid_body", "The request body is cut short, or not encoded as it says.")
    except Refusal as error:
        refusal = error
    return web.Response(
        status=refusal.status,
        headers=refusal.headers,
        body=msgspec.json.encode(openai_error(refusal)),
        content_type="application/json",
    )
