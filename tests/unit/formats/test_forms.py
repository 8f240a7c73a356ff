"""Multipart forms: what is read of them, what is refused, and that a file's bytes never change."""

import struct
from contextlib import suppress

import httpx2 as httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.formats.audio_length import seconds_of_audio
from extproc.formats.dialects.transcripts import TRANSCRIPTS
from extproc.formats.form_request import edit_form, read_form
from extproc.formats.forms import MAX_PARTS, InvalidForm
from testkit.audio import BOUNDARY, FORM, form, part, wav

CONTENT_TYPE = FORM["content-type"]
GOOD = form(model="m", file=wav(0.01))


def read(body, content_type=CONTENT_TYPE):
    return read_form(body, content_type, TRANSCRIPTS)[0]


def test_a_real_clients_form_is_read():
    fields = {"model": "modèle", "stream": "true", "timestamp_granularities[]": ["word", "segment"]}
    request = httpx.Request("POST", "http://gateway/", data=fields, files={"file": ('é "1".wav', wav(2.2))})
    parsed = read(request.read(), request.headers["content-type"])
    assert (parsed.model, parsed.stream, parsed.audio_seconds) == ("modèle", True, 3)


def test_unquoted_names_and_a_quoted_boundary_are_read_as_dotnet_writes_them():
    model = b"Content-Type: text/plain; charset=utf-8\r\nContent-Disposition: form-data; name=model\r\n\r\nm"
    file = b"Content-Disposition: form-data; name=file; filename=a.wav; filename*=utf-8''a.wav\r\n\r\n"
    parsed = read(form(model, file + wav(2)), f'multipart/form-data; boundary="{BOUNDARY}"')
    assert (parsed.model, parsed.audio_seconds) == ("m", 2)


@given(st.binary(max_size=200), st.permutations(["model", "file", "language", "priority"]))
def test_an_edit_changes_only_the_parts_that_it_names(content, order):
    sent = {"model": "alias", "file": content, "language": "en", "priority": "-5"}
    body = form(**{name: sent[name] for name in order})
    wanted = {name: (sent | {"model": "served"})[name] for name in order if name != "priority"}
    assert edit_form(body, read(body), "served", [("priority",)]) == form(**wanted)


def test_a_form_that_needs_no_edit_is_not_copied():
    assert edit_form(GOOD, read(GOOD), "m", ()) is GOOD


def test_an_edited_part_loses_the_old_contents_length():
    body = form(b'Content-Disposition: form-data; name="model"\r\nContent-Length: 1\r\n\r\nm')
    assert edit_form(body, read(body), "longer", ()) == form(model="longer")


def test_a_model_part_inside_the_file_is_only_the_files_content():
    assert read(form(model="m", file=b"\r\n--other\r\n" + part("model", "x"))).model == "m"


def with_disposition(text):
    return form(b"Content-Disposition: form-data; " + text + b"\r\n\r\nx", model="m")


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (GOOD[:-10], CONTENT_TYPE),
        (GOOD.replace(b"\r\n", b"\n"), CONTENT_TYPE),
        (GOOD + GOOD, CONTENT_TYPE),
        (form(model="m", file=f"\n--{BOUNDARY}\n".encode()), CONTENT_TYPE),
        (form(*[part("a", "b")] * (MAX_PARTS + 1)), CONTENT_TYPE),
        (form(vllm_xargs="{"), CONTENT_TYPE),
        (GOOD, "multipart/form-data"),
        (GOOD, f"multipart/form-data; boundary=other; boundary={BOUNDARY}"),
        (GOOD, f"{CONTENT_TYPE}; charset=punycode"),
        (with_disposition(b'name="a"; name="model"'), CONTENT_TYPE),
        (with_disposition(b"name=\"a\"; name*=utf-8''model"), CONTENT_TYPE),
        (with_disposition(b'name="mo\\del"'), CONTENT_TYPE),
        (with_disposition(b'name="a"\r\nContent-Disposition: form-data; name="model"'), CONTENT_TYPE),
        (with_disposition(b'name="a"\r\nX: y\nContent-Disposition: form-data; name="model"'), CONTENT_TYPE),
    ],
    ids=lambda value: str(len(value)),
)
def test_a_form_that_is_broken_or_could_be_read_in_two_ways_is_invalid(body, content_type):
    with pytest.raises(InvalidForm):
        read(body, content_type)


@given(st.integers(0, len(GOOD)), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_form_is_read_or_invalid(at, cut, noise):
    with suppress(InvalidForm):
        assert read(GOOD[:at] + noise + GOOD[at + cut :]).audio_seconds >= 1


def length_of(*files):
    return seconds_of_audio(map(memoryview, files))


def test_a_recordings_length_is_what_its_header_says_or_else_follows_from_its_size():
    assert length_of(wav(7), wav(1)) == 7
    assert length_of(b"\x1a\x45\xdf\xa3" + bytes(79_996)) == 10
    assert length_of() == length_of(b"") == 1


def test_a_header_cannot_claim_more_time_than_the_file_could_hold():
    short = wav(0.01)
    assert length_of(short[:40] + struct.pack("<I", 2**31) + short[44:]) <= 4


def test_a_file_of_countless_chunks_is_not_read_through():
    recording = wav(100)
    padded = recording[:12] + (b"junk" + bytes(4)) * 100_000 + recording[12:]
    assert length_of(padded) == 501  # by its size


def test_a_header_that_accounts_for_little_of_its_file_is_not_believed():
    recording = wav(100)
    understated = recording[:40] + struct.pack("<I", 1000) + recording[44:]
    assert length_of(understated) >= 100
