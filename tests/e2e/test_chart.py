"""What the chart renders, from the real Helm, with no cluster."""

import base64
import json
import os
import re
import runpy
import shutil
from pathlib import Path

import msgspec
import pytest
import yaml

from extproc.config import parse_config
from extproc.config.restart import RESTART_SETTINGS
from extproc.config.schema import Config
from extproc.doctor.objects import Installation, seconds
from extproc.doctor.tenants import check_keys_can_exist
from extproc.envoy.requirements import (
    COPIED_REQUEST_ID,
    WEBSOCKET_PATH,
    EnvoyRequirements,
    UpstreamRequirements,
)
from extproc.exchange.headers import POOL
from testkit.kubernetes import CHART, CommandFailed, documents, render, run_program
from testkit.programs import ROOT, program
from testkit.releases import RELEASE_1, tree_at

LLAMA = {"name": "llama", "selector": "app=llama"}
QWEN = {"name": "qwen", "selector": "app=qwen"}
OPENAI = {"name": "openai", "url": "https://api.openai.example/v1", "apis": ["chat"]}
KEY = "sha256:" + "ab" * 32
WAKE = {"models": ["m"], "wake": {}}
SCALED = {"deployment": "vllm", "maxReplicas": 8, "requestsPerPod": 32}
KEDA = {"keda": {"prometheusUrl": "http://prometheus:9090"}}
VOLUME = {"persistence": {"enabled": True}}
LIMIT = {"tokens": 2_000_000, "per": "day"}
JWT = {"jwt": {"providers": [{"name": "sso", "claimToHeaders": [{"claim": "team", "header": "X-Team"}]}]}}
ROUTES_AND_POLICIES = {"HTTPRoute", "EnvoyExtensionPolicy", "BackendTrafficPolicy", "ClientTrafficPolicy"}


class Chart:
    def __init__(self, **values):
        self.objects = render({"gateway": {"name": "eg"}, "pools": [LLAMA], **values})
        self.kinds = {each["kind"] for each in self.objects}
        self.config = parse_config(self.one("ConfigMap")["data"]["config.yaml"].encode())
        self.pod = self.one("Deployment")["spec"]["template"]

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def one(self, kind, name="llm-extproc"):
        (found,) = (each for each in self.all(kind) if each["metadata"]["name"] == name)
        return found

    def spec(self, kind, name="llm-extproc"):
        return self.one(kind, name)["spec"]

    def secret_variables(self):
        variables = self.pod["spec"]["containers"][0]["env"]
        return {each["name"]: each["valueFrom"]["secretKeyRef"] for each in variables if "valueFrom" in each}


def upstream_of(traffic):
    retry = traffic["retry"]
    return UpstreamRequirements(
        connect_seconds=seconds(traffic["timeout"]["tcp"]["connectTimeout"]),
        connection_idle_seconds=seconds(traffic["timeout"]["http"]["connectionIdleTimeout"]),
        retry_triggers=tuple(retry["retryOn"]["triggers"]),
        retry_statuses=tuple(retry["retryOn"].get("httpStatusCodes", ())),
        retries=retry["numRetries"],
    )


