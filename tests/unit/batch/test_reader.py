"""Reading a batch's input, however it was saved and wherever it is cut."""

import codecs
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.batch.reader import MAX_LINES, BadInput, InputReader
from testkit.product import chat
from testkit.stores import jsonl, request_line

LINES = [request_line("a", chat("é€😀\u2028\x85")), request_line("b"), request_line("c")]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "no last newline": TEXT.rstrip().encode(),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "blank lines": ("\n \t\r\n" + TEXT.replace("\n", "\n\n")).encode(),
    "BOM": codecs.BOM_UTF8 + TEXT.encode(),
    "files with BOMs, joined": b"".join(codecs.BOM_UTF8 + jsonl([line]) for line in ["", *LINES]),
    "UTF-16 LE": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 BE": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-32": TEXT.encode("utf-32"),
    "path for url": TEXT.replace('"url": "/v1', '"path": "').encode(),
}


def read(data, size=2**18, max_line_bytes=10_000):
    reader = InputReader("/v1/chat/completions", max_line_bytes)
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    return [line for piece in (*pieces, b"") for line in reader.feed(piece)]


def requests_in(lines):
    return [(line.state, line.custom_id, line.data) for line in lines]


@pytest.mark.parametrize("way", SAVED)
def test_saved_file_reads_like_a_clean_one_wherever_it_is_cut(way):
    clean = requests_in(read(TEXT.encode()))
    assert [(state, json.loads(body)) for state, _, body in clean] == [
        ("pending", json.loads(line)["body"]) for line in LINES
    ]
    for size in (*range(4, 40), 2**18):
        assert requests_in(read(SAVED[way], size)) == clean


def without(field):
    return json.dumps({key: value for key, value in json.loads(request_line("x")).items() if key != field})


@pytest.mark.parametrize(
    "line, code",
    [
        ("{oops", "invalid_json"),
        ("7", "invalid_json"),
        ("\r".join(LINES[1:]), "invalid_json"),
        ('{"body":' + "[" * 11_000 + "]" * 11_000 + "}", "invalid_json"),
        *((without(field), "missing_field") for field in ("custom_id", "method", "url", "body")),
        (request_line(7, chat()), "invalid_custom_id"),
        (request_line("x", method="GET"), "invalid_method"),
        (request_line("x", url="/v1/embeddings"), "mismatched_url"),
        (request_line("x", body="text"), "invalid_body"),
        (request_line("?").replace("?", "\\u0061"), "duplicate_custom_id"),
        (request_line("café"), "invalid_encoding"),
        (request_line("x", chat("long" * 9000)), "line_too_long"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("size", [7, 2**18])
def test_bad_line_gets_its_number_and_cause_and_harms_no_other(line, code, size):
    data = f"{request_line('a')}\n\n{line}\n{request_line('z')}".encode("cp1252")
    first, bad, last = read(data, size, max_line_bytes=30_000)
    assert [(each.number, each.state) for each in (first, bad, last)] == [
        (1, "pending"),
        (3, "error"),
        (4, "pending"),
    ]
    result = json.loads(bad.data)
    assert (result["line"], result["error"]["line"], result["error"]["code"]) == (3, 3, code)


@pytest.mark.parametrize(
    "data, code",
    [
        (b" \r\n\n", "empty_file"),
        (TEXT.encode("utf-16-le"), "unreadable_file"),
        (TEXT.encode("utf-16")[:-1], "unreadable_file"),
        (json.dumps([json.loads(line) for line in LINES], indent=1).encode(), "no_valid_lines"),
        (jsonl([LINES[0], *["{}"] * MAX_LINES]), "too_many_lines"),
    ],
    ids=range(5),
)
def test_unusable_file_is_refused_whole(data, code):
    with pytest.raises(BadInput) as refused:
        read(data)
    assert refused.value.code == code


@given(
    st.lists(st.binary(max_size=30) | st.sampled_from([b'{"custom_id":"\\ud83e"}', b"\r", b"\xef\xbb\xbf"]))
)
def test_any_bytes_after_a_good_line_give_one_line_of_json_each(junk):
    good, *rest = read(jsonl(LINES[:1]) + b"\n".join(junk), size=16)
    assert good.state == "pending"
    assert all(json.loads(line.data)["line"] == line.number and line.data.count(b"\n") == 1 for line in rest)


def test_lines_that_share_a_prefix_run_next_to_each_other():
    system = "Common to all. " * 100
    documents = [f"{name} " * 400 for name in "ABCDE"]
    work = random.Random(1).sample(
        [(document, question) for document in documents for question in range(8)], 40
    )
    data = jsonl(request_line(f"{document[0]}{n}", chat(f"{system}{document}{n}")) for document, n in work)
    order = [json.loads(line.custom_id)[0] for line in sorted(read(data), key=lambda line: line.sort_key)]
    assert [len(set(order[at : at + 8])) for at in range(0, 40, 8)] == [1] * 5
