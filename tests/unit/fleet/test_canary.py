"""Canaries and probes against scripted servers on loopback."""

import asyncio
import threading
from contextlib import closing

import aiohttp
import pytest

from extproc.fleet import canary
from extproc.fleet.canary import CanarySender
from extproc.fleet.engines import read_load
from extproc.fleet.probes import Prober
from extproc.routing.replication.interface import NO_REPLICATION
from testkit.pods import Pod, Script, json_reply
from testkit.programs import ROOT
from testkit.routing import Rig

TOKEN = b'data: {"choices":[{"delta":{"content":"1"},"finish_reason":null}]}\n\n'


class Results(list):
    def __getattr__(self, result):
        return lambda endpoint: self.append(result)


@pytest.fixture
def pod():
    with closing(Pod()) as pod:
        yield pod


def send_canary(pod):
    async def send():
        rig = Rig([pod.address], upstreamApiKey="secret")
        async with aiohttp.ClientSession() as http:
            await CanarySender(rig.config, http, results).send(rig.pods()[0], "m")

    results = Results()
    asyncio.run(send())
    return results


@pytest.mark.parametrize(
    ("script", "result"),
    [
        (None, "answered"),
        (json_reply({}, 429), "answered"),
        (Script([TOKEN], reset=True), "broke"),
        (Script([TOKEN]), "broke"),
    ],
    ids=["a reply", "an error", "a reset", "a stream that stops early"],
)
def test_a_canary_says_whether_the_server_finished_its_reply(pod, script, result):
    pod.script = script
    assert send_canary(pod) == [result]
    assert {each.headers["authorization"] for each in pod.probes} == {"Bearer secret"}


def test_a_canary_that_gets_no_end_times_out(pod, monkeypatch):
    monkeypatch.setattr(canary, "TIMEOUT_SECONDS", 0.1)
    pod.script = Script([TOKEN, threading.Event()])
    assert send_canary(pod) == ["timed_out"]


def test_one_broken_connection_is_not_a_broken_server(pod):
    scripts = [None, Script([], reset=True)]
    pod.script = lambda _: scripts.pop()
    assert send_canary(pod) == ["answered"]


def test_a_model_that_only_embeds_is_asked_for_an_embedding(pod):
    pod.script = lambda received: None if received.path == "/v1/embeddings" else json_reply({}, 400)
    assert send_canary(pod) == ["answered"]
    assert (pod.probes[-1].path, pod.totals["requests"]) == ("/v1/embeddings", 1)


def test_probes_tell_a_closed_port_from_a_server_without_metrics(pod):
    async def probe():
        async with aiohttp.ClientSession() as http, asyncio.timeout(20):
            probing = asyncio.create_task(
                Prober(rig.config, rig.fleet, http, rig.router, NO_REPLICATION).run()
            )
            while any(endpoint.is_reachable is None for endpoint in rig.pods()):
                await asyncio.sleep(0.01)
            probing.cancel()

    pod.pages["/metrics"] = json_reply({}, 404)
    with closing(Pod()) as dead:
        rig = Rig([pod.address, dead.address])
    asyncio.run(probe())
    assert [endpoint.is_reachable for endpoint in rig.pods()] == [True, False]


def test_vllms_page_says_whether_it_sleeps():
    awake = (ROOT / "tests/data/captures/vllm/metrics-idle.txt").read_bytes()
    asleep = awake.replace(b'sleep_state="awake"} 1.0', b'sleep_state="awake"} 0.0')
    assert [read_load(page, 0)[1].asleep for page in (awake, asleep)] == [False, True]
