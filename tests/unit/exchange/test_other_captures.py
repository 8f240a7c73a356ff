"""What a real vLLM answered on the audio, scoring and tokenizer routes: billed right, and passed on whole."""

import json
import math

import pytest

from testkit.audio import FORM, form, wav
from testkit.captures import CAPTURES
from testkit.stream import POD, running

RECORDED = [json.loads(line) for line in (CAPTURES / "vllm/other_apis.jsonl").read_text().splitlines()]
PRICES = [{"model": "whisper", "audioSecond": 0.001}, {"model": "minilm", "input": 1}]
WITH_SECONDS = ("transcription", "transcription-text", "transcription-verbose")


def each_capture(has_form):
    captures = [capture for capture in RECORDED if ("form" in capture) == has_form]
    return pytest.mark.parametrize("capture", captures, ids=lambda capture: capture["case"])


async def replay(capture, body, headers):
    reply = capture["body"].encode()
    async with running({"prices": PRICES}, {POD: ["whisper", "minilm"]}) as rig:
        envoy = rig.open()
        await envoy.request(body, headers, path=capture["path"])
        chunks = [reply[start : start + 97] for start in range(0, len(reply), 97)]
        await envoy.respond(chunks, {"content-type": capture["content_type"]}, status=capture["status"])
        assert (envoy.upstream.headers[":path"], envoy.upstream.body) == (capture["path"], body)
        assert (envoy.client.body, rig.only_outcome().result) == (reply, "ok")
        return rig.only_outcome()


@each_capture(has_form=True)
async def test_a_recording_costs_the_same_in_every_format(capture):
    seconds = capture["recording_seconds"]
    outcome = await replay(capture, form(file=wav(seconds), **capture["form"]), FORM)
    assert outcome.cost == math.ceil(seconds) * 1_000_000
    assert (outcome.usage.source == "reported") == (capture["case"] in WITH_SECONDS)


@each_capture(has_form=False)
async def test_a_json_route_is_billed_the_tokens_that_it_reports(capture):
    outcome = await replay(capture, json.dumps(capture["json"]).encode(), {})
    if "tokenize" in capture["path"]:
        assert outcome.usage is None
    else:
        tokens = json.loads(capture["body"])["usage"]["prompt_tokens"]
        assert (outcome.usage.source, outcome.cost) == ("reported", tokens * 1000)
