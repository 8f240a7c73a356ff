"""What is left out of a prompt before it is hashed."""

import json

import pytest

from extproc.formats.volatile import without_volatile_bytes

MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def kept(value, **options):
    return b"".join(without_volatile_bytes([memoryview(json.dumps(value, **options).encode())]))


def block(text, **members):
    return {"type": "text", "text": text, **members}


@pytest.mark.parametrize(
    "prompt",
    [
        lambda line: [block(line), block("Be brief.")],
        lambda line: [{"role": "system", "content": [block(line), block("Be brief.")]}],
        lambda line: [{"role": "system", "content": f"{line}\nBe brief."}],
    ],
    ids=["system", "translated", "joined"],
)
def test_claude_codes_attribution_line_is_dropped_and_what_follows_is_kept(prompt):
    one, other = (kept(prompt(f"x-anthropic-billing-header: cc_version=2.1; cch={n};")) for n in ("a", "b7"))
    assert one == other
    assert b"Be brief." in one


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_cache_marks_are_dropped_wherever_they_stand_in_a_block(separators):
    marked = [MARK | block("one"), {"type": "text", **MARK, "text": "two"}, block("three", **MARK)]
    plain = [block("one"), block("two"), block("three")]
    assert kept(marked, separators=separators) == json.dumps(plain, separators=separators).encode()


@pytest.mark.parametrize(
    "value",
    [
        "",
        [block('say "cache_control": {"type": "ephemeral"}')],
        [block("cache_control")],
        [block("Explain x-anthropic-billing-header: to me")],
        [block("x-anthropic-billing-header" + "a" * 5000)],
    ],
    ids=["empty", "quoted_mark", "the_word", "mention", "endless_line"],
)
def test_text_that_only_looks_volatile_is_kept(value):
    assert kept(value) == json.dumps(value).encode()
