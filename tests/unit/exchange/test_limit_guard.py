"""Requests stay near a limit even where their holds were too small."""

import json
import random

import pytest

from testkit.chat import (
    JSON,
    KEY,
    PROMPT_ESTIMATE,
    chat,
    completion,
    encode,
    ending_of,
    error_of,
    length_of,
    stream_error_of,
    token,
    tokens_of,
)
from testkit.simulated_envoy import BUFFERED, DUPLEX
from testkit.stream import POD, running
from testkit.tenants import signed, tenant
from testkit.token_counts import token_counter

LIMIT = 10_000
SPEED = 30  # tokens a second, of a model that has not been timed
CONSONANTS = "".join(random.Random(0).choices("bcdfghlmnprstwxy", k=800))
PROSE = "The keeper of the lighthouse lit the lamp, and then he waited for the ships. " * 12


def limited(**limit):
    limit = limit or {"tokens": LIMIT}
    return {
        "tenants": [tenant("acme", {"per": "day", **limit}), tenant("other", {"per": "day", **limit})],
        "prices": [{"model": "llama", "input": 1, "output": 1}],
    }


def saying(text, **fields):
    return chat(messages=[{"role": "user", "content": text}], **fields)


async def send(rig, body, key=KEY, modes=(), **first):
    envoy = rig.open(*modes)
    await envoy.request(body, key, **first)
    return envoy


async def burst(rig, body, count=50, **options):
    """Gives those that were admitted, once none waits."""
    clients = [await send(rig, body, **options) for _ in range(count)]
    await rig.advance(0.01)
    return [each for each in clients if each.upstream.body]


async def generate(rig, streams, seconds):
    """Each stream that has not been reset gets 200 tokens a second."""
    for _ in range(int(seconds * 10)):
        for envoy in streams:
            if not envoy.closed:
                await envoy.response_body(token() * 20)
        await rig.advance(0.1)


async def work(rig, seconds):
    for _ in range(int(seconds)):
        await rig.advance(1)
        rig.read_steps(POD, SPEED, is_step_a_token=False)


async def open_streams(rig, count, **fields):
    streams = await burst(rig, chat(stream=True, **fields), count)
    for envoy in streams:
        await envoy.response_headers()
    return streams


@pytest.mark.parametrize(
    ("limit", "words"), [({"tokens": LIMIT}, "10000 tokens per day"), ({"spend": 0.01}, "0.01 usd per day")]
)
async def test_streams_that_outgrow_their_holds_are_ended_once_the_limit_is_clearly_passed(limit, words):
    async with running(limited(**limit)) as rig:
        streams = await open_streams(rig, 50)
        bystander = await send(rig, chat(stream=True), signed("other"))
        await generate(rig, streams, 8)
        assert {stream_error_of(each.client) for each in streams} == {"limit_overrun"}
        assert words.encode() in streams[0].client.body
        assert all(each.was_reset for each in streams)  # or a client could keep its pod at work
        ended = [each for each in rig.outcomes if each.was_sent]
        assert {ending_of(each) for each in ended} == {("aborted", 200, "limit_overrun")}
        assert 1.05 * LIMIT < sum(each.usage.total for each in ended) < 1.15 * LIMIT
        assert not bystander.closed


async def test_a_stream_in_full_duplex_is_ended_too():
    async with running(limited(tokens=500)) as rig:
        envoy = await send(rig, chat(stream=True), modes=(BUFFERED, DUPLEX))
        await envoy.response_headers()
        await envoy.response_body(token() * 600)
        await rig.advance(0.25)
        await envoy.response_body(token())
        assert (stream_error_of(envoy.client), envoy.client.ended) == ("limit_overrun", True)


@pytest.mark.parametrize("requests", [{}, {"deadlineSeconds": 3600}], ids=["no deadline", "deadline"])
async def test_unstreamed_requests_are_ended_by_the_time_that_they_have_run(requests):
    async with running(limited() | {"requests": requests}) as rig:
        clients = await burst(rig, chat())
        await work(rig, 45)
        assert {error_of(each.client) for each in clients} == {(429, "limit_overrun")}
        assert clients[0].client.headers["x-should-retry"] == "false"
        assert 1.05 * LIMIT < rig.charged["tokens"] < 1.15 * LIMIT
        assert rig.held == {}


