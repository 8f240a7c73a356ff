"""What a request leaves behind: metrics, its log line and Envoy's metadata."""

import json
import sys

from extproc.local.simulated_replies import Generation
from testkit.pods import Pod, Script
from testkit.product import Envoy, Sidecar, Up, chat, pool
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"


def test_the_contracts_metrics_and_the_log_line(run):
    pod = run(Pod())
    gateway = run(Up({"pools": [pool(pod)]}))
    generation = Generation("chat", "m", 20, 16, 5, wants_usage=True)
    pod.script = Script([generation.opening(), 0.2, *generation.tokens(), generation.closing()])
    body = chat("a secret prompt", stream=True, temperature=0.5)
    line = gateway.settled(
        gateway.http.post(f"{CHAT}?key=hunter2", json=body, headers={"authorization": "Bearer hunter2"})
    )

    assert line.items() >= {"status": 200, "response_id": generation.id, "finish_reasons": ["stop"]}.items()
    assert line["parameters"] == {"temperature": 0.5}
    assert 0.2 <= line["first_token_seconds"] <= line["duration_seconds"]
    assert not any(secret in gateway.output() for secret in ("secret prompt", "hunter2", "comes"))

    labels = {"model": "m", "tenant": "default"}
    assert gateway.metric("extproc_requests_total", **labels, operation="chat", outcome="ok") == 1
    tokens = gateway.samples("extproc_tokens_total", **labels, source="reported")
    assert {sample.labels["type"]: sample.value for sample in tokens} == {
        "input": 20,
        "cached_input": 16,
        "output": 5,
    }
    labels = {"gen_ai_operation_name": "chat", "gen_ai_request_model": "m", "gen_ai_response_model": "m"}
    assert gateway.metric("gen_ai_client_token_usage_sum", **labels, gen_ai_token_type="output") == 5
    for name in ("request_duration", "time_to_first_token", "time_per_output_token"):
        assert gateway.metric(f"gen_ai_server_{name}_seconds_count", **labels) == 1
    assert gateway.metric("extproc_event_loop_lag_seconds_count") > 0

    gateway.reload({"pools": [pool(pod)], "log": {"text": True}})
    line = gateway.settled(gateway.http.post(CHAT, json=body | {"tools": [{"authorization": "hunter2"}]}))
    assert "hunter2" not in line["request_body"]
    assert ("a secret prompt" in line["request_body"], "comes" in line["response_body"]) == (True, True)


def test_envoy_has_the_usage_even_if_the_client_hangs_up(run, tmp_path):
    pod, log = run(Pod()), tmp_path / "access.log"
    sidecar = run(Sidecar({"pools": [pool(pod)]}))

    def log_metadata(manager, _clusters):
        settings = {
            "@type": "type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog",
            "path": str(log),
            "log_format": {"text_format_source": {"inline_string": "%DYNAMIC_METADATA(llm)%\n"}},
        }
        manager["access_log"] = [{"name": "file", "typed_config": settings}]

    envoy = run(Envoy([sidecar], {"default": [pod.address]}, log_metadata))
    generation = Generation("chat", "m", 20, 0, 3, wants_usage=True)
    *early, late = generation.tokens()
    for chunks, last_read in (
        ([*early, late, generation.closing()], "[DONE]"),
        ([*early, 1.1, late], "comes"),
    ):
        pod.script = Script([*chunks, 600])
        with envoy.http.stream("POST", CHAT, json=chat(stream=True)) as reply:
            next(line for line in reply.iter_lines() if last_read in line)
        sidecar.settled(reply)
    envoy.process.terminate()  # which flushes the log
    wait_for(lambda: log.read_text().count("\n") == 2)
    exact, estimated = map(json.loads, log.read_text().splitlines())
    assert exact == {
        "input_tokens": 20,
        "output_tokens": 3,
        "total_tokens": 23,
        "model": "m",
        "tenant": "default",
    }
    assert (estimated["output_tokens"], estimated["total_tokens"] > 3) == (3, True)


def test_an_untested_grpcio_counts_the_same_through_its_public_calls(run):
    code = "import grpc; grpc.__version__ = '9.0.0'; from extproc.cli import main; main()"
    gateway = run(Up({"pools": [pool(run(Pod(token_seconds=0.005)))]}, command=[sys.executable, "-c", code]))
    usage = gateway.settled(gateway.http.post(CHAT, json=chat(stream=True, max_tokens=9)))["usage"]
    assert (usage["output"], usage["source"]) == (9, "reported")
