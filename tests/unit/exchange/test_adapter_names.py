"""SGLang lists an adapter by its bare name, and runs it only when asked for BASE:ADAPTER."""

import json

import pytest

from testkit.chat import JSON, chat, completion
from testkit.stream import POD, running


@pytest.mark.parametrize(
    ("engine", "asked", "sent"),
    [("sglang", "sql", "base:sql"), ("sglang", "base:sql", "base:sql"), ("vllm", "sql", "sql")],
)
async def test_either_name_runs_the_adapter_and_is_billed_as_it(engine, asked, sent):
    async with running(engine=engine) as rig:
        cards = [{"id": "base", "parent": None}, {"id": "sql", "parent": "base"}]
        rig.set_cards(POD, *(card | {"owned_by": engine} for card in cards))
        envoy = rig.open()
        await envoy.request(chat(asked))
        assert json.loads(envoy.upstream.body)["model"] == sent
        await envoy.respond([completion(sent)], JSON)
        assert json.loads(envoy.client.body)["model"] == asked
        assert rig.only_outcome().model == "sql"
