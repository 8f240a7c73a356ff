"""What is held for a request, and billed for it when its server reports nothing."""

import json

import pytest

from extproc.formats.json_depth import MAX_KEYS
from testkit.chat import ENFORCING, JSON, KEY, PROMPT_ESTIMATE, chat, encode, length_of, token, tokens_of
from testkit.stream import POD, running
from testkit.tenants import signed, tenant

SPEED = 100  # tokens a second, once `teach_speed` has run
ROLE = b'data: {"id":"c","choices":[{"index":0,"delta":{"role":"assistant"}}]}\n\n'


def reply(prompt_tokens, completion_tokens):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return encode({"choices": [{"index": 0, "finish_reason": "stop"}], "usage": usage})


async def send(rig, body, key=KEY, **first):
    envoy = rig.open()
    await envoy.request(body, key, **first)
    return envoy


async def answer(envoy, body):
    await envoy.respond([body], JSON | length_of(body))


async def teach_speed(rig, key=KEY, speed=SPEED):
    envoy = await send(rig, chat(), key)
    await rig.advance(1)
    await answer(envoy, reply(PROMPT_ESTIMATE, speed))


async def work(rig, seconds, steps_per_second, is_step_a_token=False):
    """Time passes, and the pod's count of steps is read four times a second."""
    for _ in range(int(seconds * 4)):
        await rig.advance(0.25)
        rig.read_steps(POD, steps_per_second / 4, is_step_a_token)


async def leave(rig, envoy):
    await envoy.hang_up()
    return tokens_of(rig.outcomes[-1])


def estimated(output, input=PROMPT_ESTIMATE):
    return input, pytest.approx(output, abs=2), "estimated"


@pytest.mark.parametrize(
    ("fields", "output"),
    [({}, 300), ({"max_tokens": 5000}, 300), ({"max_tokens": 120}, 120), ({"max_tokens": 120, "n": 3}, 360)],
)
async def test_an_unstreamed_hang_up_pays_for_the_time_that_the_pod_worked(fields, output):
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(**fields))
        await work(rig, 3, SPEED)
        assert await leave(rig, envoy) == estimated(output)
        assert rig.charged["requests"] == 2


@pytest.mark.parametrize("speed", [20, 400])
async def test_the_pods_own_steps_outrank_the_speed_of_earlier_replies(speed):
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat())
        await work(rig, 3, speed, is_step_a_token=True)
        assert await leave(rig, envoy) == estimated(3 * speed)


async def test_a_burst_in_a_script_that_the_model_has_never_counted_stays_near_its_limit():
    real_tokens = 1100  # SmolLM2 takes about two for a character
    chinese = chat(messages=[{"role": "user", "content": "今天早上我们在河边散步" * 50}], max_tokens=1)
    tenants = [
        tenant("acme", {"tokens": 10_000, "per": "day"}),
        tenant("small", {"tokens": 500, "per": "day"}),
    ]
    async with running({"tenants": tenants}) as rig:
        admitted = sum([bool((await send(rig, chinese)).upstream.body) for _ in range(50)])
        assert 7000 < admitted * real_tokens < 13_000
        assert (await send(rig, chinese, signed("small"))).upstream.body  # the margin alone refuses nothing


async def test_hanging_up_before_any_reading_of_the_pod_is_not_free():
    async with running(ENFORCING) as rig:
        await work(rig, 10, 0)  # idle, which is not hung
        envoy = await send(rig, chat(stream=True))
        await rig.advance(0.1)
        assert await leave(rig, envoy) == estimated(0)


async def test_our_deadline_is_billed_as_a_hang_up():
    async with running(ENFORCING | {"requests": {"deadlineSeconds": 2}}) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(max_tokens=5000))
        await work(rig, 2.25, SPEED)
        assert (envoy.client.status, tokens_of(rig.outcomes[-1])) == (504, estimated(200))


