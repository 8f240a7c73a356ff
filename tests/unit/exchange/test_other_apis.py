"""Audio, images, scoring and tokenizing: each is routed by its model, aliased, confined and metered."""

import gzip
import json

import pytest

from extproc.domain.values import Usage
from extproc.formats.apis import INFERENCE_PATHS
from testkit.audio import FORM, form, part, wav
from testkit.stream import OTHER_POD, POD, running
from testkit.tenants import signed, tenant

JSON = {"content-type": "application/json"}
TRANSCRIBE = "/v1/audio/transcriptions"
PODS = {POD: ["llama"], OTHER_POD: ["whisper"]}
ALIAS = {"models": [{"name": "ears", "targets": [{"model": "whisper"}]}]}
BY_SECOND = {"prices": [{"model": "whisper", "audioSecond": 0.001}]}
RECORDING = wav(3)
SECONDS = {"text": "Hello.", "usage": {"type": "duration", "seconds": 4}}
TOKENS = {"type": "transcript.text.done", "text": "Hello.", "usage": {"input_tokens": 80, "output_tokens": 3}}


def with_acme(*limits, **rules):
    return {"tenants": [tenant("acme", *limits, **rules)]}


async def send(rig, path, body, reply=None, headers=None):
    """A body of bytes is a form. `reply` is the server's JSON, if it is to answer."""
    envoy = rig.open()
    is_form = isinstance(body, bytes)
    sent = (FORM if is_form else JSON) | signed("acme") | (headers or {})
    await envoy.request(body if is_form else json.dumps(body).encode(), sent, path=path)
    if reply is not None:
        await envoy.respond([json.dumps(reply).encode()], JSON)
    return envoy


def refusal_of(envoy):
    assert not envoy.upstream.body
    return envoy.client.status, json.loads(envoy.client.body)["error"]["code"]


def events(*documents):
    return [b"data: %s\n\n" % json.dumps(each).encode() for each in documents]


@pytest.mark.parametrize("model_first", [True, False])
async def test_a_transcription_is_routed_aliased_and_billed_by_the_second(model_first):
    def with_model(name):
        return form(model=name, file=RECORDING) if model_first else form(file=RECORDING, model=name)

    async with running(ALIAS | BY_SECOND | with_acme(models=["ears"]), PODS) as rig:
        envoy = await send(rig, TRANSCRIBE, with_model("ears"), SECONDS)
        assert (envoy.destination, envoy.upstream.body) == (OTHER_POD, with_model("whisper"))
        assert json.loads(envoy.client.body) == SECONDS
        outcome = rig.only_outcome()
        assert (outcome.request.operation, outcome.model) == ("transcription", "whisper")
        assert (outcome.usage, outcome.cost) == (Usage(audio_seconds=4), 4_000_000)


@pytest.mark.parametrize(
    ("chunks", "seconds", "source"),
    [
        ([b'{"duration":4.2,"text":"Hello.","segments":[]}'], 5, "reported"),
        ([b'{"duration":"4.2","text":"Hello."}'], 5, "reported"),
        ([b'{"text":"Hello.","usage":{"type":"duration","seconds":0}}'], 3, "estimated"),
        ([b'{"text":"Hello.","duration":1e400}'], 3, "estimated"),
        ([b'{"text":"Hello."}'], 3, "estimated"),
        ([json.dumps(TOKENS).encode()], 3, "estimated"),
        ([b"Hello."], 3, "estimated"),
        ([b"everything is fine\n\n"], 3, "estimated"),
        (events({"choices": [{"delta": {"content": "Hello."}, "finish_reason": "stop"}]}), 3, "estimated"),
        (events({"type": "transcript.text.delta", "delta": "Hello."}, TOKENS), 3, "estimated"),
    ],
)
async def test_no_form_of_reply_makes_audio_free(chunks, seconds, source):
    async with running(BY_SECOND, PODS) as rig:
        envoy = await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING))
        await envoy.respond(chunks, {"content-type": "text/plain"})
        assert envoy.client.body == b"".join(chunks)
        outcome = rig.only_outcome()
        assert (outcome.result, outcome.usage.source, outcome.cost) == ("ok", source, seconds * 1_000_000)