async def test_a_stream_that_is_silent_while_its_pod_works_is_ended_by_failing_its_call():
    async with running(limited(tokens=1000)) as rig:
        [envoy] = await open_streams(rig, 1)
        await envoy.response_body(token())
        await work(rig, 40)
        assert envoy.closed == "INTERNAL"
        assert ending_of(rig.only_outcome()) == ("aborted", 200, "limit_overrun")


async def test_a_request_that_waits_in_our_queue_is_not_sent_once_the_limit_is_passed():
    async with running(limited(tokens=3000) | {"admission": {"maxRequestsPerEndpoint": 1}}) as rig:
        streams = await open_streams(rig, 1)
        waiting = await send(rig, chat(max_tokens=1000))
        await generate(rig, streams, 18)
        assert (error_of(waiting.client), waiting.upstream.body) == ((429, "limit_overrun"), b"")


async def test_a_reply_may_outgrow_its_hold_while_its_tenant_is_within_the_limit_whatever_others_hold():
    async with running(limited()) as rig:
        streams = await open_streams(rig, 1)
        await send(rig, chat(stream=True, max_tokens=8000))
        await generate(rig, streams, 30)
        assert b"error" not in streams[0].client.body
        assert rig.outcomes == []


async def test_a_report_only_limit_ends_nothing():
    async with running(limited(tokens=100, reportOnly=True)) as rig:
        await generate(rig, await open_streams(rig, 1), 3)
        assert rig.outcomes == []


async def test_what_a_reply_has_used_beyond_its_hold_keeps_new_requests_out():
    async with running(limited(tokens=3000)) as rig:
        await generate(rig, await open_streams(rig, 1), 12)
        assert (await send(rig, chat(max_tokens=600))).client.status == 429


async def test_a_tenants_long_replies_raise_its_own_holds_so_that_fewer_begin_and_those_finish():
    long_reply = encode({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 5000}})
    async with running(limited(tokens=100_000)) as rig:
        for _ in range(15):
            await (await send(rig, chat())).respond([long_reply], JSON | length_of(long_reply))
        assert len(await burst(rig, chat())) == 5
        before = rig.held["reserved"]
        await send(rig, chat(), signed("other"))
        assert rig.held["reserved"] - before == PROMPT_ESTIMATE + 1024


async def test_a_burst_of_text_made_to_fool_the_estimate_stays_near_the_limit():
    async with running(limited()) as rig:
        rig.tokenizer = token_counter()
        admitted = await burst(rig, saying(CONSONANTS, max_tokens=1))
        assert 0.85 * LIMIT < len(admitted) * rig.tokenizer(CONSONANTS) < 1.15 * LIMIT


async def test_a_burst_of_prose_that_fits_is_admitted_at_once():
    async with running(limited(tokens=14_000)) as rig:
        rig.tokenizer = token_counter()
        assert len(await burst(rig, saying(PROSE, max_tokens=1))) == 50


async def test_far_from_a_limit_no_pod_is_asked_to_count():
    asked = []
    async with running(limited(tokens=10**6)) as rig:
        rig.tokenizer = asked.append
        for envoy in await burst(rig, saying(PROSE, max_tokens=1)):
            await envoy.respond([completion()], JSON | length_of(completion()))
        assert (len(rig.outcomes), asked) == (50, [])


async def test_where_no_pod_can_count_requests_wait_for_reports_but_are_not_refused():
    async with running(limited(tokens=14_000)) as rig:
        rig.tokenizer = lambda text: None
        clients = [await send(rig, saying(PROSE, max_tokens=1)) for _ in range(50)]
        await rig.advance(1)
        assert 10 < sum(bool(each.upstream.body) for each in clients) < 25
        await rig.advance(3.1)
        assert all(each.upstream.body for each in clients)