async def test_a_hang_up_that_names_no_model_pays_for_the_pods():
    async with running(ENFORCING) as rig:
        envoy = await send(rig, chat(model=None))
        await work(rig, 1, SPEED)
        await envoy.hang_up()
        outcome = rig.only_outcome()
        assert outcome.model == "llama"
        assert outcome.cost == 1000 * (outcome.usage.input + 2 * outcome.usage.output) > 0


async def test_leaving_before_the_counts_at_the_end_of_a_body_is_not_free():
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat())
        await rig.advance(2)
        await envoy.response_headers(JSON | {"content-length": "9999"})
        await envoy.response_body(b'{"choices":[{"message":{"content":"All of the text')
        await rig.advance(60)
        assert await leave(rig, envoy) == estimated(200)


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 5000}, {"stream": True}])
async def test_a_pod_that_takes_no_step_costs_neither_tokens_nor_a_request(fields):
    async with running(ENFORCING) as rig:
        envoy = await send(rig, chat(**fields))
        if fields.get("stream"):
            await envoy.response_headers()
        await work(rig, 3, 0)
        assert await leave(rig, envoy) is None
        assert rig.charged == {}


async def test_a_pod_known_to_hang_costs_nothing_however_soon_the_next_client_leaves():
    async with running(ENFORCING) as rig:
        await send(rig, chat())
        await work(rig, 3, 0)
        assert await leave(rig, await send(rig, chat())) is None


@pytest.mark.parametrize(("seconds_unread_before", "is_billed"), [(0, False), (60, True)])
async def test_a_pod_whose_probes_stop_as_it_falls_silent_has_hung(seconds_unread_before, is_billed):
    async with running(ENFORCING) as rig:
        await work(rig, 1, 0)
        await rig.advance(seconds_unread_before)
        envoy = await send(rig, chat())
        await rig.advance(7)
        assert bool(await leave(rig, envoy)) == is_billed


async def test_a_pod_that_hangs_halfway_is_paid_until_then():
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat())
        await work(rig, 2, SPEED)
        await work(rig, 20, 0)
        assert await leave(rig, envoy) == estimated(200)


@pytest.mark.parametrize(
    ("fields", "seconds", "usage"),
    [
        ({"max_tokens": 100}, 3, estimated(100)),
        ({"max_tokens": 100}, 5, None),
        ({"stream": True}, 1, estimated(0)),
        ({"stream": True}, 2, None),
        ({}, 60, estimated(500)),
    ],
)
async def test_a_pod_that_counts_no_steps_has_hung_once_it_is_long_overdue(fields, seconds, usage):
    async with running(ENFORCING | {"requests": {"defaultMaxTokens": 500}}) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(**fields))
        await rig.advance(seconds)
        assert await leave(rig, envoy) == usage


@pytest.mark.parametrize("status", [502, 503])
async def test_a_request_that_envoy_could_not_deliver_costs_nothing(status):
    async with running(ENFORCING) as rig:
        envoy = await send(rig, chat())
        await envoy.local_reply(status)
        assert (rig.only_outcome().usage, rig.charged) == (None, {})


async def test_an_error_that_came_after_generating_is_billed_by_time():
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat())
        await rig.advance(2)
        error = encode({"error": {"code": 500, "message": "Failed to parse input at pos 3: The text"}})
        await envoy.respond([error], JSON, status=500)
        assert tokens_of(rig.outcomes[-1]) == estimated(200)


@pytest.mark.parametrize(("steps_per_second", "output"), [(SPEED, 301), (0, 1)])
async def test_a_streams_silence_is_billed_only_while_its_pod_works(steps_per_second, output):
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(stream=True))
        await envoy.response_headers()
        await envoy.response_body(token())
        await work(rig, 3, steps_per_second)
        assert await leave(rig, envoy) == estimated(output)


async def test_hidden_reasoning_before_the_text_is_billed():
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(stream=True, include_reasoning=False))
        await envoy.response_headers()
        await envoy.response_body(ROLE)
        await work(rig, 3, SPEED)
        await envoy.response_body(token())
        assert await leave(rig, envoy) == estimated(301)