async def test_a_long_transcript_shows_up_a_file_that_claims_to_be_short():
    async with running(BY_SECOND, PODS) as rig:
        await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING), {"text": "and so on " * 1000})
        assert rig.only_outcome().usage.audio_seconds == pytest.approx(
            3000 / 4, rel=0.1
        )  # as fast as anyone speaks


async def test_a_model_that_is_priced_by_tokens_is_billed_those_that_it_reports():
    async with running({"prices": [{"model": "whisper", "input": 1, "output": 2}]}, PODS) as rig:
        await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING), TOKENS)
        outcome = rig.only_outcome()
        assert (outcome.usage, outcome.cost) == (Usage(80, 3), 86_000)


async def test_a_client_that_leaves_pays_for_its_recording_and_one_that_gets_an_error_does_not():
    async with running(BY_SECOND, PODS) as rig:
        await (await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING))).hang_up()
        failing = await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING))
        await failing.respond([b'{"error":{"code":400}}'], JSON, status=400)
        assert [outcome.cost for outcome in rig.outcomes] == [3_000_000, 0]


async def test_seconds_are_held_and_charged_against_a_budget():
    async with running(BY_SECOND | with_acme({"spend": 0.01, "per": "day"}), PODS) as rig:
        assert refusal_of(await send(rig, TRANSCRIBE, form(model="whisper", file=wav(11))))[0] == 429
        for _ in range(2):
            await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING), SECONDS)
        assert rig.charged == {"spend": 8_000_000}
        assert refusal_of(await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING)))[0] == 429


@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        (form(model="whisper", file=RECORDING), (404, "model_not_found")),
        (form(file=RECORDING), (400, "model_required")),
        (form(part("model", "whisper"), file=RECORDING, model="llama"), (400, "model_repeated")),
        (form(model="llama", file=RECORDING)[:-20], (400, "invalid_form")),
        (form(model="llama", lora="other"), (400, "engine_field_not_allowed")),
        (form(model="llama", use_beam_search="true"), (400, "engine_field_not_allowed")),
        (
            form(model="llama", vllm_xargs=' {"kv_transfer_params":{"a":1}}'),
            (400, "engine_field_not_allowed"),
        ),
    ],
    ids=lambda value: str(len(value)),
)
async def test_a_form_gets_a_confined_tenant_no_further_than_json_would(body, refusal):
    async with running(with_acme(models=["llama"]), PODS) as rig:
        assert refusal_of(await send(rig, TRANSCRIBE, body)) == refusal


async def test_engine_controls_are_dropped_from_a_form():
    controls = {"priority": "-9", "use_beam_search": "False", "vllm_xargs": '{"rid":"a","x":1}'}
    async with running(with_acme(), PODS) as rig:
        envoy = await send(rig, TRANSCRIBE, form(part("priority", "1"), model="whisper", **controls))
        assert envoy.upstream.body == form(model="whisper", vllm_xargs='{"x":1}')


async def test_every_repeated_model_part_names_the_model_that_is_billed():
    async with running(with_acme(), PODS) as rig:
        envoy = await send(rig, TRANSCRIBE, form(part("model", "llama"), file=RECORDING, model="whisper"))
        assert envoy.upstream.body == form(part("model", "whisper"), file=RECORDING, model="whisper")


async def test_the_log_has_a_forms_fields_and_not_its_file():
    async with running({"log": {"text": True}}, PODS) as rig:
        await send(rig, TRANSCRIBE, form(model="whisper", file=RECORDING), SECONDS)
        assert json.loads(rig.only_outcome().prompt.data) == {"model": "whisper", "file": "[96044 bytes cut]"}


@pytest.mark.parametrize("path", INFERENCE_PATHS)
async def test_every_route_that_runs_a_model_is_routed_aliased_confined_and_metered(path):
    acme = with_acme({"requests": 1, "per": "day"}, models=["ears"])
    config = (
        ALIAS
        | acme
        | {"passthroughPaths": ["/v1/images/*", "/images/*", "/v1/audio/speech", "/audio/speech"]}
    )
    async with running(config, PODS) as rig:
        assert refusal_of(await send(rig, path, {"model": "llama"})) == (404, "model_not_found")
        envoy = await send(rig, path, {"model": "ears"}, {"usage": {"input_tokens": 7, "output_tokens": 0}})
        assert (envoy.destination, json.loads(envoy.upstream.body)["model"]) == (OTHER_POD, "whisper")
        assert (rig.outcomes[-1].model, rig.outcomes[-1].usage.input) == ("whisper", 7)
        assert refusal_of(await send(rig, path, {"model": "ears"}))[0] == 429