def told_by_the_chart(chart):
    """What the chart's objects tell Envoy, by the fields of EnvoyRequirements."""
    (processor,) = chart.spec("EnvoyExtensionPolicy")["extProc"]
    backend = processor["backendSettings"]
    traffic = chart.spec("BackendTrafficPolicy")
    (batches,) = chart.spec("HTTPRoute", "llm-extproc-batches")["rules"]
    *prefixed, websocket = batches["matches"]
    assert websocket["path"]["value"] == WEBSOCKET_PATH
    (max_parallel,) = {*traffic["circuitBreaker"].values(), *backend["circuitBreaker"].values()}
    early = chart.spec("ClientTrafficPolicy")["headers"]["earlyRequestHeaders"]
    assert [(each["name"], each["value"]) for each in early["addIfAbsent"]] == [COPIED_REQUEST_ID]
    (to_provider,) = chart.spec("HTTPRoute", "llm-extproc-provider-openai")["rules"]
    return {
        "providers": upstream_of(chart.spec("BackendTrafficPolicy", "llm-extproc-providers")),
        "kept_from_providers": tuple(to_provider["filters"][0]["requestHeaderModifier"]["remove"]),
        "fail_open": processor["failOpen"],
        "message_timeout_seconds": seconds(processor["messageTimeout"]),
        "stream_idle_seconds": seconds(traffic["timeout"]["http"]["streamIdleTimeout"]),
        "request_buffer_bytes": int(traffic["requestBuffer"]["limit"]),
        "stripped_from_clients": tuple(early["remove"]),
        "stripped_prefixes": tuple(each["value"] for each in early["removeOnMatch"]),
        "pools": upstream_of(traffic),
        "processor_connect_seconds": seconds(backend["timeout"]["tcp"]["connectTimeout"]),
        "health_check_interval_seconds": seconds(backend["healthCheck"]["active"]["interval"]),
        "health_check_timeout_seconds": seconds(backend["healthCheck"]["active"]["timeout"]),
        "max_parallel": max_parallel,
        "response_attributes": tuple(processor["processingMode"]["response"]["attributes"]),
        "writable_namespaces": tuple(processor["metadata"]["writableNamespaces"]),
        "api_prefixes": tuple(match["path"]["value"] for match in prefixed),
        "cors_origins": tuple(chart.spec("SecurityPolicy")["cors"]["allowOrigins"]),
    }


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"admission": {"protectCache": True}},
        {"admission": {"protectCache": True, "maxCacheWaitSeconds": 1000.5}},
        {"admission": {"protectCache": True, "maxCacheWaitSeconds": 0}},
        {"admission": {"maxWaitSeconds": 120}, "requests": {"maxBodyBytes": 100_000_000}},
        {"tenants": [{"name": "acme", "keys": [KEY]}]},
        {"tenants": [{"name": "a"}, {"name": "default", "limits": [LIMIT]}]},
        {"tenants": [{"name": "acme", "priority": 1}]},
        {"tenantDefaults": {"limits": [LIMIT]}},
        {"prices": [{"model": "m", "input": 0.0000001}]},
        {"tenantHeader": "X-Team", "routing": {"retryOn": []}, "requests": {"deadlineSeconds": 200_000.5}},
        {"pools": [LLAMA | WAKE], "routing": {"retryOn": [502]}, "requests": {"firstTokenSeconds": 1000}},
        {"pools": [LLAMA | WAKE, QWEN | WAKE | {"wake": {"maxWaitSeconds": 2999.5}}]},
        {"pools": [LLAMA | {"prefill": {}}], "routing": {"retryOn": [429]}},
        {"pools": [LLAMA | {"prefill": {}}, QWEN | WAKE | {"prefill": {"leaseSeconds": 40.5}}]},
    ],
)
def test_the_chart_tells_envoy_all_that_the_sidecar_requires(values):
    values = {
        "pools": [LLAMA, QWEN],
        "providers": [OPENAI],
        "cors": {"origins": ["https://*.a.test"]},
        **values,
    }
    required = dict(vars(EnvoyRequirements.from_config(parse_config(yaml.safe_dump(values).encode()))))
    del required["longest_hold_seconds"]
    assert told_by_the_chart(Chart(**VOLUME, **values)) == required


def test_the_first_pool_takes_what_no_header_steers_and_no_rule_times_out():
    chart = Chart(pools=[LLAMA, QWEN], **VOLUME)
    rules = chart.spec("HTTPRoute")["rules"]
    assert [(rule["matches"][0].get("headers"), rule["backendRefs"][0]["name"]) for rule in rules] == [
        (None, "llm-extproc-pool-llama"),
        ([{"type": "Exact", "name": POOL, "value": "qwen"}], "llm-extproc-pool-qwen"),
    ]
    every_rule = [rule for route in chart.all("HTTPRoute") for rule in route["spec"]["rules"]]
    assert {rule["timeouts"]["request"] for rule in every_rule} == {"0s"}


def test_the_example_has_the_policies_that_the_chart_gives_an_existing_route():
    chart = Chart(httpRoute={"enabled": False}, existingRoutes=[{"name": "my-route"}], **VOLUME)
    del chart.spec("EnvoyExtensionPolicy")["extProc"][0]["backendRefs"][0]["namespace"]
    example = documents((ROOT / "deploy/examples/existing-route.yaml").read_text())
    assert {each["kind"]: each["spec"] for each in example} == {
        kind: chart.spec(kind) for kind in ("EnvoyExtensionPolicy", "BackendTrafficPolicy")
    }
    assert "HTTPRoute" not in chart.kinds


def test_the_manual_s_values_mount_the_database_s_root_certificate():
    manual = (ROOT / "docs/kubernetes.md").read_text()
    folder, values = re.search(r"sslrootcert=(\S+)/ca.crt.*?```yaml\n(.*?)```", manual, re.DOTALL).groups()
    pod = Chart(**yaml.safe_load(values)).pod["spec"]
    [mount] = (each for each in pod["containers"][0]["volumeMounts"] if each["mountPath"] == folder)
    assert {"name": mount["name"], "secret": {"secretName": "billing-db-ca"}} in pod["volumes"]


def test_the_values_schema_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "deploy/helm/values_schema.py"))
    assert generator["OUTPUT"].read_text() == generator["as_text"](), "run deploy/helm/values_schema.py"


