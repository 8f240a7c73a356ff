"""Simulated model servers on a background thread, which a test can also script byte by byte."""

import asyncio
import json
import threading
from dataclasses import dataclass, field
from functools import cache

from aiohttp import web

from extproc.fleet import canary
from extproc.local.simulated import SimulatedServer

SSE = {"content-type": "text/event-stream; charset=utf-8"}
JSON = {"content-type": "application/json"}


@cache
def _background_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def in_background(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _background_loop()).result(30)


@dataclass
class Script:
    """A reply to send as given. Among the chunks, a number is a pause and a threading.Event is waited for."""

    chunks: list
    status: int = 200
    headers: dict = field(default_factory=lambda: dict(SSE))
    reset: bool = False  # drop the connection in place of ending the reply
    hold_headers: float = 0
    gap: float = 0.001  # keeps chunks apart on the wire
    poll: float = 0.01  # how often each reply looks at an Event; raise it for thousands of replies


def json_reply(body, status=200, headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Script([data], status, {**JSON, "content-length": str(len(data)), **(headers or {})})


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Pod(SimulatedServer):
    """Answers with `script` (a Script, or a function of Received giving one or None), else by simulation."""

    def __init__(self, models=("m",), host="127.0.0.1", port=0, **timing):
        super().__init__(models, **timing)
        self.script = None
        self.pages = {}  # path to a Script, in place of /metrics or /v1/models
        self.received = []  # all but probes and canaries
        self.probes = []
        in_background(self.start(host, port))

    def close(self):
        in_background(self.stop())

    async def handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(request.method, request.raw_path, headers, await request.read())
        if request.path in ("/metrics", "/v1/models") and "x-forwarded-proto" not in headers:
            self.probes.append(received)
            script = self.pages.get(request.path)
        else:
            is_canary = headers.get("user-agent") == canary.USER_AGENT
            (self.probes if is_canary else self.received).append(received)
            script = self.script(received) if callable(self.script) else self.script
        return await (_play(script, request) if script else super().handle(request))


async def _play(script, request):
    await asyncio.sleep(script.hold_headers)
    response = web.StreamResponse(status=script.status, headers=script.headers)
    try:
        await response.prepare(request)
        for chunk in script.chunks:
            if isinstance(chunk, bytes):
                await response.write(chunk)
                await asyncio.sleep(script.gap)
            elif isinstance(chunk, threading.Event):
                while not chunk.is_set():
                    await asyncio.sleep(script.poll)
            else:
                await asyncio.sleep(chunk)
    except ConnectionError:
        raise asyncio.CancelledError from None
    if script.reset:
        request.transport.abort()
    return response
