"""Which pods prefill, as discovery and doctor see it."""

import asyncio
import json

import pytest
from msgspec import Raw

from extproc.config import LiveConfig, parse_config
from extproc.doctor.objects import Installation
from extproc.doctor.prefill import check_prefillers
from extproc.fleet.discovery import Discovery
from extproc.fleet.pods import members_of
from extproc.fleet.registry import Fleet

CONNECTED = ["--kv-transfer-config", "{}"]


def pod(role=None, helper=None, args=CONNECTED, ready="True"):
    return {
        "kind": "Pod",
        "metadata": {"name": "p", "namespace": "n", "labels": {"llm-d.ai/role": role} if role else {}},
        "spec": {
            "containers": [{"image": "vllm/vllm-openai", "args": args}],
            "initContainers": [{"image": helper}] if helper else [],
        },
        "status": {"podIP": "192.0.2.1", "conditions": [{"type": "Ready", "status": ready}]},
    }


def members(*arguments, **options):
    return members_of((8000,), Raw(json.dumps(pod(*arguments, **options)).encode())) or []


def config_with(**pool):
    return parse_config(json.dumps({"pools": [{"name": "pool", **pool}]}).encode())


@pytest.mark.parametrize(
    ("label", "roles"),
    [
        (None, ["decode"]),
        ("decode", ["decode"]),
        ("prefill", ["prefill"]),
        ("encode-prefill", ["prefill"]),
        ("both", ["both"]),
        ("encode-prefill-decode", ["both"]),
        ("encode", []),
    ],
)
def test_the_label_gives_the_role(label, roles):
    assert [member.role for member in members(label)] == roles


@pytest.mark.parametrize(
    ("image", "has_helper"),
    [("llm-d/llm-d-routing-sidecar:v1", True), ("llm-d/llm-d-cuda:v1", False), ("mesh/sidecar", False)],
)
def test_llm_ds_helper_is_known_by_its_image(image, has_helper):
    assert members(helper=image)[0].has_helper == has_helper


async def test_listed_prefillers_join_their_pool_and_one_in_both_lists_only_prefills():
    both = "127.0.0.1:2"
    config = config_with(endpoints=["127.0.0.1:1", both], prefill={"endpoints": [both, "127.0.0.1:3"]})
    fleet = Fleet()
    changed = asyncio.Event()
    fleet.subscribe(changed.set)
    following = asyncio.create_task(Discovery(LiveConfig(config), fleet).run())
    await changed.wait()
    following.cancel()
    assert [endpoint.role for endpoint in fleet.endpoints] == ["decode", "prefill", "prefill"]


@pytest.mark.parametrize(
    ("decoder", "prefillers", "words"),
    [
        (pod(), [pod()], []),
        (pod("both"), [], []),
        (pod(), [], ["no ready prefiller"]),
        (pod(), [pod(ready="False")], ["no ready prefiller"]),
        (pod(args=[]), [pod()], ["--kv-transfer-config"]),
        (pod(), [pod(args=["--config", "a.yaml"])], []),
    ],
)
def test_doctor_finds_a_pool_that_cannot_split(decoder, prefillers, words):
    config = config_with(selector="a=b", prefill={})
    [pool] = config.pools
    installation = Installation({}, config, pods={pool: [decoder]}, prefillers={pool: prefillers})
    findings = list(check_prefillers(installation))
    assert len(findings) == len(words)
    assert all(word in str(finding) for word, finding in zip(words, findings, strict=True))