def test_every_setting_reaches_the_sidecar_unchanged():
    rich = {
        "pools": [LLAMA | {"models": ["3.10", "no"], "namespace": "models"}],
        "models": [{"name": "{{ .Values }}", "targets": [{"model": "a: b", "weight": 1_000_000}]}],
        "tenants": [{"name": "äcme #1", "limits": [LIMIT, {"spend": 0.1, "per": "month"}]}],
        "providers": [OPENAI],
        "tenantHeader": "x-team",
        "prices": [{"model": "m", "input": 0.15, "cachedInput": "0.075"}],
    }
    expected = parse_config(yaml.safe_dump(rich).encode())
    chart_sets = ("configMap", "listen", "grpcListen", "apiListen", "adminListen", "dataDir")
    secrets = ("adminToken", "upstreamApiKey", "database", "valkey")
    every = json.loads(msgspec.json.encode(expected))
    every["pools"] = rich["pools"]
    every["providers"] = rich["providers"]
    chart = Chart(**{key: value for key, value in every.items() if key not in chart_sets + secrets}, **VOLUME)
    assert chart.config == expected
    assert yaml.safe_load(chart.one("ConfigMap")["data"]["config.yaml"]).keys() == every.keys() - {
        *chart_sets,
        *secrets,
    }


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"gateway": {"name": ""}}, "Set gateway.name"),
        ({"pools": []}, "Set pools"),
        ({"replica": 2}, "'replica' not allowed"),
        ({"routing": {"policy": "fastest"}}, "/routing/policy"),
        ({"pools": [LLAMA | {"inferencePool": "llama"}]}, "/pools/0"),
        ({"pools": [LLAMA | {"ports": [70000]}]}, "/pools/0/ports/0"),
        ({"pools": [{"name": "a", "endpoints": ["no-port"]}]}, "/pools/0/endpoints/0"),
        ({"pools": [LLAMA, LLAMA]}, "`llama` appears twice"),
        ({"pools": [{"name": "a", "selector": "app in (a,b)"}]}, "needs `service"),
        ({"pools": [{"name": "a", "selector": "app=a,tier!=b"}]}, "needs `service"),
        ({"models": [{"name": "a", "targets": [{"model": "m", "weight": 0}]}]}, "/models/0/targets"),
        ({"tenants": [{"name": "a", "keys": ["not-a-hash"]}]}, "/tenants/0/keys/0"),
        ({"tenants": [{"name": "a", "keys": [KEY, {"hash": KEY}]}]}, "a key of `a` appears twice"),
        ({"tenants": [{"name": "a", "limits": [{"tokens": 1}]}]}, "/tenants/0/limits/0"),
        ({"tenants": [{"name": "a", "keys": [KEY]}], "tenantHeader": "x-team"}, "not both"),
        ({"prices": [{"model": "m", "input": -1}]}, "/prices/0/input"),
        ({"replicas": 2, **VOLUME}, "each would hold a part"),
        ({"autoscaling": {"enabled": True}, **VOLUME}, "each would hold a part"),
        ({"batches": {"enabled": True}}, "need durable storage"),
        ({"mode": "meter", "pools": [LLAMA, QWEN]}, "pool `qwen` to the first pool"),
        ({"tenantHeader": "x-org", "securityPolicy": JWT}, "never sets the tenantHeader"),
        ({"mode": "picker", "meterOnly": True}, "names no pod"),
        ({"replicas": None}, "replicas"),
        ({"drain": None}, "'drain'"),
        ({"requests": {"maxBodyBytes": None}}, "maxBodyBytes"),
        ({"networkPolicy": {"enabled": None}}, "/networkPolicy"),
        ({"image": {"digest": "latest"}}, "/image/digest"),
        ({"tls": {"selfSigned": True}}, "cannot verify"),
        ({"pools": [LLAMA | {"wake": {}}]}, "/pools/0"),
        ({"pools": [LLAMA | {"prefill": {"selector": "a=b", "endpoints": []}}]}, "/pools/0/prefill"),
        ({"pools": [LLAMA | {"apiKeyEnv": "LLAMA_KEY"}]}, "LLAMA_KEY, which is not in extraEnv"),
        ({"providers": [OPENAI | {"url": "http://a.example"}]}, "/providers/0/url"),
        ({"providers": [OPENAI | {"url": "https://litellm:4000/v1.0"}]}, "needs a full DNS name"),
        ({"providers": [OPENAI], "mode": "picker"}, "need httpRoute.enabled"),
        ({"tenantDefaults": {"providers": ["openai"]}}, "`openai` is named, but"),
        ({"pools": [LLAMA | WAKE | {"service": {"name": "mine"}}]}, "set service.portName"),
        ({"pools": [LLAMA | {"keda": SCALED}]}, "Set keda.prometheusUrl"),
        ({"pools": [LLAMA | {"keda": SCALED | {"minReplicas": 0}}], **KEDA}, "needs `wake` to come back"),
        ({"pools": [LLAMA | {"keda": SCALED | {"minReplicas": 9}}], **KEDA}, "above keda.maxReplicas"),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, cause):
    with pytest.raises(CommandFailed, match=re.escape(cause)):
        Chart(**values)


