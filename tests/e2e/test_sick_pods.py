"""What only the real programs can show of sick pods. `make soak` has the long scenarios."""

from contextlib import suppress

import httpx2 as httpx

from extproc.fleet.canary import USER_AGENT
from testkit.pods import Pod, Script, json_reply
from testkit.product import Envoy, Sidecar, chat, pool
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"


def test_a_pod_that_envoy_lacks_is_told_from_one_that_refuses_and_one_that_resets(run):
    sound = run(Pod(["lacking", "refusing", "resetting"]))
    lacking, refusing, resetting = (run(Pod([model])) for model in sound.models)
    refusing.script = json_reply({"error": {"message": "Too many requests."}}, 429)
    resetting.script = Script([b'data: {"choices":[]}\n\n', 0.2], reset=True)
    sidecar = run(Sidecar({"pools": [pool(sound, lacking, refusing, resetting)]}))
    envoy = run(Envoy([sidecar], {"default": [sound.address, refusing.address, resetting.address]}))

    def shows(pod, problem):
        """Sends one more request for the pod's model, and looks."""
        with suppress(httpx.RemoteProtocolError, httpx.ReadError):
            envoy.http.post(CHAT, json=chat(model=pod.models[0], stream=True))
        endpoints = sidecar.admin.get("/console/fleet").json()["endpoints"]
        return any((each["address"], each["problem"]) == (pod.address, problem) for each in endpoints)

    wait_for(lambda: shows(refusing, "turning_away"))
    sidecar.wait_until_idle()
    assert sidecar.metric("extproc_picks_ignored_total") == 0

    wait_for(lambda: shows(lacking, "unknown_to_envoy"))
    sidecar.wait_until_idle()
    assert sidecar.metric("extproc_picks_ignored_total") >= 2
    assert sidecar.metric("extproc_endpoint_turned_away_total", endpoint=lacking.address) == 0

    wait_for(lambda: shows(resetting, "resetting"), 60)
    assert USER_AGENT in {each.headers.get("user-agent") for each in resetting.probes}
    ejected = [each.labels["endpoint"] for each in sidecar.samples("extproc_endpoint_out") if each.value]
    assert ejected == [resetting.address]
