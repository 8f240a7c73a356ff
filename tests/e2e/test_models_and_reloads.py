"""The model catalog, aliases and config reloads, through a real Envoy to simulated servers."""

import json
from collections import Counter

import openai
import pytest

from testkit.captures import cut
from testkit.pods import JSON, Pod, Script, json_reply
from testkit.product import Envoy, Sidecar, Up, chat, pool
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
BASE = "org/base"


@pytest.fixture(scope="module")
def shared(run_for_module):
    pods = {"base": Pod([BASE]), "lora": Pod([BASE, "lora"]), "other": Pod(["other"])}
    cards = [{"id": BASE, "max_model_len": 2048}, {"id": "lora", "parent": BASE}]
    pods["lora"].pages["/v1/models"] = json_reply({"data": cards})
    pods["base"].pages["/v1/models"] = json_reply({"data": cards[:1]})
    for pod in pods.values():
        run_for_module(pod)
    config = {
        "pools": [
            pool(pods["base"], pods["lora"], name="one"),
            pool(pods["other"], name="two"),
            pool(name="empty", models=["asleep"]),
        ],
        "models": [
            {"name": "small", "targets": [{"model": BASE}]},
            {
                "name": "mix",
                "targets": [{"model": BASE, "weight": 3}, {"model": "other"}, {"model": "lora", "weight": 0}],
            },
            {"name": "half-awake", "targets": [{"model": "asleep", "weight": 99}, {"model": "other"}]},
        ],
    }
    return run_for_module(Up(config, "--upstream-api-key", "pod-key")), pods


@pytest.fixture
def fleet(shared):
    for pod in shared[1].values():
        pod.script, pod.received = None, []
    return shared


def test_a_request_goes_only_to_a_pod_that_serves_its_model(fleet):
    gateway, pods = fleet
    for model in ["lora", "other"] * 5:
        assert gateway.http.post(CHAT, json=chat(model=model)).headers["x-extproc-model"] == model
    assert [len(pod.received) for pod in pods.values()] == [0, 5, 5]
    assert pods["lora"].received[0].headers["x-gateway-destination-endpoint"] == pods["lora"].address
    assert pods["other"].received[0].headers["x-extproc-pool"] == "two"


def test_the_upstream_key_is_for_probes_and_not_lent_to_anonymous_clients(fleet):
    gateway, pods = fleet
    gateway.http.post(CHAT, json=chat(model="other"))
    assert {probe.headers["authorization"] for probe in pods["other"].probes} == {"Bearer pod-key"}
    assert "authorization" not in pods["other"].received[0].headers


def test_the_sdk_reads_one_merged_list_of_cards(fleet):
    gateway, _ = fleet
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", _strict_response_validation=True)
    assert [card.id for card in client.models.list()] == [
        "asleep",
        "half-awake",
        "lora",
        "mix",
        BASE,
        "other",
        "small",
    ]
    assert client.models.retrieve(BASE).max_model_len == 2048
    alias = client.models.retrieve("small")
    assert (alias.id, alias.served_model, alias.max_model_len) == ("small", BASE, 2048)
    assert gateway.http.get(f"/models/{BASE}").json()["id"] == BASE
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("nothing")


def test_an_unknown_model_is_404_and_a_known_one_without_pods_is_503(fleet):
    gateway, _ = fleet
    unknown, asleep = (gateway.http.post(CHAT, json=chat(model=model)) for model in ("no\r\npe é", "asleep"))
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
    assert (asleep.status_code, int(asleep.headers["retry-after"]) > 0) == (503, True)
    assert {gateway.settled(reply)["outcome"] for reply in (unknown, asleep)} == {"rejected"}


def test_an_alias_draws_by_weight_among_targets_that_have_pods(fleet):
    gateway, _ = fleet

    def served(model, times):
        return Counter(
            gateway.http.post(CHAT, json=chat(model=model)).headers["x-extproc-model"] for _ in range(times)
        )

    mix = served("mix", 200)
    assert mix.keys() == {BASE, "other"}
    assert 110 < mix[BASE] < 185
    assert served("half-awake", 10) == {"other": 10}
    assert gateway.metric(
        "gen_ai_client_token_usage_count", gen_ai_request_model="mix", gen_ai_response_model=BASE
    )


def test_an_alias_changes_no_other_byte_of_the_request(fleet):
    gateway, pods = fleet
    body = (
        rb'{ "future":{"model":"small"}, "model" :  "small","seed":9223372036854775807,"x":1e400,'
        rb'"messages":[{"content":"small \ud83e"}],"tools":[{"z":1,"a":NaN}]}'
    )
    assert gateway.http.post(CHAT, content=body).is_success
    [received] = pods["base"].received + pods["lora"].received
    assert received.body == body.replace(b':  "small"', b':  "org/base"')