@pytest.mark.parametrize(
    ("values", "routed"),
    [
        ({"auth": "keys"}, ["/v1/me"]),
        ({"tenantHeader": "X-Team", "securityPolicy": JWT}, ["/v1/me"]),
        ({"tenantHeader": "X-Team"}, []),
        ({"tenants": [{"name": "acme", "keys": [KEY]}], "mode": "shadow"}, []),
        ({}, []),
    ],
)
def test_without_batches_me_is_routed_only_where_its_callers_are_authenticated(values, routed):
    routes = [
        each for each in Chart(**values).all("HTTPRoute") if each["metadata"]["name"].endswith("batches")
    ]
    assert [
        match["path"]["value"]
        for each in routes
        for match in each["spec"]["rules"][0]["matches"]
        if "method" not in match
    ] == routed


@pytest.mark.parametrize(
    ("values", "problems"),
    [
        ({}, 1),
        (VOLUME, 0),
        ({"database": "postgresql://db/x"}, 0),
        ({"tenants": [{"name": "a", "keys": [KEY]}]}, 0),
    ],
)
def test_doctor_finds_a_gateway_that_can_have_no_key(values, problems):
    chart = Chart(auth="keys", **values)
    assert len(list(check_keys_can_exist(Installation(chart.one("Deployment"), chart.config)))) == problems


def test_auth_by_keys_fails_closed_with_no_tenants():
    chart = Chart(auth="keys", **VOLUME)
    assert chart.config.auth == "keys"
    assert chart.spec("EnvoyExtensionPolicy")["extProc"][0]["failOpen"] is False


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"auth": "keys", "mode": "meter"}, "cannot keep anyone out"),
        ({"auth": "none", "tenants": [{"name": "acme", "keys": [KEY]}]}, "would never ask"),
        (
            {
                "tenants": [
                    {
                        "name": "acme",
                        "keys": [
                            {"hash": KEY, "name": "ci"},
                            {"hash": KEY.replace("ab", "cd"), "name": "ci", "limits": [LIMIT]},
                        ],
                    }
                ]
            },
            "same limits",
        ),
        ({"auth": "header"}, "go together"),
        ({"auth": "keys", "tenantHeader": "x-team"}, "go together"),
        ({"tenants": [{"name": "acme", "models": [], "deniedModels": ["m"]}]}, "not both"),
        ({"tenants": [{"name": "acme", "keys": [{"hash": KEY, "expires": "soon"}]}]}, "expires"),
    ],
)
def test_contradictions_about_who_may_call_are_refused(values, cause):
    with pytest.raises(CommandFailed, match=cause):
        Chart(**values)


def test_each_step_of_a_rollout_adds_only_what_it_needs():
    tenants = [{"name": "acme", "keys": [KEY]}]
    shadow, meter, steer = (Chart(mode=mode, tenants=tenants) for mode in ("shadow", "meter", "steer"))
    processors = [chart.spec("EnvoyExtensionPolicy")["extProc"][0] for chart in (shadow, meter, steer)]
    assert [each.get("shadowMode", False) for each in processors] == [True, False, False]
    assert [each["failOpen"] for each in processors] == [True, True, False]
    assert [chart.config.meter_only for chart in (shadow, meter, steer)] == [True, True, False]
    assert "BackendTrafficPolicy" not in shadow.kinds
    assert not {"loadBalancer", "retry"} & meter.spec("BackendTrafficPolicy").keys()
    assert shadow.pod == meter.pod == steer.pod
    assert Chart(meterOnly=True, tenants=tenants).spec("EnvoyExtensionPolicy")["extProc"] == [processors[1]]


def test_a_new_image_and_a_new_pool_leave_the_policies_as_they_are():
    before, after = Chart(), Chart(image={"tag": "2"}, pools=[LLAMA, QWEN])
    for kind in ROUTES_AND_POLICIES - {"HTTPRoute"}:
        assert before.one(kind) == after.one(kind)
    assert after.spec("HTTPRoute")["rules"][:1] == before.spec("HTTPRoute")["rules"]