@pytest.mark.parametrize("path", ["/generate", "/infill", "/v2/embed", "/v1/systemone", "/invocations"])
async def test_an_engines_own_api_is_closed_or_else_routed_confined_and_billed_its_usage(path):
    acme = with_acme(models=["whisper"])
    async with running(acme, PODS) as rig:
        assert refusal_of(await send(rig, path, {"model": "whisper"})) == (404, "unknown_path")
        rig.reload(acme | {"passthroughPaths": [path]})
        assert refusal_of(await send(rig, path, {"model": "llama"})) == (404, "model_not_found")
        envoy = await send(rig, path, {"model": "whisper"}, {"usage": {"input_tokens": 7}})
        assert (envoy.destination, rig.outcomes[-1].usage.input) == (OTHER_POD, 7)


@pytest.mark.parametrize("path", ["/v1/score", "/classify", "/pooling"])
async def test_scoring_is_aliased_and_counted_against_limits(path):
    async with running(ALIAS | with_acme({"tokens": 100, "per": "day"}), PODS) as rig:
        reply = {"model": "whisper", "data": [], "usage": {"prompt_tokens": 12, "total_tokens": 12}}
        envoy = await send(rig, path, {"model": "ears", "input": "a"}, reply)
        assert (envoy.destination, json.loads(envoy.upstream.body)["model"]) == (OTHER_POD, "whisper")
        assert json.loads(envoy.client.body)["model"] == "ears"
        assert (rig.only_outcome().request.operation, rig.charged) == (path.split("/")[-1], {"tokens": 12})


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize", "/v1/responses/input_tokens"])
async def test_tokenizing_is_aliased_confined_and_free(path):
    async with running(ALIAS | with_acme({"requests": 1, "per": "day"}, models=["ears"]), PODS) as rig:
        envoy = await send(rig, path, {"model": "ears", "prompt": "a"}, {"input_tokens": 1})
        assert (envoy.destination, json.loads(envoy.upstream.body)["model"]) == (OTHER_POD, "whisper")
        assert (rig.only_outcome().usage, rig.charged) == (None, {})
        assert refusal_of(await send(rig, path, {"model": "llama"})) == (404, "model_not_found")


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/v1/images/generations", "/v1/images/edits"])
async def test_a_route_that_cannot_be_metered_is_closed_when_enforcing_unless_passed_through(path):
    async with running(ALIAS | with_acme(), PODS) as rig:
        envoy = await send(rig, path, {"model": "ears"})
        assert refusal_of(envoy) == (404, "unknown_path") and b"passthroughPaths" in envoy.client.body
        for config in (ALIAS, ALIAS | with_acme() | {"passthroughPaths": [path]}):
            rig.reload(config)
            envoy = await send(rig, path, {"model": "ears"}, {"data": []})
            assert (envoy.destination, envoy.upstream.body) == (OTHER_POD, b'{"model": "whisper"}')
            assert (rig.outcomes[-1].result, rig.outcomes[-1].usage) == ("ok", None)
        await send(rig, path, form(model="ears"), {"usage": {"prompt_tokens": 5, "completion_tokens": 900}})
        assert rig.outcomes[-1].usage == Usage(5, 900)


async def test_raw_speech_is_never_held_back_whatever_it_begins_with():
    async with running(ALIAS, PODS) as rig:
        envoy = await send(rig, "/v1/audio/speech", {"model": "ears"})
        await envoy.response_headers({"content-type": "audio/pcm"})
        await envoy.response_body(b"{\x00\x01")
        assert envoy.client.body == b"{\x00\x01"


