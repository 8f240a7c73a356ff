import base64
import json
import random

import pytest

from extproc.formats.jsonbytes import fields
from extproc.formats.output_size import OutputSize
from extproc.formats.prompt_size import PROMPT_FEATURES, measure_prompt
from extproc.usage.token_rates import TokenRates

IMAGE = base64.b64encode(random.Random(0).randbytes(150_000)).decode()
DATA_URL = f"data:image/png;base64,{IMAGE}"
RUSSIAN = "Сегодня утром мы долго гуляли по берегу реки и говорили о книгах. "
ENGLISH = "The keeper of the lighthouse wrote down the weather every morning. "


def measure(escaped=False, **body):
    return measure_prompt(fields(json.dumps(body, ensure_ascii=escaped).encode()), templated=False)


def tokens(escaped=False, **body):
    return TokenRates().tokens_to_hold("", "", measure(escaped, **body))


def media_items(**body):
    return measure(**body).counts[PROMPT_FEATURES.index("media_items")]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("text", [RUSSIAN, "今天早上我们在河边散步。", "ሰላም ለዓለም ", "déjà vu 🙂 "])
def test_escapes_do_not_change_an_estimate(text):
    assert measure(prompt=text * 3).counts == measure(escaped=True, prompt=text * 3).counts
    assert tokens(escaped=True, prompt=text * 5000) == pytest.approx(tokens(prompt=text * 5000), rel=0.15)


def test_letters_written_as_escapes_count_as_letters():
    spelt_out = "".join(f"\\u{ord(letter):04x}" for letter in ENGLISH)
    escaped = measure_prompt(fields(b'{"prompt":"%s"}' % spelt_out.encode()), False)
    assert escaped.counts == measure(prompt=ENGLISH).counts


def test_a_sample_stands_for_all_of_a_long_prompt():
    halves = tokens(prompt=ENGLISH * 1500), tokens(prompt=IMAGE[:100_000])
    assert tokens(prompt=ENGLISH * 1500 + IMAGE[:100_000]) == pytest.approx(sum(halves), rel=0.15)


def test_dense_text_cannot_hide_between_the_places_that_are_sampled():
    striped = (" " * 2500 + IMAGE[:7500]) * 40
    estimates = [tokens(prompt=striped) for _ in range(30)]
    assert len(set(estimates)) > 20
    assert sum(estimates) / 30 == pytest.approx(tokens(prompt=IMAGE[:7500] * 40), rel=0.2)


def test_the_json_around_messages_is_not_text():
    plain = [{"role": "user", "content": "Hello there"}] * 10
    in_parts = user({"type": "text", "text": "Hello there"}) * 10
    assert tokens(messages=plain) == tokens(messages=in_parts) < 10 * 10


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": DATA_URL}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64, {IMAGE}"}},
        {"type": "image_url", "image_url": {"url": DATA_URL.replace("+", "-").replace("/", "_")}},
        {"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}},
        {"image_url": DATA_URL},
        {"type": "image_embeds", "image_embeds": IMAGE},
        {"type": "input_image", "image_url": DATA_URL},
        {"type": "input_audio", "input_audio": {"data": IMAGE, "format": "wav"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}},
        {"type": "tool_result", "content": [{"type": "image", "source": {"type": "base64", "data": IMAGE}}]},
    ],
    ids=lambda part: str(part)[:60],
)
def test_a_media_part_is_one_item_and_no_text(part):
    text = {"type": "text", "text": ENGLISH * 200}
    assert media_items(messages=user(text, part)) == 1
    assert tokens(messages=user(text, part)) == pytest.approx(tokens(messages=user(text)) + 1000, rel=0.15)


IMAGE_PART = {"type": "image_url", "image_url": {"url": DATA_URL}}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": f'<img src="{DATA_URL}">'}]},
        {"messages": [{"role": "user", "content": json.dumps(IMAGE_PART)}]},
        {"messages": user({"type": "text", "text": DATA_URL, "image_url": ""})},
        {"messages": user({"type": "tool_use", "input": {"content": [IMAGE_PART]}})},
        {"messages": user({"type": "document", "source": {"type": "text", "data": IMAGE}})},
        {"tools": [IMAGE_PART]},
        {"chat_template_kwargs": {"documents": [IMAGE_PART]}},
        {"prompt": DATA_URL},
    ],
    ids=lambda body: str(body)[:80],
)
def test_what_only_looks_like_media_is_text(body):
    assert media_items(**body) == 0
    assert tokens(**body) > len(IMAGE) / 2


def test_a_lone_surrogate_beside_media_is_measured():
    body = json.dumps({"messages": user({"type": "text", "text": "\ud800"}, IMAGE_PART)}).encode()
    assert TokenRates().tokens_to_hold("", "", measure_prompt(fields(body), False)) < 1100


@pytest.mark.parametrize("key", ["prompt", "input", "input_ids", "prompt_token_ids"])
def test_token_ids_are_counted(key):
    assert tokens(**{key: [7] * 50_000}) == 50_000
    assert tokens(**{key: [[7] * 100, [8] * 50]}) == 150


def test_text_after_a_token_id_is_still_text():
    assert tokens(prompt=[1, ENGLISH * 100]) > 1000


@pytest.mark.parametrize("key", ["previous_input_messages", "texts", "content", "suffix", "instruction"])
def test_engines_own_prompt_fields_count(key):
    assert tokens(**{key: ENGLISH}) == tokens(prompt=ENGLISH) > 10


@pytest.mark.parametrize("documents", [["a, b"] * 20, [{"text": "a"}] * 20])
def test_a_query_counts_once_for_each_document(documents):
    query = ENGLISH * 20
    assert tokens(query=query, documents=documents) == pytest.approx(20 * tokens(prompt=query), rel=0.05)


def output_tokens(pieces, echoes=0):
    output = OutputSize(echoes)
    for piece in pieces:
        output.add([json.dumps(piece)[1:-1].encode()])
    return TokenRates().tokens_to_bill("", "", output.text())


def test_a_replys_text_is_measured_however_it_is_cut():
    text = RUSSIAN * 200
    assert output_tokens(list(text)) == pytest.approx(200 * tokens(prompt=RUSSIAN), rel=0.05)
    assert output_tokens([text]) == pytest.approx(output_tokens(list(text)), rel=0.15)


def test_echoed_prompts_are_not_output():
    words = [" word"] * 20
    assert output_tokens([ENGLISH * 50, *words, ENGLISH * 50, *words], echoes=2) == output_tokens(words * 2)


@pytest.mark.parametrize("padding", [0, 200, 20_000])
def test_a_link_is_found_in_a_responses_input_however_it_is_spelt_or_padded(padding):
    link = {"type": "input_image", "image_url": "https://example.com/cat.png"}
    body = json.dumps({"input": user({"type": "input_text", "text": ENGLISH * padding}, link)})
    for spelling in (body, body.replace("image", "imag\\u0065").replace("url", "ur\\u006c")):
        assert measure_prompt(fields(spelling.encode()), True).media.parts == [link]


def test_a_chats_documents_are_text_whatever_their_shape():
    body = json.dumps({"documents": [{"type": "document", "document": ENGLISH * 20}]}).encode()
    size = measure_prompt(fields(body), templated=True)
    assert (size.media_items, size.text_bytes > 20 * len(ENGLISH)) == (0, True)