def test_pods_restart_for_the_settings_that_are_read_only_at_start_up():
    changes = {
        "grpc": {"transport": "nghttp2"},
        "tls": {"secretName": "certificate"},
        "tracing": {"sampleRatio": 0.5},
        "kubernetes": {"strictCertificates": False},
        "database": "postgresql://db/a",
        "valkey": "redis://valkey",
        "log.level": {"level": "debug"},
        "ledger.enabled": {"enabled": False},
        "batches.enabled": {"enabled": False},
    }
    not_values = {"configMap", "listen", "grpcListen", "apiListen", "adminListen", "dataDir"}
    assert RESTART_SETTINGS.keys() - not_values == {*changes, "replicas"}
    before = Chart().pod
    assert [key for key, value in changes.items() if Chart(**{key.split(".")[0]: value}).pod == before] == []
    assert Chart(log={"text": True}, ledger={"retentionDays": 7}).pod == before


def test_the_sidecars_know_how_many_they_are_and_scaling_restarts_none():
    two, three = Chart(replicas=2), Chart(replicas=3)
    assert (two.config.replicas, three.config.replicas) == (2, 3)
    assert two.pod == three.pod
    assert Chart(autoscaling={"enabled": True, "minReplicas": 4}).config.replicas == 4


def test_the_keys_of_pools_and_providers_reach_the_sidecar_as_variables():
    pools = [LLAMA | {"name": "a-b", "apiKey": "hunter2"}, QWEN | {"name": "a.b", "apiKey": "other"}]
    chart = Chart(pools=pools, providers=[OPENAI | {"apiKey": {"secretName": "mine", "key": "key"}}])
    sources = chart.secret_variables()
    stored = [chart.one("Secret")["data"][sources[pool.api_key_env]["key"]] for pool in chart.config.pools]
    assert [base64.b64decode(each) for each in stored] == [b"hunter2", b"other"]
    assert sources[chart.config.providers[0].api_key_env] == {"name": "mine", "key": "key"}
    assert "hunter2" not in json.dumps(chart.objects)


def test_a_providers_route_fails_closed_is_authenticated_and_is_absent_unless_we_steer():
    chart = Chart(providers=[OPENAI], securityPolicy=JWT)
    route = {"group": "gateway.networking.k8s.io", "kind": "HTTPRoute", "name": "llm-extproc-provider-openai"}
    own = chart.spec("EnvoyExtensionPolicy", "llm-extproc-providers")
    assert chart.spec("EnvoyExtensionPolicy")["extProc"][0]["failOpen"] is True
    assert (own["targetRefs"], own["extProc"][0]["failOpen"]) == ([route], False)
    assert route in chart.spec("SecurityPolicy")["targetRefs"]
    for values in ({"mode": "meter"}, {"mode": "shadow"}, {"meterOnly": True}):
        assert Chart(providers=[OPENAI], **values).all("HTTPRoute") == Chart(**values).all("HTTPRoute")


def test_a_providers_certificate_is_checked_against_its_name_and_authority():
    private = {"name": "own", "url": "https://llm.example.com:8443", "apis": ["chat"], "caConfigMap": "ca"}
    chart = Chart(providers=[OPENAI, private])
    assert [each["spec"]["validation"] for each in chart.all("BackendTLSPolicy")] == [
        {"hostname": "api.openai.example", "wellKnownCACertificates": "System"},
        {
            "hostname": "llm.example.com",
            "caCertificateRefs": [{"group": "", "kind": "ConfigMap", "name": "ca"}],
        },
    ]
    assert [each["ports"][0]["port"] for each in chart.all("EndpointSlice")] == [443, 8443]


def test_prefillers_may_be_watched_and_envoy_is_not_told_of_them():
    listed = {"name": "llama", "endpoints": ["192.0.2.7:8000"], "namespace": "far"}
    chart = Chart(pools=[listed | {"prefill": {"selector": "app=prefill"}}])
    [role] = [each for each in chart.all("Role") if each["metadata"]["namespace"] == "far"]
    assert role["rules"][0]["resources"] == ["pods"]
    assert chart.config.pools[0].prefill.selector == "app=prefill"
    assert not any("prefill" in str(each) for each in chart.all("Service"))


def test_a_pool_that_wakes_keeps_an_endpoint_that_envoy_never_dials():
    mine = {"service": {"name": "mine", "port": 80, "portName": ""}}
    chart = Chart(pools=[LLAMA | WAKE, QWEN | WAKE | mine, {"name": "plain", "selector": "a=b"}])
    placeholders = {
        each["metadata"]["labels"]["kubernetes.io/service-name"]: (
            each["ports"][0]["name"],
            each["endpoints"][0]["conditions"]["ready"],
        )
        for each in chart.all("EndpointSlice")
    }
    assert placeholders == {"llm-extproc-pool-llama": ("http-8000", False), "mine": ("", False)}
    assert chart.spec("BackendTrafficPolicy")["healthCheck"] == {"panicThreshold": 0}