@pytest.mark.parametrize(
    ("path", "body", "refusal"),
    [
        (TRANSCRIBE, form(model="whisper-1", file=RECORDING), (404, "model_not_found")),
        (TRANSCRIBE, form(model="whisper").replace(b"\r\n", b"\n"), (400, "invalid_form")),
        ("/tokenize", {"model": "default"}, (404, "model_not_found")),
    ],
    ids=["unknown model", "odd form", "json"],
)
async def test_an_open_route_leaves_an_unknown_model_or_an_odd_body_to_the_server(path, body, refusal):
    async with running(with_acme(), {POD: ["whisper"]}) as rig:
        assert refusal_of(await send(rig, path, body)) == refusal
        for config in ({}, with_acme() | {"passthroughPaths": [path]}):
            rig.reload(config)
            envoy = await send(rig, path, body, {"text": "Hello."})
            assert (envoy.destination, envoy.client.status) == (POD, 200)


@pytest.mark.parametrize(
    ("engine", "asked", "sent"),
    [
        ("vllm", "/chat/completions?api-version=1", "/v1/chat/completions?api-version=1"),
        ("vllm", "/embeddings", "/v1/embeddings"),
        ("vllm", "/v1/tokenize", "/tokenize"),
        ("vllm", "/v1/classify", "/classify"),
        ("vllm", "/v2/rerank", "/v2/rerank"),
        ("vllm", "/version", "/version"),
        ("llama.cpp", "/messages", "/v1/messages"),
        ("llama.cpp", "/completions", "/completions"),
        ("llama.cpp", "/embeddings", "/embeddings"),
        ("sglang", "/classify", "/classify"),
        ("sglang", "/v1/classify", "/v1/classify"),
        ("", "/embeddings", "/embeddings"),
    ],
)
async def test_a_path_is_spelt_as_its_engine_needs_unless_that_is_another_api(engine, asked, sent):
    async with running(engine=engine) as rig:
        assert (await send(rig, asked, {"model": "llama"})).upstream.headers[":path"] == sent


async def test_a_compressed_body_is_refused_by_its_encodings_name():
    async with running(with_acme()) as rig:
        gzipped = JSON | {"content-encoding": "gzip"}
        envoy = await send(rig, "/v1/embeddings", gzip.compress(b'{"model":"llama"}'), headers=gzipped)
        assert refusal_of(envoy) == (415, "unsupported_content_encoding") and b"`gzip`" in envoy.client.body
        mislabelled = await send(
            rig, "/v1/embeddings", {"model": "llama"}, headers={"content-encoding": "utf-8"}
        )
        assert mislabelled.destination == POD


async def get(rig, path, headers=None, method="GET"):
    envoy = rig.open()
    await envoy.request(b"", headers, method=method, path=path)
    return envoy.client


@pytest.mark.parametrize("method", ["GET", "HEAD"])
async def test_health_needs_neither_a_key_nor_a_pod(method):
    async with running(with_acme({"requests": 0, "per": "day"}), {}) as rig:
        assert (await get(rig, "/health", method=method)).status == 200
        assert (await get(rig, "/health/../v1/models")).status == 401
        assert rig.ledger == []


async def test_a_model_whose_name_is_a_path_can_be_retrieved():
    async with running(pods={POD: ["/models/x.gguf"]}) as rig:
        assert json.loads((await get(rig, "/v1/models/%2Fmodels%2Fx.gguf")).body)["id"] == "/models/x.gguf"


async def test_the_other_names_on_a_card_lead_to_its_model_under_that_models_rules():
    config = {"tenants": [tenant("acme"), tenant("denied", deniedModels=["llama"])]}
    async with running(config | {"prices": [{"model": "llama", "input": 1}]}) as rig:
        rig.set_cards(POD, {"id": "llama", "aliases": ["llama", "small"]})
        envoy = await send(rig, "/v1/embeddings", {"model": "small"}, {"usage": {"prompt_tokens": 5}})
        assert (envoy.destination, rig.only_outcome().cost) == (POD, 5000)
        assert json.loads((await get(rig, "/v1/models/small", signed("acme"))).body)["id"] == "llama"
        denied = await send(rig, "/v1/embeddings", {"model": "small"}, headers=signed("denied"))
        assert refusal_of(denied) == (404, "model_not_found")