async def test_an_echoed_prompt_is_not_billed_as_output():
    prompt = "Once upon a time " * 100
    async with running(ENFORCING) as rig:
        body = encode({"model": "llama", "prompt": prompt, "echo": True, "stream": True})
        envoy = await send(rig, body, path="/v1/completions")
        await envoy.response_headers()
        for text in (f"{prompt} a", " cat", " sat"):
            await envoy.response_body(b"data: %s\n\n" % encode({"choices": [{"index": 0, "text": text}]}))
        assert (await leave(rig, envoy))[1] == 3


async def test_a_tenants_slow_replies_do_not_change_anothers_speed():
    async with running(ENFORCING | {"tenants": [tenant("acme"), tenant("slow")]}) as rig:
        await teach_speed(rig)
        for _ in range(5):
            await teach_speed(rig, signed("slow"), speed=20)
        envoy = await send(rig, chat())
        await work(rig, 3, SPEED)
        assert await leave(rig, envoy) == estimated(300)


async def test_a_tenant_cannot_teach_its_own_speed_far_below_what_others_have_seen():
    async with running(ENFORCING | {"tenants": [tenant("acme"), tenant("one"), tenant("two")]}) as rig:
        await teach_speed(rig, signed("one"))
        await teach_speed(rig, signed("two"))
        await teach_speed(rig, speed=20)
        envoy = await send(rig, chat())
        await work(rig, 3, SPEED)
        assert await leave(rig, envoy) == estimated(240)


@pytest.mark.parametrize(("speeds", "output"), [([1000], 90), ([16], 90), ([100, 1000], 300), ([16, 20], 60)])
async def test_a_newcomer_pays_by_a_speed_that_two_tenants_agree_on(speeds, output):
    async with running(ENFORCING | {"tenants": [tenant("acme"), tenant("0"), tenant("1")]}) as rig:
        for name, speed in enumerate(speeds):
            await teach_speed(rig, signed(str(name)), speed)
        envoy = await send(rig, chat())
        await work(rig, 3, SPEED)
        assert await leave(rig, envoy) == estimated(output)


async def test_a_streams_silence_is_billed_by_the_pods_own_steps():
    async with running(ENFORCING) as rig:
        await teach_speed(rig, speed=20)
        envoy = await send(rig, chat(stream=True))
        await envoy.response_headers()
        await envoy.response_body(token())
        await work(rig, 3, SPEED, is_step_a_token=True)
        assert await leave(rig, envoy) == estimated(301)


async def test_a_stream_that_comes_in_one_burst_does_not_make_others_pay_for_its_speed():
    async with running(ENFORCING | {"tenants": [tenant("acme"), tenant("bursty")]}) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(stream=True), signed("bursty"))
        await rig.advance(10)
        await envoy.response_headers()
        await envoy.response_body(token())
        await rig.advance(0.01)
        await envoy.response_body(b"data: %s\n\n" % reply(PROMPT_ESTIMATE, 10 * SPEED), end=True)
        envoy = await send(rig, chat())
        await work(rig, 3, SPEED)
        assert await leave(rig, envoy) == estimated(300)


async def test_reported_counts_teach_the_next_estimate():
    chinese = chat(messages=[{"role": "user", "content": "今天早上我们在河边散步" * 50}])
    async with running(ENFORCING) as rig:
        await answer(await send(rig, chinese), reply(1100, 1))
        assert rig.outcomes[-1].input_estimate < 500
        assert (await leave(rig, await send(rig, chinese)))[0] == pytest.approx(1100, rel=0.05)


def response(response_id, input_tokens=None):
    usage = input_tokens and {"input_tokens": input_tokens, "output_tokens": 3000}
    status = "completed" if usage else "in_progress"
    return {"id": response_id, "model": "llama", "status": status, "usage": usage}