def test_keda_scales_each_pool_on_its_own_demand_and_to_zero_only_if_it_wakes():
    pools = [LLAMA | WAKE | {"keda": SCALED}, QWEN | {"keda": SCALED, "namespace": "far", "name": "q" * 63}]
    waking, steady = Chart(pools=pools, **KEDA).all("ScaledObject")
    assert [each["spec"]["minReplicaCount"] for each in (waking, steady)] == [0, 1]
    assert (
        'extproc_pool_demand{namespace="default", pool="llama"}'
        in waking["spec"]["triggers"][0]["metadata"]["query"]
    )
    assert steady["metadata"]["namespace"] == "far"
    assert len("keda-hpa-" + steady["metadata"]["name"]) <= 63


def test_the_chart_renders_on_the_defaults_of_release_1_as_reuse_values_makes_it(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(tree_at(RELEASE_1) / "deploy/helm/llm-extproc/values.yaml", chart)
    values = {"gateway": {"name": "eg"}, "pools": [LLAMA], "replicas": 2, "database": "postgresql://db/a"}
    assert [each["kind"] for each in render(values, chart=chart)] == [each["kind"] for each in render(values)]


@pytest.mark.parametrize("mode", ["shadow", "meter", "steer", "picker"])
def test_connections_age_in_every_mode_so_that_a_draining_pod_hands_over(mode):
    assert Chart(mode=mode).config.connection_age_seconds == 10
    assert Chart(mode=mode, grpc={"maxConnectionAgeSeconds": 0}).config.connection_age_seconds is None


def test_the_listener_takes_http_1_0_and_a_header_with_an_underscore():
    listener = Chart().spec("ClientTrafficPolicy")
    assert (listener["http1"], listener["headers"]["withUnderscoresAction"]) == ({"http10": {}}, "DropHeader")


def test_the_grace_period_outlasts_the_drain():
    default, longer = Chart(), Chart(drain={"timeoutSeconds": 3600.5})
    assert default.config.drain.delay_seconds > 0
    assert default.config.drain.timeout_seconds == Config().drain.timeout_seconds
    for chart in (default, longer):
        assert chart.pod["spec"]["terminationGracePeriodSeconds"] >= chart.config.drain.timeout_seconds + 30


def test_secrets_appear_only_in_the_secret():
    given = {"upstreamApiKey": "hunter2", "database": "postgresql://u:hunter2@db/a"}
    chart = Chart(**given, valkey={"secretName": "mine", "key": "url"}, replicas=3)
    assert chart.secret_variables() == {
        "EXTPROC_ADMIN_TOKEN": {"name": "llm-extproc", "key": "adminToken"},
        "EXTPROC_UPSTREAM_API_KEY": {"name": "llm-extproc", "key": "upstreamApiKey"},
        "EXTPROC_DATABASE": {"name": "llm-extproc", "key": "database"},
        "EXTPROC_VALKEY": {"name": "mine", "key": "url"},
    }
    assert chart.one("Secret")["data"].keys() == given.keys()
    assert "hunter2" not in json.dumps(chart.objects)
    assert len(chart.all("Deployment")) == 1


def test_one_authentication_covers_every_route_and_the_tenant_header_is_stripped():
    chart = Chart(
        pools=[LLAMA, QWEN | {"hostnames": ["qwen.example.com"]}],
        existingRoutes=[{"name": "theirs"}],
        tenantHeader="X-Team",
        securityPolicy=JWT,
        **VOLUME,
    )
    routes = {route["metadata"]["name"] for route in chart.all("HTTPRoute")}
    assert len(routes) == 4
    assert {target["name"] for target in chart.spec("SecurityPolicy")["targetRefs"]} == routes | {"theirs"}
    assert "x-team" in chart.spec("ClientTrafficPolicy")["headers"]["earlyRequestHeaders"]["remove"]
    assert chart.spec("EnvoyExtensionPolicy")["extProc"][0]["failOpen"] is False


def test_a_pool_with_its_own_hostname_needs_no_header_from_the_sidecar():
    chart = Chart(pools=[LLAMA, QWEN | {"hostnames": ["qwen.example.com"], "service": {"name": "mine"}}])
    route = chart.spec("HTTPRoute", "llm-extproc-pool-qwen")
    (unconditional,) = (rule for rule in route["rules"] if "headers" not in rule["matches"][0])
    assert (route["hostnames"], unconditional["backendRefs"][0]["name"]) == (["qwen.example.com"], "mine")


@pytest.mark.parametrize(
    ("values", "has_batches"),
    [
        ({}, False),
        ({"database": "postgresql://db/a"}, True),
        (VOLUME | {"batches": {"enabled": False}}, False),
    ],
)
def test_batches_are_routed_only_with_durable_storage_and_a_websocket_always(values, has_batches):
    (rule,) = Chart(**values).spec("HTTPRoute", "llm-extproc-batches")["rules"]
    *paths, last = (match["path"]["value"] for match in rule["matches"])
    assert ("/v1/batches" in paths, last) == (has_batches, WEBSOCKET_PATH)


def test_only_envoys_pods_reach_the_grpc_and_api_ports():
    rules = Chart(gateway={"name": "eg", "namespace": "infra"}).spec("NetworkPolicy")["ingress"]
    peers = {port["port"]: rule.get("from") for rule in rules for port in rule["ports"]}
    owner = "gateway.envoyproxy.io/owning-gateway"
    envoy = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "envoy-gateway-system"}},
        "podSelector": {"matchLabels": {f"{owner}-name": "eg", f"{owner}-namespace": "infra"}},
    }
    assert peers == {9002: [envoy], 8081: [envoy], 9090: None}


