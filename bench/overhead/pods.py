"""Simulated pods that cost as little as they can, so that the two cores are left to what is measured.

They replay bytes captured from vLLM. The prompt "5 tokens, 20 ms apart" asks for a stream: headers and fields
of our own would not pass every proxy.
"""

import asyncio
import json
import re
import sys
from typing import Any, NamedTuple

import uvloop

from testkit.captures import CAPTURES, load_captures

MODEL = "smollm2"

_CAPTURED = {capture.case: capture for capture in load_captures() if capture.server == "vllm"}
_HEAD = b"HTTP/1.1 200 OK\r\nserver: simulated\r\ncontent-type: %s\r\n"
_INFO = json.dumps({"model_path": MODEL, "served_model_name": MODEL, "is_generation": True}).encode()


class Events(NamedTuple):
    """A stream's opening, the event of each token, and what ends it."""

    opening: bytes
    token: bytes
    ending: bytes

    @classmethod
    def captured(cls, case: str, with_usage: bool = True) -> "Events":
        events = (event + b"\n\n" for event in _CAPTURED[case].body.encode().split(b"\n\n")[:-1])
        opening, token, *_, finish, usage, done = events
        return cls(opening, token, finish + usage * with_usage + done)

    def with_tokens(self, count: int) -> "Events":
        """So many in each chunk."""
        return self._replace(
            token=re.sub(rb'(?<="content":")[^"]*', lambda text: text[0] * count, self.token)
        )


_WITHOUT_USAGE = Events.captured("chat-stream-usage", with_usage=False)
_WITH_USAGE = Events.captured("chat-stream-usage")
_WITH_RUNNING_USAGE = Events.captured("chat-stream-continuous-usage")


def addresses(count: int, port: int) -> list[str]:
    return [f"127.0.{1 + number // 250}.{1 + number % 250}:{port}" for number in range(count)]


def _events_for(request: bytearray) -> Events:
    if b'"continuous_usage_stats":true' in request:
        return _WITH_RUNNING_USAGE
    return _WITH_USAGE if b'"include_usage":true' in request else _WITHOUT_USAGE


def _whole(body: bytes, content_type: bytes = b"application/json") -> bytes:
    return _HEAD % content_type + b"content-length: %d\r\n\r\n%s" % (len(body), body)


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


_REPLY = _whole(_CAPTURED["chat-buffered"].body.encode())
_PAGES = {
    b"/metrics": _whole((CAPTURES / "vllm/metrics-idle.txt").read_bytes(), b"text/plain"),
    b"/v1/models": _whole((CAPTURES / "vllm/models.json").read_bytes()),
}


def _reply_to_long_prompt(tokens: int) -> bytes:
    """A count that is far from the prompt's size would mislead a router that learns from it."""
    reply = json.loads(_CAPTURED["chat-buffered"].body)
    reply["usage"] |= {"prompt_tokens": tokens, "total_tokens": tokens + reply["usage"]["completion_tokens"]}
    return _whole(json.dumps(reply, separators=(",", ":")).encode())


class Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport, self._received = transport, bytearray()

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank, _ = self._received[:8192].partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        if not blank or (length and len(self._received) < len(head) + 4 + int(length[1])):
            return
        if not length and b"chunked" in head and not self._received.endswith(b"\r\n0\r\n\r\n"):
            return
        request, self._received = self._received, bytearray()
        if head.startswith(b"GET"):
            self._transport.write(_PAGES.get(bytes(head.split()[1])) or _whole(_INFO))
        elif len(request) < 8192 and (asked := re.search(rb"(\d+) tokens, (\d+) ms apart", request)):
            events = _events_for(request)
            self._transport.write(
                _HEAD % b"text/event-stream" + b"transfer-encoding: chunked\r\n\r\n" + _chunk(events.opening)
            )
            size = int(interval[1]) if (interval := re.search(rb'"stream_interval":(\d+)', request)) else 1
            self._stream(-(-int(asked[1]) // size), size * int(asked[2]) / 1000, events.with_tokens(size))
        else:
            self._transport.write(_REPLY if len(request) < 8192 else _reply_to_long_prompt(len(request) // 4))

    def _stream(self, left: int, gap: float, events: Events) -> None:
        if self._transport.is_closing():
            return
        if left:
            self._transport.write(_chunk(events.token))
            asyncio.get_running_loop().call_later(gap, self._stream, left - 1, gap, events)
        else:
            self._transport.write(_chunk(events.ending) + _chunk(b""))


async def serve(count: int, port: int) -> None:
    hosts = [address.split(":")[0] for address in addresses(count, port)]
    server = await asyncio.get_running_loop().create_server(Connection, hosts, port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), int(sys.argv[2])))