async def store(rig, response_id, model="llama", **fields):
    envoy = await send(rig, encode({"model": model, "input": "Hi", **fields}), path="/v1/responses")
    if not fields.get("stream"):
        return await answer(envoy, encode(response(response_id, 30_000)))
    created = {"type": "response.created", "response": response(response_id)}
    completed = {"type": "response.completed", "response": response(response_id, 30_000)}
    return await envoy.respond([b"data: %s\n\n" % encode(event) for event in (created, completed)])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_follow_up_holds_and_pays_for_its_history(stream):
    follow_up = encode({"model": "llama", "input": "Go on", "previous_response_id": "resp_1", "stream": True})
    async with running({"tenants": [tenant("acme", {"tokens": 110_000, "per": "day"})]}) as rig:
        await store(rig, "resp_1", stream=stream)
        clients = [await send(rig, follow_up, path="/v1/responses") for _ in range(3)]
        assert [bool(each.upstream.body) for each in clients] == [True, True, False]
        assert (await leave(rig, clients[0]))[0] == pytest.approx(33_000, abs=20)


async def retrieve(rig, response_id):
    return await send(rig, b"", method="GET", path=f"/v1/responses/{response_id}")


async def test_responses_that_are_not_stored_push_no_stored_id_out(monkeypatch):
    monkeypatch.setattr("extproc.routing.stored_responses.MAX_RESPONSES", 2)
    async with running(ENFORCING) as rig:
        await store(rig, "resp_kept")
        for number in range(3):
            await store(rig, f"resp_{number}", store=False)
        assert (await retrieve(rig, "resp_kept")).destination == POD


async def test_a_retrieved_response_has_the_alias_that_made_it():
    async with running(ENFORCING) as rig:
        await store(rig, "resp_1", model="chat")
        envoy = await retrieve(rig, "resp_1")
        await answer(envoy, encode(response("resp_1", 30_000)))
        assert json.loads(envoy.client.body)["model"] == "chat"
        assert rig.outcomes[-1].usage is None


async def test_counting_tokens_neither_uses_nor_needs_a_request_of_the_limit():
    async with running({"tenants": [tenant("acme", {"requests": 1, "per": "day"})]}) as rig:
        for path in ("/v1/messages/count_tokens", "/v1/chat/completions", "/v1/messages/count_tokens"):
            envoy = await send(rig, chat(), path=path)
            await answer(envoy, reply(5, 5))
            assert envoy.client.status == 200
        assert rig.charged == {"requests": 1}


async def test_keep_alive_comments_do_not_hide_a_streams_silence():
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(stream=True))
        await envoy.response_headers()
        await envoy.response_body(token())
        for _ in range(3):
            await work(rig, 1, SPEED)
            await envoy.response_body(b": keep-alive\n\n")
        assert await leave(rig, envoy) == estimated(301)


@pytest.mark.parametrize("fields", [{"n": 10}, {"prompt": ["ignored"] * 10}], ids=["n", "prompt"])
async def test_choices_that_end_early_or_are_never_made_do_not_make_a_model_seem_slow(fields):
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        for _ in range(5):
            envoy = await send(rig, chat(**fields))
            await rig.advance(2)
            await answer(envoy, reply(PROMPT_ESTIMATE, 2 * SPEED))
        envoy = await send(rig, chat())
        await work(rig, 3, SPEED)
        assert (await leave(rig, envoy))[1:] == estimated(300)[1:]


async def test_leaving_before_the_end_of_a_body_pays_for_the_text_that_came():
    async with running(ENFORCING) as rig:
        envoy = await send(rig, chat())
        await rig.advance(2)
        await envoy.response_headers(JSON | {"content-length": "999999"})
        await envoy.response_body(
            b'{"choices":[{"message":{"content":"%s"},"logprobs":' % (b"the cat " * 500)
        )
        assert (await leave(rig, envoy))[1] > 500


async def test_leaving_before_the_end_of_a_body_pays_for_the_pods_own_steps():
    async with running(ENFORCING) as rig:
        envoy = await send(rig, chat())
        await work(rig, 3, 400, is_step_a_token=True)
        await envoy.response_headers(JSON | {"content-length": "999999"})
        await envoy.response_body(b'{"choices":[')
        assert await leave(rig, envoy) == estimated(1200)