@pytest.mark.parametrize(
    ("path", "template"),
    [
        (CHAT, '{"choices":[{"message":{"content":"org/base","x":{"model":"org/base"}}}], "model": "@"}'),
        (CHAT, 'data: {"model":"@","text":"\\"model\\":\\"org/base\\""}\r\n\r\ndata: [DONE]\r\n\r\n'),
        ("/v1/messages", '{"model":"@","content":[{"input":{"model":"org/base"}}]}'),
        (
            "/v1/messages",
            'event: message_start\ndata: {"type":"message_start",\ndata: "message":{"model":"@"}}\n\n'
            'data: {"type":"message_stop"}\n\n',
        ),
        (
            "/v1/responses",
            'data:{"type":"response.completed","response":{"metadata":{"model":"org/base"},"model":"@"}}\n\n',
        ),
    ],
)
def test_an_alias_comes_back_only_where_the_api_names_the_model(fleet, path, template):
    gateway, pods = fleet
    sent = template.replace("@", BASE).encode()
    chunks = cut(sent, range(0, len(sent), 7))
    for pod in pods.values():
        pod.script = Script(chunks, headers=JSON) if template.startswith("{") else Script(chunks)
    assert gateway.http.post(path, json=chat(model="small")).text == template.replace("@", "small")


def test_an_endpoint_that_lists_nothing_takes_the_models_nobody_lists(run):
    listing, silent = run(Pod(["m"])), run(Pod([]))
    gateway = run(Up({"pools": [pool(listing, silent)], "metrics": {"maxLabelValues": 5}}))
    for number in range(20):
        assert gateway.http.post(CHAT, json=chat(model=f"made-up-{number}")).is_success
    assert gateway.http.post(CHAT, json=chat(model="m")).is_success
    assert (len(listing.received), len(silent.received)) == (1, 20)
    gateway.wait_until_idle()
    labels = {sample.labels["model"] for sample in gateway.samples("extproc_requests_total")}
    assert labels == {"m", "other", *(f"made-up-{number}" for number in range(5))}
    assert gateway.metric("extproc_requests_total", model="other") == 15


def answers_afresh(gateway, model):
    """On a new connection: an old one keeps the routes that it began with."""
    return gateway.http.post(CHAT, json=chat(model=model), headers={"connection": "close"}).is_success


def test_a_new_pool_serves_even_if_envoy_reads_its_route_before_its_cluster(run):
    first, second = run(Pod(["m"])), run(Pod(["n"]))
    sidecar = run(Sidecar({"pools": [pool(first), pool(second, name="second")]}))
    envoy = run(Envoy([sidecar], {"default": [first.address]}))
    both = {"default": [first.address], "second": [second.address]}
    envoy.configure([sidecar], both, lambda _manager, clusters: clusters.pop())
    wait_for(lambda: envoy.admin("/stats?filter=rds.gateway.config_reload$").split()[-1] == "2")
    envoy.configure([sidecar], both)
    wait_for(lambda: answers_afresh(envoy, "n"), 10)
    assert second.received


def test_a_reload_adds_a_pool_and_a_bad_edit_keeps_the_old_config(run):
    first, second = run(Pod(["m"])), run(Pod(["n"]))
    gateway = run(Up({"pools": [pool(first)]}))
    good = {
        "pools": [pool(first), pool(second, name="second")],
        "models": [{"name": "a", "targets": [{"model": "n"}]}],
    }
    gateway.reload(good)
    wait_for(lambda: answers_afresh(gateway, "a"), what=gateway.output)

    gateway.write_config({"poolz": []})
    wait_for(lambda: gateway.metric("extproc_config_valid") == 0)
    wait_for(lambda: "poolz: unknown key" in gateway.output())
    assert gateway.http.post(CHAT, json=chat(model="a")).is_success
    gateway.write_config(good)
    wait_for(lambda: gateway.metric("extproc_config_valid") == 1)


def test_a_config_map_symlink_swap_reloads(run, tmp_path):
    for version, level in (("v1", "info"), ("v2", "debug")):
        (tmp_path / version).mkdir()
        (tmp_path / version / "config.yaml").write_text(json.dumps({"log": {"level": level}}))
    (tmp_path / "..data").symlink_to("v1")
    (tmp_path / "config.yaml").symlink_to("..data/config.yaml")
    sidecar = run(Sidecar({}, "--config", tmp_path / "config.yaml"))
    (tmp_path / "..next").symlink_to("v2")
    (tmp_path / "..next").replace(tmp_path / "..data")
    assert wait_for(lambda: sidecar.logs("config reloaded"))
