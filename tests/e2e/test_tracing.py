"""Spans, through a real Envoy, to a receiver that decodes OTLP."""

import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from testkit.pods import Pod, Script
from testkit.product import Sidecar, Up, chat, pool
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def plain(attributes):
    def value(typed):
        found = getattr(typed, typed.WhichOneof("value"))
        return [value(each) for each in found.values] if typed.HasField("array_value") else found

    return {each.key: value(each.value) for each in attributes}


@pytest.fixture
def collector(run):
    collector = run(Pod())
    collector.script = Script([], headers={"content-type": "application/x-protobuf"})
    return collector


def spans_at(collector):
    exports = [ExportTraceServiceRequest.FromString(each.body) for each in collector.received]
    return [
        (plain(group.resource.attributes)["service.name"], span)
        for export in exports
        for group in export.resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def test_a_span_continues_the_callers_trace_and_is_sent_before_exit(run, collector):
    pod = run(Pod())
    gateway = run(Up({"pools": [pool(pod)], "tracing": {"endpoint": f"http://{collector.address}"}}))
    body = chat("private words", stream=True, max_tokens=5, temperature=0.5)
    for flags in ("00", "01"):
        reply = gateway.http.post(CHAT, json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-{flags}"})
    gateway.http.post(CHAT, json=chat(model="none"), headers={"traceparent": "nonsense"})
    assert gateway.stop() == 0

    (service, span), (_, failed) = spans_at(collector)
    assert (service, collector.received[0].path) == ("llm-extproc", "/v1/traces")
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert span.start_time_unix_nano < span.end_time_unix_nano
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.response.finish_reasons": gateway.settled(reply)["finish_reasons"],
        "server.port": int(pod.address.split(":")[1]),
        "extproc.request.id": reply.headers["x-request-id"],
    }
    assert {key: plain(span.attributes).get(key) for key in expected} == expected
    assert (failed.parent_span_id, failed.status.code) == (b"", failed.status.STATUS_CODE_ERROR)
    assert plain(failed.attributes)["error.type"] == "model_not_found"
    assert not any(b"private words" in each.body for each in collector.received)


def test_the_standard_variables_work_and_a_hung_collector_stalls_nothing(run, collector):
    unstuck = threading.Event()
    collector.script = Script([unstuck])
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.address}",
        "OTEL_SERVICE_NAME": "edge",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
    }
    gateway = run(Up({"pools": [pool(run(Pod()))]}, env=variables))
    gateway.http.post(CHAT, json=chat())
    assert wait_for(lambda: spans_at(collector))[0][0] == "edge"
    assert gateway.http.post(CHAT, json=chat()).status_code == 200
    unstuck.set()


def test_opentelemetry_is_not_imported_when_tracing_is_off(run):
    imports = run(Sidecar(env={"PYTHONPROFILEIMPORTTIME": "1"})).output()
    assert "extproc.usage.recorder" in imports and "opentelemetry" not in imports