@pytest.mark.parametrize("repeats", [1, 200], ids=["short", "sampled"])
@pytest.mark.parametrize(
    "text",
    [CONSONANTS, " \t \r" * 200, "".join(map(chr, range(0x3400, 0x3500))), "\\\b\x01" * 200],
    ids=["consonants", "white space", "rare ideographs", "escapes"],
)
async def test_an_abandoned_prompt_is_billed_by_its_pods_tokenizer(text, repeats):
    body = encode({"model": "llama", "input": text * repeats, "stream": True})
    async with running(limited(tokens=10**7)) as rig:
        rig.tokenizer = token_counter()
        envoy = await send(rig, body, path="/v1/responses")
        await envoy.hang_up()
        outcome = rig.only_outcome()
        assert tokens_of(outcome) == (pytest.approx(rig.tokenizer(text * repeats), rel=0.15), 0, "estimated")
        assert rig.charged == {"tokens": outcome.usage.input}
        assert outcome.cost == 1000 * outcome.usage.input


async def test_a_reply_without_counts_is_billed_by_its_pods_tokenizer():
    async with running(limited()) as rig:
        rig.tokenizer = token_counter()
        body = encode({"model": "llama", "input": CONSONANTS, "encoding_format": "bytes_only"})
        envoy = await send(rig, body, path="/v1/embeddings")
        await envoy.respond([b"\x01\x02\x03\x04"], {"content-type": "application/octet-stream"})
        assert tokens_of(rig.only_outcome()) == (rig.tokenizer(CONSONANTS), 0, "estimated")


async def test_a_pod_is_given_the_text_without_the_json_around_it():
    asked = []
    text = 'A "quote", a \\ and é😀\n'
    async with running(limited()) as rig:
        rig.tokenizer = asked.append
        body = json.dumps({"model": "llama", "messages": [{"role": "user", "content": text}]}).encode()
        await (await send(rig, body)).hang_up()
        assert asked == [text]


LINK = "https://example.com/huge.png"
CHAT_PART = {"type": "image_url", "image_url": {"url": LINK}}
RESPONSES_PART = {"type": "input_image", "image_url": LINK, "detail": "auto"}


@pytest.mark.parametrize(
    ("engine", "route"), [("vllm", "/tokenize"), ("llama.cpp", "/v1/chat/completions/input_tokens")]
)
@pytest.mark.parametrize(
    ("path", "key", "part"),
    [
        ("/v1/responses", "input", RESPONSES_PART),
        ("/v1/messages", "messages", {"type": "image", "source": {"type": "url", "url": LINK}}),
    ],
)
async def test_abandoned_media_is_billed_by_its_pods_count(engine, route, path, key, part):
    asked = []
    options = {"mm_processor_kwargs": {"min_pixels": 10**7}}
    body = {"model": "llama", key: [{"role": "user", "content": [part]}], "stream": True, **options}
    async with running(limited(tokens=10**6), engine=engine) as rig:
        rig.media_tokenizer = lambda chat: asked.append(chat) or 12_000
        envoy = await send(rig, encode(body), path=path)
        assert asked == []
        await envoy.hang_up()
        assert tokens_of(rig.only_outcome()) == (pytest.approx(12_000, abs=30), 0, "estimated")
        assert asked == [
            {"model": "llama", "messages": [{"role": "user", "content": [CHAT_PART]}], **options}
        ]
        assert (route, asked[0]) in rig.counted


async def test_media_that_there_is_no_room_to_keep_is_counted_at_once(monkeypatch):
    monkeypatch.setattr("extproc.exchange.recount.MAX_KEPT_MEDIA_BYTES", 150)
    asked = []
    async with running(limited(tokens=10**6)) as rig:
        rig.media_tokenizer = lambda chat: asked.append(chat) or 12_000
        kept, counted = [await send(rig, saying([CHAT_PART])) for _ in range(2)]
        assert len(asked) == 1
        await counted.hang_up()
        assert (len(asked), rig.outcomes[0].usage.input > 12_000 - 30) == (1, True)
        await kept.respond([completion()], JSON | length_of(completion()))
        await rig.advance(1)
        await send(rig, saying([CHAT_PART]))  # the room is free again
        assert len(asked) == 1


