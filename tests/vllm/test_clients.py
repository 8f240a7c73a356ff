"""Ordinary clients are refused nothing on a real vLLM, with keys, prices and limits on."""

import json
import subprocess

import pytest

from testkit.billing import PAYER, BillingGateway, call_every_api_with_the_sdks
from testkit.coding_agents import AGENTS
from testkit.programs import missing
from testkit.tenants import key_of
from testkit.vllm import COMMAND


@pytest.fixture(scope="module")
def gateway(run_for_module, vllm):
    return run_for_module(BillingGateway(vllm, vllm.model))


def test_the_official_sdks(gateway):
    call_every_api_with_the_sdks(gateway)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_coding_agents_request(gateway, agent):
    line = gateway.settled(gateway.post(**AGENTS[agent]))
    assert (line["outcome"], line["usage"]["source"]) == ("ok", "reported")


@pytest.mark.parametrize(
    ("backend", "path"), [("openai", "/v1/completions"), ("openai-chat", "/v1/chat/completions")]
)
def test_vllms_own_benchmark(gateway, vllm, tmp_path, monkeypatch, backend, path):
    if not COMMAND.exists():
        missing("vLLM's command is not installed (see scripts/install-vllm)")
    monkeypatch.setenv("OPENAI_API_KEY", key_of(PAYER))
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    before = gateway.metric("extproc_tokens_total", type="output", source="reported")
    command = [COMMAND, "bench", "serve", "--backend", backend, "--base-url", gateway.url, "--endpoint", path]
    command += ["--model", vllm.model, "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    command += ["--dataset-name", "random", "--random-input-len", "32", "--random-output-len", "8"]
    command += ["--num-prompts", "8", "--save-result", "--result-filename", tmp_path / "result.json"]
    subprocess.run(command, check=True, cwd=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (8, 64)
    assert gateway.metric("extproc_tokens_total", type="output", source="reported") - before == 64
