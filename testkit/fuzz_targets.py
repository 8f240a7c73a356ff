"""Each target takes arbitrary bytes, and raises only if a parser crashes or breaks one of its promises."""

import json
import random
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from extproc.batch.reader import BadInput, InputReader
from extproc.config import Config, ConfigError, parse_config
from extproc.domain.address import split_address
from extproc.envoy.nghttp2.framing import Deframer, FramingError, prefix_of
from extproc.exchange.rewriting import rewrite_body
from extproc.fleet.engines import engine_named, read_load
from extproc.formats.apis import canonical_path, find_api
from extproc.formats.body_decoder import ResponseEdits
from extproc.formats.excerpts import without_credentials, without_media
from extproc.formats.jsonbytes import InvalidJson
from extproc.formats.reassembly import reassemble
from extproc.formats.request import ParsedRequest, read_request
from testkit.captures import CAPTURES, cut, load_captures
from testkit.tracking import track_response

APIS = [find_api("POST", path)[0] for path in ("/chat/completions", "/responses", "/messages")]


def _cut_somewhere(data: bytes, start: int = 0) -> list[bytes]:
    draw = random.Random(data)
    return cut(data, [draw.randint(start, len(data) + start) for _ in range(8)])


def request(data: bytes) -> None:
    """The model servers read with Python's `json`, so what it takes we take, and edit as it would see it."""
    try:
        document = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        document = None
    try:
        ask = read_request(data)
    except InvalidJson as error:
        assert not isinstance(document, dict) or "over" in str(error) or "deeply" in str(error)
        return
    msgspec.json.encode([ask.model, ask.parameters, ask.previous_response_id])
    if isinstance(document, dict) and ask.model:
        edited = json.loads(
            rewrite_body(data, APIS[0], ask, "served", engine_named(""), Config(), True)[0].decode(
                "utf-8-sig"
            )
        )
        for each in (document, edited):
            each.pop("stream_options", None)
        assert json.dumps(edited) == json.dumps(document | {"model": "served"})


def reply(data: bytes) -> None:
    """Cuts change nothing, and with no edits every byte gets through."""
    for api in APIS:
        for edits in (
            ResponseEdits(),
            ResponseEdits(hide_usage=True, hide_running_usage=True),
            ResponseEdits("alias"),
        ):
            results = []
            for chunks in ([data], _cut_somewhere(data)):
                watch = track_response(api, ParsedRequest(), 200, {}, edits, 0)
                out = b"".join(watch.feed(chunk, end=False) for chunk in chunks) + watch.feed(b"", end=True)
                assert watch.problem != "fault"
                assert edits or out.startswith(data)
                # Whether an event of broken JSON gets its alias back depends on the cuts.
                usage = watch.usage()
                counts = usage and (
                    usage if usage.source == "reported" else usage.source
                )  # long text is sampled
                results.append((None if edits.alias else out, counts, watch.ending()))
                msgspec.json.encode(results[-1])
            assert results[0] == results[1], results


def recorded(data: bytes) -> None:
    assert len(without_media(data, 100)) <= 100
    without_credentials(data)
    for api in APIS:
        json.dumps(reassemble(data, api.dialect, None))


def batch_input(data: bytes) -> None:
    results: list[object] = []
    for pieces in ([data], _cut_somewhere(data, start=4)):
        reader = InputReader("/v1/chat/completions", 2000)
        try:
            lines = [line for piece in (*filter(None, pieces), b"") for line in reader.feed(piece)]
            results.append((len(lines), reader.errors))
        except BadInput as error:
            results.append(error.code)
    assert results[0] == results[1]


def grpc_framing(data: bytes) -> None:
    """Cuts change nothing, and the messages framed again are the bytes that came."""
    results: list[object] = []
    for pieces in ([data], _cut_somewhere(data)):
        deframer = Deframer()
        try:
            messages = [message for piece in pieces for message in deframer.feed(piece)]
        except FramingError as error:
            results.append(error.status)
            continue
        framed = b"".join(prefix_of(message) + message for message in messages)
        assert data.startswith(framed)
        assert deframer.is_inside_message == (framed != data)
        results.append(messages)
    assert results[0] == results[1]


def metrics_page(data: bytes) -> None:
    if reading := read_load(data, 0):
        assert (reading[1].waiting or 0) >= 0
        msgspec.msgpack.encode(reading)


def config(data: bytes) -> None:
    with suppress(ConfigError):
        parse_config(data)


def names(data: bytes) -> None:
    text = data.decode(errors="replace")
    path = canonical_path(text)
    assert path.startswith("/") and "//" not in path
    find_api("GET", path)
    with suppress(ValueError):
        assert 0 <= split_address(text)[1] <= 65535


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: list[bytes]


_CAPTURED = load_captures()
_REPLIES = [capture.body.encode() for capture in _CAPTURED if len(capture.body) < 4000]
_LINE = b'{"custom_id":"a","method":"POST","url":"/v1/chat/completions","body":{"model":"m"}}\n'
_CONFIG = b"""pools: [{name: a, endpoints: ["[::1]:80"]}]
models: [&a {name: b, targets: [{model: c, weight: 1_000}]}, {<<: *a, name: d}]
tenants:
  - name: e
    limits: [{spend: 1.5, per: day}]
"""
_LOAD_LINE = re.compile(rb"^\w+:(?:num_requests_|requests_|kv_cache_|cache_config).*\n", re.MULTILINE)
_PAGES = [b"".join(_LOAD_LINE.findall(page.read_bytes())) for page in CAPTURES.glob("*/metrics-busy.txt")]

TARGETS = {
    "request": Target(request, [capture.request_body for capture in _CAPTURED]),
    "reply": Target(reply, _REPLIES),
    "recorded": Target(recorded, _REPLIES),
    "batch-input": Target(batch_input, [_LINE * 2, _LINE.decode().encode("utf-16")]),
    "grpc-framing": Target(grpc_framing, [b"".join(prefix_of(each) + each for each in (b"", b"a", _LINE))]),
    "metrics-page": Target(metrics_page, _PAGES),
    "config": Target(config, [_CONFIG]),
    "names": Target(names, [b"/v1/models/a%2Fb?c", b"http://[::1]:80/v1"]),
}