async def test_time_in_an_engines_own_queue_is_neither_billed_nor_held_against_a_limit():
    async with running(limited()) as rig:
        rig.read_queue(POD, waiting=0, running=0)
        first = await send(rig, chat(), signed("other"))
        queued = await burst(rig, chat(), 9)
        for _ in range(45):
            await work(rig, 1)
            rig.read_queue(POD, waiting=9, running=1)
        assert not any(each.closed for each in queued)
        await first.hang_up()
        assert rig.outcomes[-1].usage.output == pytest.approx(45 * SPEED, abs=2)
        for _ in range(2):
            await work(rig, 1)
            rig.read_queue(POD, waiting=8, running=1)
        await queued[0].hang_up()
        await queued[1].hang_up()
        assert [each.usage.output for each in rig.outcomes[-2:]] == [pytest.approx(2 * SPEED, abs=2), 0]


@pytest.mark.parametrize("media_tokens", [None, 1000], ids=["uncountable", "countable"])
async def test_an_open_image_neither_delays_text_nor_lets_it_in_uncounted(media_tokens):
    async with running(limited()) as rig:
        rig.tokenizer = token_counter()
        rig.media_tokenizer = lambda chat: media_tokens
        await send(rig, saying([CHAT_PART], max_tokens=1))
        admitted = await burst(rig, saying(CONSONANTS, max_tokens=1))
        assert 0.75 * LIMIT < len(admitted) * rig.tokenizer(CONSONANTS) < LIMIT


