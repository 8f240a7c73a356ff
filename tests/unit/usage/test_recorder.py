"""What the recorder keeps, and of whom."""

import pytest

from extproc.config import LiveConfig, parse_config
from extproc.domain.values import Body, Outcome, Request
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet
from extproc.usage.recorder import Recorder, RecordFilter
from extproc.usage.records import to_record


@pytest.mark.parametrize(("limit", "is_cut"), [(1000, False), (45, True)])
def test_a_credential_in_a_body_is_not_held_in_memory(limit, is_cut):
    settings = b"{recordBodies: true, recorder: {maxBodyBytes: %d}}" % limit
    config = LiveConfig(parse_config(settings))
    recorder = Recorder(config, Catalog(config, Fleet()))
    request = Request(
        id="r", received_at=0, method="POST", path="/", operation="other", dialect="plain", tenant="a"
    )
    body = b'{"tools":[{"authorization":"hunter2 is a long secret"}]}'
    recorder.start(request, body)
    assert "hunter2" not in repr(recorder.find(RecordFilter(id="r"), 1))
    recorder.settle(Outcome(request=request, result="ok", status=200, model="m", reply=Body(body, len(body))))
    [entry] = recorder.find(RecordFilter(id="r"), 1)
    assert "hunter2" not in repr(entry)
    record = to_record(entry, with_bodies=True)
    assert "[hidden]" in record["request"] and record["response_bytes"] == len(body)
    assert (record["request_truncated"], record["response_truncated"]) == (is_cut, is_cut)


@pytest.mark.parametrize("bound", [b"failures: 10", b"maxBytes: 50000"])
def test_a_flood_pushes_out_only_its_own_tenants_oldest(bound):
    config = LiveConfig(parse_config(b"recorder: {%s}" % bound))
    recorder = Recorder(config, Catalog(config, Fleet()))
    for number, tenant in enumerate(["quiet"] * 3 + ["noisy"] * 110):
        request = Request(
            id=str(number),
            received_at=number,
            method="POST",
            path="/",
            operation="other",
            dialect="plain",
            tenant=tenant,
        )
        recorder.start(request, None)
        recorder.settle(Outcome(request=request, result="rejected", status=429, model="m"))
    kept = [int(entry.request.id) for entry in recorder.find(RecordFilter(state="failed"), 1000)]
    assert kept[:3] == [0, 1, 2] and 10 <= len(kept) <= 13
    assert kept[3:] == list(range(113))[3 - len(kept) :]
