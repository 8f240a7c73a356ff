"""Reading and splicing request bodies, and the table of APIs. No I/O."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.config import Config
from extproc.exchange.rewriting import rewrite_body
from extproc.fleet.engines import engine_named
from extproc.formats.apis import DIALECTS, canonical_path, find_api
from extproc.formats.jsonbytes import InvalidJson, fields, members, remove_members, set_member
from extproc.formats.request import read_request, repeats_model

KEYS = st.sampled_from(["model", "a", 'mo"del', "é", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(st.tuples(KEYS, VALUES), max_size=5),
    st.sampled_from(["", " ", "\r\n\t"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_splicing_agrees_with_the_standard_library_and_keeps_other_bytes(pairs, space, bom):
    def spell(pairs):
        inner = ",".join(
            f"{space}{json.dumps(key)}{space}:{space}{json.dumps(value)}{space}" for key, value in pairs
        )
        return f"{bom}{space}{{{inner}}}{space}".encode()

    def canonical(document):
        return json.dumps(document, sort_keys=True)

    body = spell(pairs)
    assert [member.key for member in members(body)] == [key for key, _ in pairs]
    assert canonical({key: json.loads(bytes(raw)) for key, raw in fields(body).items()}) == canonical(
        dict(pairs)
    )
    replaced = [(key, "new" if key == "model" else value) for key, value in pairs]
    assert set_member(body, "model", b'"new"', add=False) == spell(replaced)
    assert canonical(json.loads(set_member(body, "added", b"1"))) == canonical(dict(pairs) | {"added": 1})
    kept = [(key, value) for key, value in pairs if key not in ("a", "model")]
    assert canonical(json.loads(remove_members(body, "a", "model"))) == canonical(dict(kept))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[]", "not an object"),
        (b'{"a": tru}', "at byte 6"),
        (b'{"a": 1,}', "after byte 7"),
        (b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (json.dumps(dict.fromkeys(range(2000))).encode(), "top-level keys"),
        (b'{"a": [NaN' + b",[]" * 600_000 + b"]}", "over 500000 values"),
        (b'{"background": 1.' + b"0" * 70_000 + b"}", "`background` is over 65536 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_json_names_its_cause(body, cause):
    with pytest.raises(InvalidJson, match=cause):
        read_request(body)


def test_a_repeated_model_is_seen_however_it_is_spelt():
    assert repeats_model(rb'{"model":"a","mod\u0065l":"a"}')
    assert not repeats_model(b'{"model":"a","x":{"model":"b"}}')


@pytest.mark.parametrize(
    ("fields", "prompts"),
    [
        ({"messages": [{"content": None}, {"content": [{"type": "text", "text": "a"}]}]}, 1),
        ({"input": [[4, 5], [6]]}, 1),
        ({"prompt": [4, 5, 6]}, 1),
        ({"prompt": [[4, 5], [6]]}, 2),
        ({"prompt": ["a", "b", "\ud83e"]}, 3),
        ({"prompt": {"odd": 1}, "model": 7, "n": [], "max_tokens": "many", "stream_options": 3}, 1),
    ],
)
def test_any_prompt_is_read(fields, prompts):
    ask = read_request(json.dumps(fields).encode())
    assert ask.size.token_ids or any(ask.size.counts)
    assert ask.choices == prompts


@pytest.mark.parametrize(
    ("dialect", "fields", "limit"),
    [
        ("chat", {"max_tokens": None, "max_completion_tokens": 5}, 5),
        ("chat", {"max_tokens": 1, "n_predict": 5}, 5),
        ("chat", {"max_tokens": 1, "n_predict": -1}, None),
        ("chat", {"n_predict": 1, "max_output_tokens": 1}, None),
        ("completions", {"max_completion_tokens": 1}, None),
        ("responses", {"max_tokens": 1}, None),
        ("responses", {"max_output_tokens": 5}, 5),
    ],
)
def test_a_key_that_the_server_may_ignore_is_no_output_limit(dialect, fields, limit):
    assert read_request(json.dumps(fields).encode(), DIALECTS[dialect]).max_tokens == limit


def test_logged_parameters_hold_no_text():
    ask = read_request(
        b'{"temperature":0.5,"seed":"secret","top_p":NaN,"n":"2","stop":["secret"],"max_tokens":9}'
    )
    assert (ask.parameters, ask.choices) == ({"temperature": 0.5, "max_tokens": 9}, 2)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/completions", '{"stream":true}', '{"stream":true,"stream_options":{"include_usage":true}}'),
        (
            "/completions",
            '{"stream_options":null,"stream":"true"}',
            '{"stream_options":{"include_usage":true},"stream":"true"}',
        ),
        (
            "/completions",
            '{"stream":1,"stream_options":{"x":1}}',
            '{"stream":1,"stream_options":{"x":1,"include_usage":true}}',
        ),
        ("/completions", '{"stream":true,"stream_options":{"include_usage":true}}', None),
        ("/completions", '{"stream":true,"stream_options":"odd"}', None),
        ("/completions", '{"stream":false}', None),
        ("/responses", '{"stream":true}', None),
        ("/messages", '{"stream":true}', None),
    ],
)
def test_usage_is_asked_for_only_where_it_is_needed_and_allowed(path, body, expected):
    data = body.encode()
    edited, edits = rewrite_body(
        data, find_api("POST", path)[0], read_request(data), "", engine_named(""), Config(), True
    )
    assert (edited.decode(), edits.hide_usage) == (expected or body, expected is not None)


@pytest.mark.parametrize(
    "target",
    [
        "/v1/chat/completions?a=b",
        "/chat/completions/",
        "//v1//chat/completions",
        "/v1/x/../chat/%63ompletions",
    ],
)
def test_no_spelling_of_a_path_gets_round_the_table(target):
    assert find_api("POST", canonical_path(target))[0].operation == "chat"
    assert find_api("GET", canonical_path(target))[0].kind == "unknown"