def test_each_route_and_policy_can_be_switched_off():
    names = ("httpRoute", "envoyExtensionPolicy", "backendTrafficPolicy", "clientTrafficPolicy")
    off = {name: {"enabled": False} for name in (*names, "networkPolicy", "podDisruptionBudget")}
    chart = Chart(**off, rbac={"create": False}, existingRoutes=[{"name": "theirs"}])
    assert chart.kinds == {"Deployment", "Service", "ServiceAccount", "ConfigMap", "Secret"}


def test_a_picker_has_tls_no_fallbacks_and_no_routes():
    chart = Chart(mode="picker", pools=[{"name": "llama", "inferencePool": "llama"}], **VOLUME)
    assert (chart.config.tls.self_signed, chart.config.routing.fallbacks) == (True, 0)
    assert chart.config.requests.assume_full_duplex
    assert not chart.kinds & ROUTES_AND_POLICIES
    mounted = Chart(mode="picker", tls={"secretName": "certificate"}, routing={"fallbacks": 2})
    (mount,) = (
        each for each in mounted.pod["spec"]["containers"][0]["volumeMounts"] if each["name"] == "tls"
    )
    assert (mounted.config.tls.cert_file, mounted.config.routing.fallbacks) == (
        f"{mount['mountPath']}/tls.crt",
        2,
    )


def test_monitoring_objects_ship_the_files_and_select_the_sidecar():
    switches = dict.fromkeys(("serviceMonitor", "envoyPodMonitor", "prometheusRule", "dashboard"), True)
    chart = Chart(
        monitoring=switches | {"labels": {"release": "p"}, "runbookUrl": "https://wiki.example.com/llm"}
    )
    rules = (CHART / "files/alerts.yaml").read_text()
    assert "docs/runbook.md#" in rules
    linked = rules.replace("docs/runbook.md#", "https://wiki.example.com/llm#")
    assert chart.spec("PrometheusRule") == yaml.safe_load(linked)
    assert chart.one("PodMonitor", "llm-extproc-envoy")["metadata"]["labels"]["release"] == "p"
    dashboard = chart.one("ConfigMap", "llm-extproc-dashboard")
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    shipped = json.loads(dashboard["data"]["llm-extproc.json"])
    assert shipped == json.loads((CHART / "files/dashboard.json").read_text())
    selector = chart.spec("ServiceMonitor")["selector"]["matchLabels"].items()
    selected = [each for each in chart.all("Service") if selector <= each["metadata"]["labels"].items()]
    assert selected == [chart.one("Service", "llm-extproc-metrics")]
    assert selected[0]["spec"]["selector"] == chart.spec("Service")["selector"]
    assert "prometheus.io/scrape" not in chart.pod["metadata"]["annotations"]


@pytest.mark.parametrize("has_role", [True, False])
def test_two_renders_with_no_cluster_are_the_same(has_role):
    pools = [LLAMA, QWEN | {"namespace": "b"}, QWEN | {"name": "c", "namespace": "c", "apiKey": "k"}]
    values = {"replicas": 2, "pools": pools, "providers": [OPENAI], "rbac": {"create": has_role}}
    assert Chart(**values).objects == Chart(**values).objects


def test_only_secrets_that_nobody_gave_are_left_to_the_pod():
    partly = Chart(replicas=2, adminToken="given")
    assert partly.pod["spec"]["initContainers"][0]["args"] == ["default", "llm-extproc", "valkeyPassword"]
    wholly = Chart(adminToken="given")
    assert "initContainers" not in wholly.pod["spec"]
    assert "secrets" not in json.dumps(wholly.one("Role"))


