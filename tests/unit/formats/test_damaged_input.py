"""The fuzz targets, briefly and with a fixed seed. Each asserts its own parser's promises."""

import random

import pytest

from testkit.fuzz_targets import TARGETS

SPLINTERS = [
    b"\n",
    b"\r",
    b"\n\n",
    b'"',
    b"\\",
    b"{",
    b"}",
    b"[",
    b",",
    b"null",
    b"-1",
    b"\xff",
    b"\\ud83e",
    b"NaN",
]


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_breaks_no_promise(name):
    draw, target = random.Random(name), TARGETS[name]
    for _ in range(300):
        data = bytearray(draw.choice(target.seeds))
        for _ in range(draw.randint(1, 4)):
            at = draw.randint(0, len(data))
            data[at : at + draw.choice((0, 1, 5, 50))] = draw.choice(SPLINTERS)
        target.run(bytes(data))
