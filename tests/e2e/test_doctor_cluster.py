"""`extproc doctor` against a real API server: the real chart, clean and then broken in each way."""

import asyncio
import json
import os
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from extproc.doctor import fetching
from extproc.doctor.cluster_checks import examine_cluster
from extproc.local.children import free_address
from testkit.kubernetes import ADMIN_TOKEN, CHART, Kubernetes, documents
from testkit.product import EXTPROC
from testkit.programs import ROOT
from testkit.waiting import wait_for

ROUTING, ENVOY = "gateway.networking.k8s.io/v1", "gateway.envoyproxy.io/v1alpha1"
EXTENSION, BACKEND, CLIENT = "EnvoyExtensionPolicy", "BackendTrafficPolicy", "ClientTrafficPolicy"
APIS = {
    **dict.fromkeys((EXTENSION, BACKEND, CLIENT, "SecurityPolicy", "EnvoyProxy"), ENVOY),
    **dict.fromkeys(("HTTPRoute", "Gateway", "GatewayClass", "BackendTLSPolicy"), ROUTING),
    **dict.fromkeys(("Role", "RoleBinding"), "rbac.authorization.k8s.io/v1"),
    "InferencePool": "inference.networking.k8s.io/v1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Deployment": "apps/v1",
    "EndpointSlice": "discovery.k8s.io/v1",
}
OURS = "llm-extproc"
GATEWAY = {"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "eg"}
ROUTE = GATEWAY | {"kind": "HTTPRoute", "name": OURS}
VLLM = {"image": "vllm/vllm-openai", "args": ["org/llama", "--enable-prompt-tokens-details"]}
PRICES = [{"model": "org/llama", "input": 2, "cachedInput": 1}]
LLAMA = {"name": "llama", "selector": "app=llama"}
DENY = {"authorization": {"defaultAction": "Deny"}}


class Site:
    """A namespace with a Gateway and a model server's pod. `undo` takes back every edit since `keep`."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, cluster.add_namespace(namespace)
        self._edits = ExitStack()
        self.undo, self.keep = self._edits.close, self._edits.pop_all
        listeners = [{"name": "http", "port": 80, "protocol": "HTTP"}]
        self.add("Gateway", "eg", {"gatewayClassName": "eg", "listeners": listeners})
        self.add_pod("llama", {"app": "llama"}, **VLLM)
        self.keep()

    def install(self, **values):
        values = {"gateway": {"name": "eg"}, "pools": [LLAMA], **values}
        self.cluster.helm("upgrade", "--install", "llm", CHART, "-n", self.namespace, values=values)

    def findings(self, kubeconfig=None):
        return asyncio.run(examine_cluster(str(kubeconfig or self.cluster.kubeconfig), None, self.namespace))

    def problems(self, kubeconfig=None):
        found = [each for each in self.findings(kubeconfig) if each.verdict == "problem"]
        assert all(each.fix for each in found)
        return [f"{each.subject}: {each.text} {each.fix}" for each in found]

    def expect(self, *phrases):
        """Exactly one problem for each. The API server's authoriser sees an edit a moment late."""

        def found():
            problems = self.problems()
            named = all(any(phrase in each for each in problems) for phrase in phrases)
            return named and len(problems) == len(phrases)

        wait_for(found, 10, lambda: f"{phrases}, not {self.problems()}")

    def configure(self, **settings):
        config = yaml.safe_load(self.get("ConfigMap")["data"]["config.yaml"])
        self.put("ConfigMap", "/data/config.yaml", yaml.safe_dump(config | settings))

    def get(self, kind, name=OURS):
        return self.cluster.http.get(f"{self._path(kind)}/{name}").raise_for_status().json()

    def add(self, kind, name, spec=None, **fields):
        body = {"apiVersion": APIS.get(kind, "v1"), "kind": kind, "metadata": {"name": name}, **fields}
        self.cluster.create(self._path(kind), body | ({"spec": spec} if spec else {}))
        self._edits.callback(self.cluster.http.delete, f"{self._path(kind)}/{name}")

    def add_schemaless_crd(self, kind, plural):
        """Stands in for a CRD of Envoy Gateway's that the tests' data lacks. It stays."""
        if self.cluster.http.get(f"/apis/{ENVOY}/{plural}").is_success:
            return
        anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": "gateway.envoyproxy.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": anything}],
        }
        self.add("CustomResourceDefinition", f"{plural}.gateway.envoyproxy.io", spec)
        self.keep()
        wait_for(lambda: self.cluster.http.get(f"/apis/{ENVOY}/{plural}").is_success)

    def add_pod(self, name, labels, **container):
        self.cluster.add_pod(name, "127.0.0.2", labels, self.namespace, **container)
        self._edits.callback(self.cluster.delete_pod, name, self.namespace)

    def add_route(self, name, path, service="other", hostnames=(), kind="PathPrefix", **match):
        rule = {
            "matches": [{"path": {"type": kind, "value": path}, **match}],
            "backendRefs": [{"name": service, "port": 8000}],
        }
        self.add("HTTPRoute", name, {"parentRefs": [{"name": "eg"}], "hostnames": hostnames, "rules": [rule]})

    def delete(self, kind, name=OURS):
        before = self.get(kind, name) | {"metadata": {"name": name}}
        self.cluster.http.delete(f"{self._path(kind)}/{name}").raise_for_status()
        self._edits.callback(self.cluster.create, self._path(kind), before)

    def put(self, kind, pointer, value, name=OURS):
        """Sets what a JSON pointer names. None removes it."""
        section = pointer.split("/")[1]
        path = f"{self._path(kind)}/{name}" + "/status" * (section == "status")
        self._edits.callback(self._patch, path, f"/{section}", self.get(kind, name).get(section))
        self._patch(path, pointer, value)

    def _patch(self, path, pointer, value):
        change = {"op": "remove" if value is None else "add", "path": pointer, "value": value}
        headers = {"content-type": "application/json-patch+json"}
        reply = self.cluster.http.patch(path, content=json.dumps([change]), headers=headers)
        assert reply.is_success, reply.text

    def _path(self, kind):
        root = f"/apis/{APIS[kind]}" if kind in APIS else "/api/v1"
        plural = (
            kind.lower().replace("policy", "policie").replace("proxy", "proxie").replace("ss", "sse") + "s"
        )
        scope = (
            "" if kind in ("GatewayClass", "CustomResourceDefinition") else f"/namespaces/{self.namespace}"
        )
        return f"{root}{scope}/{plural}"