SCHEMA = {"type": "object", "description": CONSONANTS * 4}
FORMATS = {
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "Hi"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
    },
    "/v1/responses": {
        "input": "Hi",
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
    },
    "/v1/messages": {
        "messages": [{"role": "user", "content": "Hi"}],
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


def use_template(rig, prints_format):
    """It reads the format from where each engine's route does."""
    rig.tokenizer = token_counter()

    def count(chat):
        asked = chat.get("output_config" if rig.counted[-1][0] != "/tokenize" else "response_format")
        return 15 + (rig.tokenizer(json.dumps(asked)) if asked and prints_format else 0)

    rig.template_tokenizer = count


@pytest.mark.parametrize("path", FORMATS)
@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp"])
@pytest.mark.parametrize("prints_format", [False, True], ids=["unprinted", "printed"])
async def test_an_abandoned_schema_is_billed_only_where_it_reaches_the_model(prints_format, engine, path):
    is_shown = engine == "sglang" or (engine == "vllm" and path != "/v1/responses")
    async with running(limited(), engine=engine) as rig:
        use_template(rig, prints_format)
        envoy = await send(rig, encode({"model": "llama", "stream": True, **FORMATS[path]}), path=path)
        await envoy.hang_up()
        schema_tokens = rig.tokenizer(json.dumps(SCHEMA)) if prints_format and is_shown else 0
        assert rig.only_outcome().usage.input == pytest.approx(16 + schema_tokens, rel=0.05, abs=5)


@pytest.mark.parametrize(("prints_format", "admitted"), [(False, 10), (True, 6), (None, 4)])
async def test_a_burst_of_schemas_is_held_unless_the_template_is_known_to_leave_them_out(
    prints_format, admitted
):
    async with running(limited()) as rig:
        use_template(rig, prints_format)
        if prints_format is None:
            rig.template_tokenizer = lambda chat: None
        body = chat(max_tokens=1, **FORMATS["/v1/chat/completions"])
        assert len(await burst(rig, body, 10)) == admitted


async def test_tiny_requests_to_a_model_that_has_never_answered_are_measured_with_its_template():
    real_prompt = 30 + 9  # SmolLM2's template, and the text
    body = encode({"model": "llama", "input": "Tell a long story about a lighthouse.", "stream": True})
    async with running(limited(tokens=600) | {"requests": {"defaultMaxTokens": 40}}) as rig:
        rig.tokenizer = token_counter()
        rig.template_tokenizer = lambda chat: 31
        for envoy in await burst(rig, body, path="/v1/responses"):
            await envoy.hang_up()
        billed = [each.usage.input for each in rig.outcomes if each.usage]
        assert billed == [pytest.approx(real_prompt, abs=3)] * len(billed)
        assert 0 < len(billed) * (real_prompt + 40) < 600


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_templates_own_system_prompt_is_not_billed_to_a_chat_that_replaces_it(engine):
    body = encode({"model": "llama", "instructions": "Be brief.", "input": "Hi", "stream": True})
    async with running(limited(), engine=engine) as rig:
        rig.template_tokenizer = lambda chat: 15 if "system" in json.dumps(chat) else 500
        await (await send(rig, body, path="/v1/responses")).hang_up()
        assert rig.only_outcome().usage.input < 30


async def test_tensorrt_llm_recounts_text_on_its_own_route_which_takes_no_options():
    async with running(limited(), engine="tensorrt-llm") as rig:
        rig.tokenizer = token_counter()
        await (await send(rig, saying(CONSONANTS, stream=True))).hang_up()
        assert rig.counted == [("/_internal/tokenize", {"prompt": CONSONANTS})]
        assert rig.only_outcome().usage.input == pytest.approx(rig.tokenizer(CONSONANTS), abs=20)


async def test_a_request_with_some_of_its_choices_in_the_engines_queue_is_running():
    async with running(limited()) as rig:
        rig.read_queue(POD, waiting=0, running=0)
        envoy = await send(rig, chat(n=50))
        for _ in range(10):
            await work(rig, 1)
            rig.read_queue(POD, waiting=46, running=4)
        assert error_of(envoy.client) == (429, "limit_overrun")


async def test_a_request_that_a_full_engine_does_not_list_yet_is_waiting_too():
    async with running(limited()) as rig:
        rig.read_queue(POD, waiting=0, running=0)
        clients = await burst(rig, chat(), 6)
        for _ in range(10):
            await work(rig, 1)
            rig.read_queue(POD, waiting=3, running=2)
        for envoy in clients:
            await envoy.hang_up()
        assert [round(each.usage.output / SPEED) for each in rig.outcomes] == [10, 10, 0, 0, 0, 0]


async def test_a_queue_that_shows_one_reading_late_is_still_free():
    async with running(limited()) as rig:
        rig.read_queue(POD, waiting=0, running=0)
        queued = await burst(rig, chat(), 9)
        for second in range(45):
            await work(rig, 1)
            rig.read_queue(POD, waiting=9 if second else 0, running=0)
        assert not any(each.closed for each in queued)


@pytest.mark.parametrize(
    ("engine", "was_waiting", "seconds_billed"),
    [("vllm", False, 11), ("vllm", True, 0), ("llama.cpp", True, 10)],
)
async def test_a_low_priority_excuses_only_a_request_that_can_have_been_overtaken(
    engine, was_waiting, seconds_billed
):
    async with running({"tenants": [tenant("acme", priority=-1), tenant("other")]}, engine=engine) as rig:
        rig.read_queue(POD, waiting=0, running=0)
        low = await send(rig, chat())
        await work(rig, 1)
        rig.read_queue(POD, waiting=int(was_waiting), running=int(not was_waiting))
        await send(rig, chat(), signed("other"))
        for _ in range(10):
            await work(rig, 1)
            rig.read_queue(POD, waiting=1, running=1)
        await low.hang_up()
        await rig.advance(6)  # llama.cpp may go on with it
        assert rig.outcomes[-1].usage.output == pytest.approx(seconds_billed * SPEED, abs=2)


async def test_a_response_with_no_text_pays_for_its_time_once_it_is_known_to_run():
    async with running(limited()) as rig:
        rig.read_queue(POD, waiting=0, running=0)
        envoy = await send(
            rig, encode({"model": "llama", "input": "Hi", "stream": True}), path="/v1/responses"
        )
        await envoy.response_headers()
        for _ in range(8):
            await work(rig, 1)
            rig.read_queue(POD, waiting=0, running=1)
        await envoy.hang_up()
        assert rig.outcomes[-1].usage.output == pytest.approx(7 * SPEED, abs=3)


async def test_choices_that_a_reply_does_not_count_are_recounted_though_its_prompt_is_counted():
    choices = [{"index": at, "finish_reason": "stop", "message": {"content": CONSONANTS}} for at in range(2)]
    counts = {"usage": {"prompt_tokens": 31, "completion_tokens": 500}, "timings": {"prompt_n": 31}}
    body = encode({"choices": choices, **counts})
    async with running(limited(), engine="llama.cpp") as rig:
        rig.tokenizer = token_counter()
        await (await send(rig, chat(n=2))).respond([body], JSON | length_of(body))
        assert tokens_of(rig.only_outcome()) == (31, rig.tokenizer(2 * CONSONANTS), "estimated")