@pytest.mark.parametrize("fields", [{}, {"include_reasoning": False}], ids=["text", "hidden reasoning"])
@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
async def test_output_is_billed_by_time_when_an_echo_buries_the_counts(stream, fields):
    echoed = {"metadata": [{"usage": {}}] * MAX_KEYS, "user": "u" * 9 * 2**20}
    whole = {"metadata": echoed["metadata"], **response("resp_1", 10), "user": echoed["user"]}
    body = {"model": "llama", "input": "Hi", "stream": stream, **fields, **echoed}
    last = b"data: %s\n\n" % encode({"type": "response.completed", "response": whole})
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, encode(body), path="/v1/responses")
        if stream:
            await envoy.response_headers()
            await envoy.response_body(b'data: {"type":"response.in_progress"}\n\n')
            await work(rig, 3, SPEED)
            await envoy.response_body(b'data: {"type":"response.output_text.delta","delta":"42"}\n\n')
            await envoy.response_body(last[:-2])
            await envoy.response_body(last[-2:], end=True)
        else:
            await work(rig, 3, SPEED)
            await answer(envoy, encode(whole))
        assert tokens_of(rig.outcomes[-1])[1:] == estimated(300)[1:]


@pytest.mark.parametrize(
    "fields",
    [{"messages": [{"role": "user", "content": "\r" * 2000}]}, {"reasoning_effort": "the cat " * 1000}],
    ids=["carriage returns", "a setting that a template prints"],
)
async def test_text_that_reaches_the_model_is_held(fields):
    async with running(ENFORCING) as rig:
        await send(rig, chat(max_tokens=1, **fields))
        assert rig.held["reserved"] > 1000


async def test_leaving_a_response_while_it_reasons_unseen_pays_for_the_time():
    body = encode({"model": "llama", "input": "Hi", "stream": True, "include_reasoning": False})
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, body, path="/v1/responses")
        await envoy.response_headers()
        await envoy.response_body(b'data: {"type":"response.in_progress"}\n\n')
        await work(rig, 3, SPEED)
        assert (await leave(rig, envoy))[1:] == estimated(300)[1:]


async def test_a_burst_of_tiny_chats_on_a_model_that_has_never_answered_stays_near_its_limit():
    real_tokens = 35  # SmolLM2's template is 30 of them
    tiny = chat(messages=[{"role": "user", "content": "Hi there"}], max_tokens=1)
    async with running({"tenants": [tenant("acme", {"tokens": 600, "per": "day"})]}) as rig:
        admitted = sum([bool((await send(rig, tiny)).upstream.body) for _ in range(50)])
        assert 300 < admitted * real_tokens < 780


async def test_spaces_mixed_with_tabs_are_not_taken_for_indentation():
    mixed = chat(messages=[{"role": "user", "content": " \t" * 1500}], max_tokens=1)  # 1,539 for SmolLM2
    async with running({"tenants": [tenant("acme", {"tokens": 1150, "per": "day"})]}) as rig:
        assert (await send(rig, mixed)).client.status == 429


