"""Exchanges recorded from real servers."""

import json
from dataclasses import dataclass
from itertools import accumulate, pairwise

from testkit.programs import ROOT

CAPTURES = ROOT / "tests/data/captures"


@dataclass
class Capture:
    server: str
    case: str
    request: dict
    status: int
    headers: dict
    body: str
    chunk_sizes: list | None
    expected: dict
    server_counters: dict

    def __str__(self):
        return f"{self.server}-{self.case}"

    @property
    def request_body(self):
        body = self.request["body"]
        return (body if isinstance(body, str) else json.dumps(body)).encode()

    @property
    def is_stream(self):
        return "event-stream" in self.headers.get("content-type", "")

    @property
    def chunks(self):
        data = self.body.encode()
        return cut(data, list(accumulate(self.chunk_sizes or [])))


def cut(data, points):
    edges = sorted({0, len(data), *(point for point in points if point < len(data))})
    return [data[start:end] for start, end in pairwise(edges)]


def load_captures():
    files = sorted(CAPTURES.glob("*/exchanges.jsonl"))
    return [Capture(**json.loads(line)) for file in files for line in file.read_bytes().splitlines()]