@pytest.fixture(scope="module")
def cluster(run_for_module):
    return run_for_module(Kubernetes())


@pytest.fixture(scope="module")
def installed(cluster):
    site = Site(cluster, "llm")
    site.install(prices=PRICES, persistence={"enabled": True})
    return site


@pytest.fixture
def site(installed):
    yield installed
    installed.undo()


def condition(kind, status, reason="Accepted", message=""):
    when = "2026-01-01T00:00:00Z"
    return {"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": when}


def give_status(site, kind, *conditions):
    key, reference = ("parents", "parentRef") if kind == "HTTPRoute" else ("ancestors", "ancestorRef")
    entry = {reference: GATEWAY, "controllerName": "gateway.envoyproxy.io/gatewayclass-controller"}
    site.put(kind, "/status", {key: [entry | {"conditions": [each]} for each in conditions]})


def reconcile(site):
    """Writes the statuses that the controllers would."""
    site.put("Gateway", "/status/conditions", [condition("Accepted", "True")], "eg")
    site.put("Deployment", "/status", {"observedGeneration": 1, "replicas": 1, "readyReplicas": 1})
    for kind in ("HTTPRoute", EXTENSION, BACKEND, CLIENT):
        give_status(site, kind, condition("Accepted", "True"))


def doctor(*arguments, **env):
    command = [*EXTPROC, "doctor", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


def test_the_command_exits_with_0_when_all_is_well_and_with_1_and_a_fix_when_not(site):
    reconcile(site)
    well = doctor(KUBECONFIG=str(site.cluster.kubeconfig))
    assert (well.returncode, well.stderr) == (0, "")
    assert "ok: HTTPRoute llm/llm-extproc: It calls Deployment llm/llm-extproc." in well.stdout
    assert well.stdout.endswith("Problems: none. Not checked: none.\n")

    refusal = condition("Accepted", "False", "Invalid", "ExtProc: no ready endpoints\x1b[2J")
    give_status(site, EXTENSION, condition("Accepted", "True"), refusal)
    ill = doctor("--kubeconfig", site.cluster.kubeconfig, "--context", "test", "-n", "llm")
    assert ill.returncode == 1
    assert (
        "llm/llm-extproc: It is not accepted (Invalid): ExtProc: no ready endpoints [2J\n    fix: "
        in ill.stdout
    )


def test_every_mode_of_the_chart_is_clean(cluster):
    site, far = Site(cluster, "modes"), Site(cluster, "far")
    pool = {"selector": {"matchLabels": {"app": "llama"}}, "targetPorts": [{"number": 8000}]}
    pool |= {"endpointPickerRef": {"name": OURS, "port": {"number": 9002}}}
    far.add("InferencePool", "llama", pool)
    several = [
        LLAMA,
        {"name": "far", "inferencePool": "llama", "namespace": "far", "hostnames": ["far.example.com"]},
        {"name": "listed", "endpoints": ["10.0.0.1:8000"]},
    ]
    authentication = {"basicAuth": {"users": {"name": "users"}, "forwardUsernameHeader": "x-team"}}
    for values in (
        {"mode": "shadow", "prices": PRICES},
        {"mode": "meter", "prices": PRICES, "pathPrefix": "/llm", "persistence": {"enabled": True}},
        {
            "gateway": {"name": "eg", "namespace": "far", "sectionName": "http"},
            "pools": several,
            "replicas": 2,
            "database": "postgresql://db/llm",
            "tenantHeader": "X-Team",
            "securityPolicy": authentication,
        },
        {"mode": "picker", "pools": [{"name": "llama", "inferencePool": "llama"}]},
    ):
        if values.get("mode") == "picker":
            site.add("InferencePool", "llama", pool)
        site.install(**values)
        assert {each.verdict for each in site.findings()} - {"warning"} == {"ok", "not checked"}, (
            site.problems()
        )
    site.delete("InferencePool", "llama")
    site.expect("There is no InferencePool modes/llama", "the sidecar is never called")
    cluster.helm("uninstall", "llm", "-n", "modes")
    site.expect("No Deployment of the sidecar")


def test_the_hand_written_example_is_clean(site):
    for kind in (EXTENSION, BACKEND):
        site.delete(kind)
    example = (ROOT / "deploy/examples/existing-route.yaml").read_text().replace("my-route", OURS)
    for policy in documents(example.replace("failOpen: true", "failOpen: false")):
        site.add(policy["kind"], "mine", policy["spec"])
    site.expect()


PROCESSOR = "/spec/extProc/0"


@pytest.mark.parametrize(
    ("kind", "pointer", "value", "phrase"),
    [
        (BACKEND, "/spec/requestBuffer", None, "over 32Ki gets 413"),
        (BACKEND, "/spec/requestBuffer/limit", "64k", "over 64k gets 413"),
        (BACKEND, "/spec/loadBalancer/endpointOverride", None, "no endpoint override"),
        (
            BACKEND,
            "/spec/loadBalancer/endpointOverride/extractFrom/0/header",
            "x-pod",
            "no endpoint override",
        ),
        (BACKEND, "/spec/retry", None, "no retry policy"),
        (BACKEND, "/spec/circuitBreaker", None, "the rest get 503"),
        (BACKEND, "/spec/timeout/http/streamIdleTimeout", "30s", "cuts a request that still waits"),
        (EXTENSION, f"{PROCESSOR}/messageTimeout", None, "message timeout is 200ms"),
        (EXTENSION, f"{PROCESSOR}/messageTimeout", "30s", "Set messageTimeout: 40s"),
        (EXTENSION, f"{PROCESSOR}/backendSettings", None, "Set backendSettings.circuitBreaker"),
        (EXTENSION, f"{PROCESSOR}/failOpen", True, "Set failOpen: false"),
        (EXTENSION, f"{PROCESSOR}/processingMode/request/body", "Streamed", "request.body: Buffered"),
        (EXTENSION, f"{PROCESSOR}/processingMode/response/body", None, "response.body: Streamed"),
        (EXTENSION, f"{PROCESSOR}/processingMode/response/attributes", None, "[upstream.address, "),
        (EXTENSION, f"{PROCESSOR}/backendRefs/0/name", "typo", "No EnvoyExtensionPolicy or InferencePool"),
        (EXTENSION, "/spec/targetRefs/0/name", "typo", "It targets no HTTPRoute"),
        ("HTTPRoute", "/spec/parentRefs/0/name", "typo", "It targets no HTTPRoute"),
        ("HTTPRoute", "/spec/rules/0/timeouts", None, "timeout of 15s cuts a live stream"),
        (
            "HTTPRoute",
            "/spec/rules/0/matches/0/headers",
            [{"name": "x-extproc-pool", "value": "a"}],
            "Every rule",
        ),
        (CLIENT, "/spec/headers/earlyRequestHeaders/remove/1", None, "A client can set x-extproc-pool, and"),
        ("Role", "/rules/0/verbs", ["list"], "may not list and watch pods in llm"),
        ("Role", "/rules/1/verbs", ["list"], "may not list and watch configmaps in llm"),
        ("ConfigMap", "/data/config.yaml", "pols: []", "line 1: pols: unknown key"),
        (
            "ConfigMap",
            "/data/config.yaml",
            "pools: [{name: a, selector: app=typo}]",
            "app=typo matches no pod",
        ),
        (
            "ConfigMap",
            "/data/config.yaml",
            "pools: [{name: a, selector: 'a in b'}]",
            "Correct its `selector`",
        ),
        ("ConfigMap", "/data/config.yaml", "tenantHeader: X-Team", "A client can set x-team, and"),
        ("Deployment", "/status", {"observedGeneration": 1, "replicas": 1}, "No replica is ready"),
    ],
)
def test_one_bad_setting_is_one_problem(site, kind, pointer, value, phrase):
    site.put(kind, pointer, value)
    site.expect(phrase)


@pytest.mark.parametrize(
    ("kind", "phrases"),
    [
        (EXTENSION, ["the sidecar is never called"]),
        (
            BACKEND,
            ["gets 413", "get 503", "which has no BackendTrafficPolicy: There is no endpoint", "no retry"],
        ),
        (CLIENT, ["Gateway llm/eg, which has no ClientTrafficPolicy: A client can set"]),
        (
            "RoleBinding",
            ["ServiceAccount llm/llm-extproc: It may not list and watch pods", "watch configmaps"],
        ),
    ],
)
def test_an_absent_object_is_found(site, kind, phrases):
    site.delete(kind)
    site.expect(*phrases)


@pytest.mark.parametrize(
    ("kind", "pointer"),
    [
        (BACKEND, "/spec/retry"),
        (BACKEND, "/spec/circuitBreaker"),
        (BACKEND, "/spec/loadBalancer"),
        (BACKEND, "/spec/requestBuffer/limit"),
        (EXTENSION, f"{PROCESSOR}/messageTimeout"),
        (EXTENSION, f"{PROCESSOR}/processingMode/response/attributes"),
    ],
)
def test_a_fix_gives_the_value_that_the_chart_sets(site, kind, pointer):
    of_chart = site.get(kind)
    for step in pointer.split("/")[1:]:
        of_chart = of_chart[int(step) if step.isdigit() else step]
    site.put(kind, pointer, None)
    (fix,) = (each.fix for each in site.findings() if each.verdict == "problem")
    assert yaml.safe_load(fix.partition(": ")[2].removesuffix(".")) == of_chart


def warnings(site):
    return " ".join(each.text for each in site.findings() if each.verdict == "warning")


def test_risks_that_may_be_chosen_are_warnings(site):
    reconcile(site)
    assert warnings(site).startswith("It has one replica")
    site.put("Deployment", "/spec/replicas", 2)
    assert warnings(site) == ""
    site.put(EXTENSION, "/spec/extProc/0/backendSettings/healthCheck", None)
    site.put(CLIENT, "/spec/headers/withUnderscoresAction", None)
    assert "a dead replica gets its share" in warnings(site)
    assert "has an underscore" in warnings(site)
    site.expect()


def test_what_does_not_suit_the_transport_is_found(site):
    pool = {"selector": {"matchLabels": {"app": "llama"}}, "targetPorts": [{"number": 8000}]}
    site.add("InferencePool", "llama", pool | {"endpointPickerRef": {"name": OURS, "port": {"number": 9002}}})
    site.expect()
    site.configure(drain={"delaySeconds": 0})
    site.expect("a draining replica keeps getting requests")
    site.configure(grpc={"transport": "nghttp2"})
    site.expect("Every replica fails its gRPC health check")


def test_routing_through_a_services_address_is_found(site):
    site.put(BACKEND, "/spec/routingType", "Service")
    site.expect("Envoy knows no pods")


def test_a_replica_that_the_api_server_cannot_reach_is_admitted(site):
    site.add_pod("replica", site.get("Deployment")["spec"]["selector"]["matchLabels"])
    [finding] = (each for each in site.findings() if each.subject == "Pod llm/replica")
    assert finding.verdict == "not checked"
    assert "--admin-url" in finding.text


def test_an_init_container_that_keeps_a_new_replica_from_starting_is_quoted(site):
    site.add_pod("replica", site.get("Deployment")["spec"]["selector"]["matchLabels"], ready=False)
    status = {"name": "generate-secrets", "image": "", "imageID": "", "restartCount": 1, "ready": False}
    status["lastState"] = {"terminated": {"exitCode": 1, "message": "The Secret lacks adminToken."}}
    site.cluster.set_status("replica", "llm", False, initContainerStatuses=[status])
    site.expect("generate-secrets fails. The Secret lacks adminToken.")
    status |= {"ready": True, "state": {"terminated": {"exitCode": 0}}}
    site.cluster.set_status("replica", "llm", False, initContainerStatuses=[status])
    site.expect()


def test_pods_that_the_cluster_refuses_are_found(site):
    refusal = condition("ReplicaFailure", "True", "FailedCreate", "runAsUser: Invalid value: 65532")
    site.put("Deployment", "/status", {"conditions": [refusal]})
    site.expect("cannot be made: runAsUser")


def test_a_replica_that_was_killed_is_pointed_out(site):
    site.add_pod("replica", site.get("Deployment")["spec"]["selector"]["matchLabels"], ready=False)
    status = {"name": "extproc", "image": "", "imageID": "", "restartCount": 1, "ready": False}
    status["lastState"] = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    site.cluster.set_status("replica", "llm", False, containerStatuses=[status])
    assert "extproc has died (OOMKilled)" in warnings(site)


@pytest.mark.parametrize(("version", "is_old"), [("v1.8.3", True), ("v1.10.0", False), ("latest", False)])
def test_an_envoy_gateway_that_is_out_of_support_is_pointed_out(site, version, is_old):
    labels = {"control-plane": "envoy-gateway", "app.kubernetes.io/version": version}
    metadata = {"name": "envoy-gateway", "labels": labels}
    site.add("Deployment", "envoy-gateway", site.get("Deployment")["spec"], metadata=metadata)
    assert ("out of support" in warnings(site)) == is_old


def test_an_alias_of_an_alias_is_pointed_out(site):
    site.configure(models=[{"name": name, "targets": [{"model": to}]} for name, to in ("ab", "bc")])
    assert "`a`" in warnings(site) and "`b`" in warnings(site)


def test_a_picker_that_names_no_pod_or_counts_on_failing_open_is_found(site):
    picker = {"name": OURS, "port": {"number": 9002}, "failureMode": "FailOpen"}
    pool = {"selector": {"matchLabels": {"app": "llama"}}, "targetPorts": [{"number": 8000}]}
    site.add("InferencePool", "llama", pool | {"endpointPickerRef": picker})
    site.delete(EXTENSION)
    assert "may pass unchecked" in warnings(site)
    site.configure(meterOnly=True)
    assert "Envoy AI Gateway ignores FailOpen" in warnings(site)
    site.expect("never names a pod")


def test_a_status_that_is_not_retried_is_remarked_on(site):
    site.put(BACKEND, "/spec/retry/retryOn/httpStatusCodes", [503])
    assert [each.verdict for each in site.findings() if "retry no [429]" in each.text] == ["not checked"]


def test_a_policy_that_the_controller_passes_over_is_found(site):
    reconcile(site)
    site.put(BACKEND, "/status/ancestors", [])
    site.expect("BackendTrafficPolicy llm/llm-extproc: Envoy Gateway has not accepted it")


def test_the_younger_of_two_policies_on_one_target_loses(site):
    site.add(EXTENSION, "younger", {"targetRefs": [ROUTE]})
    site.expect("llm/younger: It is in conflict with EnvoyExtensionPolicy llm/llm-extproc")
    spec = site.get(EXTENSION)["spec"]
    site.delete(EXTENSION)
    site.add(EXTENSION, "youngest", spec)
    site.expect("llm/youngest: It is in conflict with", "llm/younger: It replaces the sidecar's policy")


@pytest.mark.parametrize(
    "target",
    [
        {"targetRefs": [GATEWAY]},
        {"targetRef": GATEWAY | {"sectionName": "http"}},
        {
            "targetSelectors": [
                {"kind": "Gateway", "matchExpressions": [{"key": "a", "operator": "DoesNotExist"}]}
            ]
        },
    ],
)
def test_policies_on_the_gateway_count_unless_a_routes_own_replaces_them(site, target):
    for kind in (EXTENSION, BACKEND):
        spec = site.get(kind)["spec"]
        site.delete(kind)
        site.add(kind, "wide", {key: spec[key] for key in spec.keys() - {"targetRefs", "mergeType"}} | target)
    site.add("Service", "other", {"selector": {"app": "web"}, "ports": [{"port": 8000}]})
    site.add_route("website", "/", hostnames=["www.example.com"])
    site.expect()

    for kind in (EXTENSION, BACKEND):
        site.add(kind, "own", {"targetRefs": [ROUTE], "mergeType": "StrategicMerge"})
    site.expect()
    site.put(BACKEND, "/spec/mergeType", None, "own")
    site.expect("gets 413", "get 503", "llm/own: There is no endpoint override", "no retry")
    site.put(EXTENSION, "/spec/extProc", [{"backendRefs": [{"name": "guard", "port": 9002}]}], "own")
    site.expect("llm/own: It replaces the sidecar's policy on HTTPRoute llm/llm-extproc")


@pytest.mark.parametrize(
    ("route", "taken"),
    [
        ({"path": "/v1/chat"}, "/v1/chat/completions,"),
        ({"path": "/v1/embeddings", "kind": "Exact"}, "/v1/embeddings,"),
        ({"path": "/v2"}, "/v2/rerank,"),
        ({"path": "/chat"}, "/chat/completions,"),
        ({"path": "/v./resp.*", "kind": "RegularExpression"}, "/v1/responses,"),
        (
            {"path": "/", "headers": [{"name": "x-beta", "value": "1"}]},
            "/v1/chat/completions, /v1/completions",
        ),
        ({"path": "/", "hostnames": ["old.example.com"], "service": "llm-extproc-pool-llama"}, "/v1/chat"),
        ({"path": "/"}, None),  # a tie goes to the older
        ({"path": "/v1/chat/comp"}, None),
        ({"path": "/v1", "method": "GET"}, None),
        ({"path": "/v1", "hostnames": ["shop.example.com"]}, None),
    ],
)
def test_a_route_is_reported_only_if_it_outranks_ours(site, route, taken):
    site.add_route("theirs", **route)
    site.expect(*[f"HTTPRoute llm/theirs: It outranks our routes for {taken}"] if taken else [])


def test_a_service_address_in_the_envoy_proxy_needs_hand_over(site):
    site.add_schemaless_crd("EnvoyProxy", "envoyproxies")
    site.add("EnvoyProxy", "by-service", {"routingType": "Service"})
    reference = {"group": "gateway.envoyproxy.io", "kind": "EnvoyProxy", "name": "by-service"}
    site.put("Gateway", "/spec/infrastructure", {"parametersRef": reference}, "eg")
    site.expect()
    site.configure(grpc={"maxConnectionAgeSeconds": 0})
    site.expect("a draining replica keeps getting requests")


def test_authorisation_must_be_moved_before_the_sidecar(site):
    site.add_schemaless_crd("EnvoyProxy", "envoyproxies")
    site.add("SecurityPolicy", "rules", {"targetRefs": [GATEWAY], **DENY})
    site.expect("SecurityPolicy llm/rules: Its authorization runs after the sidecar")

    early = {"name": "envoy.filters.http.rbac", "before": "envoy.filters.http.ext_proc"}
    site.add("EnvoyProxy", "early", {"filterOrder": [early]})
    site.add("EnvoyProxy", "plain", {"concurrency": 2})
    reference = {"group": "gateway.envoyproxy.io", "kind": "EnvoyProxy", "name": "early"}
    of_class = {"controllerName": "example.com/eg", "parametersRef": reference | {"namespace": "llm"}}
    site.add("GatewayClass", "eg", of_class)
    site.expect()
    site.put("Gateway", "/spec/infrastructure", {"parametersRef": reference | {"name": "plain"}}, "eg")
    site.expect("Its authorization runs after the sidecar")
    site.put("EnvoyProxy", "/spec/mergeType", "StrategicMerge", "plain")
    site.expect()


@pytest.mark.parametrize(
    ("container", "reported"),
    [
        ({"image": "vllm/vllm-openai", "args": ["--model=org/llama"]}, True),
        ({"command": ["sh", "-c", "vllm serve 'org/llama' --no-enable-prompt-tokens-details"]}, True),
        ({"command": ["sh", "-c", "vllm serve org/llama --enable_prompt_tokens_details"]}, False),
        ({"image": "vllm/vllm-openai", "args": ["org/unpriced"]}, False),
        ({"image": "vllm/vllm-openai", "args": ["org/llama", "--config", "vllm.yaml"]}, False),
        ({"image": "ghcr.io/ggml-org/llama.cpp", "args": ["org/llama"]}, False),
    ],
)
def test_vllm_must_report_cached_tokens_where_they_are_priced(site, container, reported):
    site.add_pod("second", {"app": "llama"}, **container)
    site.expect(*["Add --enable-prompt-tokens-details"] * reported)


@pytest.mark.parametrize("flags", [[], ["--enable-cache-report"]])
def test_sglang_must_report_cached_tokens_where_they_are_priced(site, flags):
    site.add_pod("second", {"app": "llama"}, image="lmsysorg/sglang", args=["--model-path=org/llama", *flags])
    site.expect(*["Add --enable-cache-report to SGLang's"] * (not flags))


def test_a_prefiller_with_no_connector_is_found(site):
    site.add_pod("second", {"app": "llama", "llm-d.ai/role": "prefill"}, image="vllm/vllm-openai")
    site.expect("Add --kv-transfer-config to vLLM's", "Add `prefill: {}` to the pool")


def test_retries_that_would_resend_a_handle_are_found(site):
    site.add_pod("second", {"app": "llama", "llm-d.ai/role": "prefill"}, image="vllm/vllm-openai")
    no_connector = "Add --kv-transfer-config"
    site.configure(routing={"retryOn": [429, 503]})
    site.expect(no_connector)
    assert "can resend a spent handle" in warnings(site)
    site.configure(routing={"retryOn": []})
    site.expect(no_connector, "can resend a spent handle")
    site.put(BACKEND, "/spec/retry/retryOn", {"triggers": ["connect-failure", "reset-before-request"]})
    site.expect(no_connector)


def test_a_service_that_misses_a_pod_of_the_pool_is_found(site):
    site.put("Service", "/spec/selector/track", "stable", "llm-extproc-pool-llama")
    site.expect("No Service behind our routes selects Pod llm/llama")


def test_a_network_policy_that_keeps_envoy_out_is_found(site):
    owner = "gateway.envoyproxy.io/owning-gateway"
    labels = {f"{owner}-name": "eg", f"{owner}-namespace": "llm"}
    site.cluster.add_pod("envoy", "127.0.0.3", labels, site.cluster.add_namespace("envoy-gateway-system"))
    site.expect()
    site.add_pod("envoy", labels)
    site.expect("NetworkPolicy llm/llm-extproc: It keeps Envoy's pods, which are in llm, from calling")


class TestProvidersAndWaking:
    PROVIDER = "llm-extproc-provider-hosted"
    SHARED = "llm-extproc-providers"

    @pytest.fixture(scope="class")
    @staticmethod
    def installed(cluster):
        site = Site(cluster, "hosted")
        site.add_schemaless_crd("HTTPRouteFilter", "httproutefilters")
        at_zero = {"models": ["m"], "wake": {}}
        site.install(
            pools=[
                {"name": "a", "selector": "app=a", **at_zero},
                {"name": "b", "endpoints": [], **at_zero},
                LLAMA,
            ],
            providers=[
                {"name": "hosted", "url": "https://api.example.com/v1", "apis": ["chat"], "apiKey": "k"}
            ],
        )
        return site

    def test_the_chart_is_clean_with_pools_at_zero(self, site):
        site.expect()

    @pytest.mark.parametrize(
        ("kind", "name", "pointer", "value", "phrase"),
        [
            (
                "HTTPRoute",
                PROVIDER,
                "/spec/parentRefs/0/name",
                "typo",
                "its requests, with its key, go to a pool",
            ),
            ("HTTPRoute", PROVIDER, "/spec/rules/0/filters/1", None, "our own Host header"),
            ("HTTPRoute", PROVIDER, "/spec/rules/0/filters/0", None, "x-forwarded-for, "),
            (EXTENSION, SHARED, "/spec/extProc/0/failOpen", True, "may reach hosted unchecked"),
            (BACKEND, SHARED, "/spec/retry/retryOn", None, "resends requests that hosted has answered"),
            ("BackendTLSPolicy", PROVIDER, "/spec/targetRefs/0/name", "typo", "in plain text"),
            ("BackendTLSPolicy", PROVIDER, "/spec/validation/hostname", "a.example", "another name"),
            ("EndpointSlice", PROVIDER, "/ports/0/port", 80, "are not api.example.com:443"),
            ("Service", "llm-extproc-pool-a", "/spec/ports/0/name", "web", "pool a: With no pod"),
            ("Service", "llm-extproc-pool-b", "/spec/ports/0/name", "web", "pool b: With no pod"),
        ],
    )
    def test_one_bad_setting_is_one_problem(self, site, kind, name, pointer, value, phrase):
        site.put(kind, pointer, value, name)
        site.expect(phrase)


def test_long_lists_are_read_in_pages(site, monkeypatch):
    monkeypatch.setattr(fetching, "PAGE_SIZE", 1)
    site.add_route("theirs", "/v1")
    site.expect("llm/theirs: It outranks")


@pytest.mark.parametrize(
    ("resources", "admitted"),
    [
        ("*", "Other namespaces: you may not list these everywhere"),
        ("deployments services inferencepools httproutes gateways", "may not list EnvoyExtensionPolicy"),
        ("deployments", "Its settings and pools: RBAC does not allow this"),
        ("deployments configmaps services", "Its pods: RBAC does not allow this"),
        ("deployments configmaps pods", "The sidecar's right to watch it: RBAC does not allow this"),
        (
            "deployments services httproutes envoyextensionpolicies inferencepools",
            "may not list Gateway objects",
        ),
        (
            "deployments configmaps services httproutes gateways envoyextensionpolicies",
            "Whether clients can set our headers: you may not list ClientTrafficPolicy objects in llm",
        ),
    ],
)
def test_what_the_user_may_not_see_is_admitted_and_never_a_problem(site, resources, admitted):
    rule = {"apiGroups": ["*"], "resources": resources.split(), "verbs": ["get", "list"]}
    account = {"kind": "ServiceAccount", "name": f"viewer-{len(resources)}", "namespace": "llm"}
    site.add("ServiceAccount", account["name"])
    site.add("Role", account["name"], rules=[rule])
    site.add(
        "RoleBinding", account["name"], roleRef={"kind": "Role", "name": account["name"]}, subjects=[account]
    )
    kubeconfig = site.cluster.kubeconfig_for(account["name"], "llm")
    wait_for(lambda: not site.problems(kubeconfig), 10, lambda: site.problems(kubeconfig))
    assert any(admitted in each.text for each in site.findings(kubeconfig) if each.verdict == "not checked")


def test_a_cluster_that_cannot_be_examined_is_a_problem_with_its_cause(site):
    write = site.cluster.write_kubeconfig
    for kubeconfig, cause in (
        (site.cluster.directory / "absent", "does not exist"),
        (write("stranger", {"token": "wrong"}), "refused the credentials"),
        (write("away", {"token": ADMIN_TOKEN}, address=free_address()), "No connection to the API server"),
        (site.cluster.kubeconfig_for(OURS, "llm"), "RBAC does not allow this"),
    ):
        [problem] = site.problems(kubeconfig)
        assert cause in problem


def test_what_keeps_browsers_and_proxies_out_or_lets_admin_routes_through_is_found(site):
    def said(phrase):
        return any(phrase in each.text for each in site.findings())

    assert not (said("HTTP/1.0") or said("x-request-id") or said("/reset_prefix_cache"))
    site.put(CLIENT, "/spec/http1", None)
    site.put(CLIENT, "/spec/headers/earlyRequestHeaders/addIfAbsent", None)
    assert said("HTTP/1.0") and said("x-request-id")

    origins = ["https://app.example.com"]
    site.configure(cors={"origins": origins}, passthroughPaths=["/*"])
    site.expect("Pages of https://app.example.com cannot", "Every tenant can call")
    site.add("SecurityPolicy", "cors", {"targetRefs": [GATEWAY], "cors": {"allowOrigins": origins}})
    site.expect("Every tenant can call")


def test_a_websocket_that_would_get_403_in_place_of_426_is_found(site):
    def fixes():
        return [each.fix for each in site.findings() if "WebSocket to /v1/responses" in each.text]

    assert not fixes()
    site.add(BACKEND, "theirs", {"targetRefs": [GATEWAY], "requestBuffer": {"limit": "64Mi"}})
    assert ["Keep requestBuffer off HTTPRoute llm/llm-extproc-batches" in each for each in fixes()] == [True]
    site.undo()
    site.put("HTTPRoute", "/spec/rules/0/matches/5", None, f"{OURS}-batches")
    assert ["batchRoute.enabled" in each for each in fixes()] == [True]


def test_missing_crds_are_named(site):
    """Last, since the cluster does not get them back."""
    for name in ("envoyextensionpolicies.gateway.envoyproxy.io", "httproutes.gateway.networking.k8s.io"):
        site.cluster.kubectl("delete", "crd", name)
    site.expect("Install Envoy Gateway 1.9 or later, whose CRDs are missing")