async def test_an_api_that_generates_nothing_is_billed_no_output_for_a_silent_stream():
    async with running(ENFORCING) as rig:
        envoy = rig.open()
        await envoy.request(b'{"model":"llama","input":"Hello"}', KEY, path="/v1/embeddings")
        await envoy.response_headers()
        await envoy.response_body(b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n')
        await work(rig, 3, 50)
        await envoy.hang_up()
        assert rig.only_outcome().usage.output == 0


async def open_response_stream(rig, **fields):
    envoy = await send(
        rig, encode({"model": "llama", "input": "Hi", "stream": True, **fields}), path="/v1/responses"
    )
    await envoy.response_headers()
    await envoy.response_body(b'data: {"type":"response.in_progress"}\n\n')
    return envoy


@pytest.mark.parametrize(
    ("fields", "seconds", "output"), [({"stop": ["x" * 200]}, 3, 300), ({}, 3, 0), ({}, 13, 300)]
)
async def test_a_response_that_withholds_its_text_pays_for_the_time(fields, seconds, output):
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await open_response_stream(rig, **fields)
        await work(rig, seconds, SPEED)
        assert (await leave(rig, envoy))[1:] == (pytest.approx(output, abs=5), "estimated")


async def test_only_completions_can_echo_a_prompt():
    delta = encode({"type": "response.output_text.delta", "delta": "the cat sat on the mat " * 10})
    async with running(ENFORCING) as rig:
        envoy = await open_response_stream(rig, echo=True, prompt=[""] * 100)
        await envoy.response_body(b"data: %s\n\n" % delta)
        assert (await leave(rig, envoy))[1] > 30


@pytest.mark.parametrize("pad", ["\\" * 500_000, [""] * 300_000], ids=["backslashes", "empty strings"])
async def test_padding_that_keeps_the_sample_from_the_text_costs_more_than_the_text(pad):
    padded = chat(messages=[{"role": "user", "content": "the cat " * 200, "pad": pad}], stream=True)
    async with running(ENFORCING) as rig:
        assert (await leave(rig, await send(rig, padded)))[0] > 20_000


@pytest.mark.parametrize(("tokens_read", "output"), [(5, 400), (SPEED // 2, 401)])
async def test_a_client_that_reads_slowly_pays_for_what_the_pod_made(tokens_read, output):
    async with running(ENFORCING) as rig:
        await work(rig, 1, SPEED, is_step_a_token=True)
        envoy = await send(rig, chat(stream=True))
        await envoy.response_headers()
        await envoy.response_body(token())
        for _ in range(8):
            await work(rig, 0.5, SPEED, is_step_a_token=True)
            await envoy.response_body(token() * tokens_read)
        assert await leave(rig, envoy) == estimated(output)


async def test_a_stream_that_ends_in_an_error_about_its_output_pays_for_the_time():
    error = {"error": {"code": 500, "message": "Failed to parse input at pos 3: The text"}}
    async with running(ENFORCING) as rig:
        await teach_speed(rig)
        envoy = await send(rig, chat(stream=True))
        await envoy.response_headers()
        await envoy.response_body(token())
        await work(rig, 2, SPEED)
        await envoy.response_body(b"data: %s\n\n" % encode(error), end=True)
        assert tokens_of(rig.outcomes[-1]) == estimated(200)


async def test_one_tenants_dense_text_gets_no_other_refused():
    tenants = [tenant("acme", {"tokens": 150, "per": "day"}), tenant("dense")]
    async with running({"tenants": tenants}) as rig:
        for _ in range(20):
            await answer(await send(rig, chat(), signed("dense")), reply(3 * PROMPT_ESTIMATE, 1))
        assert (await send(rig, chat(max_tokens=1))).upstream.body
        assert rig.held["reserved"] > 2 * PROMPT_ESTIMATE


@pytest.mark.parametrize("last_event", [b"", b'data: {"error":{"code":400}}\n\n'], ids=["hang-up", "error"])
async def test_a_slow_reader_pays_for_each_choice_that_is_under_way(last_event):
    usage = {"prompt_tokens": 31, "completion_tokens": 1}
    async with running(ENFORCING) as rig:
        await work(rig, 1, SPEED, is_step_a_token=True)
        envoy = await send(rig, chat(stream=True, n=2))
        await envoy.response_headers()
        for _ in range(8):
            for index in range(2):
                event = {"choices": [{"index": index, "delta": {"content": "a"}}], "usage": usage}
                await envoy.response_body(b"data: %s\n\n" % encode(event))
            await work(rig, 0.5, SPEED, is_step_a_token=True)
        if last_event:
            await envoy.response_body(last_event, end=True)
        assert await leave(rig, envoy) == estimated(800, input=31)


async def test_one_other_tenant_keeps_a_tenant_from_teaching_itself_a_crawl():
    async with running(ENFORCING | {"tenants": [tenant("acme"), tenant("other")]}) as rig:
        await teach_speed(rig, signed("other"))
        await teach_speed(rig, speed=16)
        envoy = await send(rig, chat())
        await work(rig, 3, SPEED)
        assert await leave(rig, envoy) == estimated(3 * 24)