def test_common_labels_and_annotations_are_on_everything_but_selectors():
    switches = dict.fromkeys(("serviceMonitor", "envoyPodMonitor", "prometheusRule", "dashboard"), True)
    every_object = {"providers": [OPENAI], "replicas": 2, "monitoring": switches | {"labels": {"team": "ml"}}}
    common = {"commonLabels": {"team": "ml", "app.kubernetes.io/name": "x"}, "commonAnnotations": {"a": "b"}}
    for values in (every_object, VOLUME):
        plain, chart = Chart(**values), Chart(**values, **common)
        pods = [each["spec"]["template"] for each in chart.all("Deployment")]
        for each in (*chart.objects, *pods):
            labels = each["metadata"]["labels"]
            assert (labels["team"], labels["app.kubernetes.io/name"]) == ("ml", "llm-extproc")
            assert each["metadata"]["annotations"]["a"] == "b"
        assert chart.spec("Deployment")["selector"] == plain.spec("Deployment")["selector"]
    assert chart.one("PersistentVolumeClaim")["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"


def test_the_usual_values_of_a_chart_reach_their_objects():
    digest = "sha256:" + "ab" * 32
    chart = Chart(
        replicas=2,
        adminToken="given",
        providers=[OPENAI],
        httpRoute={"annotations": {"dns": "yes"}},
        service={"annotations": {"mesh": "off"}},
        image={"repository": "example.com/llm", "tag": "2", "digest": digest},
        initContainers=[{"name": "first", "image": "a"}],
        extraContainers=[{"name": "proxy", "image": "b"}],
        nodeSelector={"pool": "gpu"},
        tolerations=[{"operator": "Exists"}],
        bundledValkey={"image": "valkey/valkey:8", "password": "p", "nodeSelector": {"pool": "cpu"}},
        podSecurityContext=dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup")),
    )
    assert {route["metadata"]["annotations"]["dns"] for route in chart.all("HTTPRoute")} == {"yes"}
    assert chart.one("Service")["metadata"]["annotations"] == {"mesh": "off"}
    pod = chart.pod["spec"]
    images = [each["image"] for each in pod["initContainers"] + pod["containers"]]
    assert images == ["a", f"example.com/llm:2@{digest}", "b"]
    valkey = chart.spec("Deployment", "llm-extproc-valkey")["template"]["spec"]
    assert (valkey["nodeSelector"], valkey["tolerations"]) == ({"pool": "cpu"}, pod["tolerations"])
    assert valkey["containers"][0]["image"] == "docker.io/valkey/valkey:8"
    assert (
        pod["securityContext"].keys()
        == valkey["securityContext"].keys()
        == {"runAsNonRoot", "seccompProfile"}
    )


@pytest.mark.parametrize(("values", "fail_open"), [({}, False), ({"tenantHeader": "x-team"}, True)])
def test_fail_open_can_be_overridden_but_never_for_a_provider(values, fail_open):
    chart = Chart(**values, providers=[OPENAI], envoyExtensionPolicy={"failOpen": fail_open})
    policies = chart.all("EnvoyExtensionPolicy")
    assert [each["spec"]["extProc"][0]["failOpen"] for each in policies] == [fail_open, False]


def test_under_a_path_prefix_every_rule_takes_it_off_again():
    def paths(chart):
        """What each match takes, and what its backend then gets."""
        for rule in (rule for route in chart.all("HTTPRoute") for rule in route["spec"]["rules"]):
            rewrite = [
                each["urlRewrite"].get("path") for each in rule.get("filters", ()) if "urlRewrite" in each
            ]
            to = next(filter(None, rewrite), {})
            for taken in (match["path"]["value"] for match in rule["matches"]):
                yield taken, to.get("replacePrefixMatch") or to.get("replaceFullPath") or taken

    values = {"pools": [LLAMA, QWEN], "providers": [OPENAI], **VOLUME}
    prefixed = Chart(pathPrefix="/llm", **values)
    assert prefixed.config.path_prefix == "/llm"
    assert list(paths(prefixed)) == [(f"/llm{path}".rstrip("/"), path) for path, _ in paths(Chart(**values))]


def test_a_released_chart_runs_the_image_of_its_release(tmp_path):
    path = f"{Path(program('helm')).parent}{os.pathsep}{os.environ['PATH']}"
    run_program(
        "sh", ROOT / "scripts/package-chart", "example.com/fork/llm", "1.2.3", tmp_path, env={"PATH": path}
    )
    objects = render({"gateway": {"name": "eg"}, "pools": [LLAMA]}, chart=tmp_path / "llm-extproc-1.2.3.tgz")
    [pod] = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment")
    assert pod["containers"][0]["image"] == "example.com/fork/llm:1.2.3"
