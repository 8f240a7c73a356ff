"""The chart and discovery against a real API server, with a real Envoy and simulated model servers."""

import itertools
import json
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2 as httpx
import pytest
import yaml
from playwright.sync_api import expect

from extproc.local.children import free_address
from testkit.browser import chromium
from testkit.deployed import Deployed, Relay, environment_of, expand
from testkit.kubernetes import CHART, CommandFailed, Kubernetes, documents, render
from testkit.pods import Pod, Script, json_reply
from testkit.product import Envoy, Sidecar, Up, chat, client_for
from testkit.programs import ROOT, outside_data, program
from testkit.waiting import wait_for

LLAMA = {"app": "llama"}
GATEWAY = {"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "eg"}
POLICIES = "httproutes,envoyextensionpolicies,backendtrafficpolicies,clienttrafficpolicies"
STALENESS = "extproc_discovery_staleness_seconds"

_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(run_for_module):
    return run_for_module(Kubernetes())


@pytest.fixture
def namespace(cluster):
    return cluster.add_namespace(f"test-{next(_numbers)}")


@pytest.fixture
def port():
    return int(free_address().split(":")[1])


def install(cluster, namespace, **values):
    """Installs or upgrades, and gives the notes."""
    values = {"gateway": {"name": "eg"}, "pools": [{"name": "llama", "selector": "app=llama"}], **values}
    return cluster.helm("upgrade", "--install", "llm", CHART, "--namespace", namespace, values=values)


def resource(kind, name, spec, api="gateway.envoyproxy.io/v1alpha1", **metadata):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def inference_pool(labels, *ports):
    spec = {
        "selector": {"matchLabels": labels},
        "targetPorts": [{"number": port} for port in ports],
        "endpointPickerRef": {"name": "llm-extproc", "port": {"number": 9002}},
    }
    return resource("InferencePool", "llama", spec, "inference.networking.k8s.io/v1")


def wait_until_serving(http, *pods, model="m"):
    """Until a round of requests, of which none may fail, is answered by exactly these pods."""
    seen = set()

    def one_round():
        replies = [http.post("/v1/chat/completions", json=chat(model=model)) for _ in range(12)]
        assert [reply.status_code for reply in replies] == [200] * 12
        seen.clear()
        seen.update(reply.headers["x-extproc-endpoint"] for reply in replies)
        return seen == {pod.address for pod in pods}

    wait_for(one_round, what=lambda: f"{[pod.address for pod in pods]}, not {seen}")


def endpoints_of(sidecar):
    return {sample.labels["endpoint"] for sample in sidecar.samples("extproc_inflight_requests")}


@contextmanager
def steady_traffic(address):
    results, stop = Counter(), threading.Event()

    def send():
        with client_for(address) as http:
            while not stop.wait(0.02):
                try:
                    reply = http.post("/v1/chat/completions", json=chat(stream=True))
                    results[reply.status_code, reply.text.endswith("[DONE]\n\n")] += 1
                except httpx.TransportError as error:
                    results[repr(error)] += 1

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        stop.set()
        sender.join()
    assert list(results) == [(200, True)]


@contextmanager
def process(*command, **options):
    started = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        yield
    finally:
        started.kill()
        started.wait()


class TestInstalledRelease:
    """One release and its sidecar. Every test starts with the pods `a` and `b`."""

    @pytest.fixture(scope="class")
    @staticmethod
    def shared(cluster, run_for_module):
        namespace, port = cluster.add_namespace("release"), int(free_address().split(":")[1])
        servers = [run_for_module(Pod(host=f"127.0.0.{n}", port=port)) for n in (2, 3, 4, 5)]
        values = {
            "pools": [{"name": "llama", "selector": "app=llama", "ports": [port]}],
            "routing": {"policy": "round-robin"},
            "debugHeaders": True,
        }
        install(cluster, namespace, **values)
        relay = run_for_module(Relay(cluster.address))
        sidecar = run_for_module(Deployed(cluster, namespace, api_address=relay.address))
        envoy = run_for_module(Envoy([sidecar], {"llama": [server.address for server in servers]}))
        return namespace, values, servers, relay, sidecar, envoy

    @pytest.fixture(autouse=True)
    def two_pods(self, cluster, shared):
        self.namespace, self.values, self.servers, self.relay, self.sidecar, self.envoy = shared
        cluster.http.delete(f"/api/v1/namespaces/{self.namespace}/pods?gracePeriodSeconds=0")
        cluster.add_pod("a", "127.0.0.2", LLAMA, self.namespace)
        cluster.add_pod("b", "127.0.0.3", LLAMA, self.namespace)
        wait_for(lambda: endpoints_of(self.sidecar) == {server.address for server in self.servers[:2]})
        wait_for(lambda: self.envoy.http.post("/v1/chat/completions", json=chat()).is_success)
        wait_until_serving(self.envoy.http, *self.servers[:2])

    def test_pods_come_and_go_under_traffic_with_no_failed_request(self, cluster):
        (a, b, c, d), namespace, http = self.servers, self.namespace, self.envoy.http
        with steady_traffic(self.envoy.address):
            cluster.add_pod("other", "127.0.0.5", {"app": "other"}, namespace)
            cluster.add_pod("c", "127.0.0.4", LLAMA, namespace)
            wait_until_serving(http, a, b, c)
            cluster.set_status("a", namespace, ready=False)
            wait_until_serving(http, b, c)
            cluster.set_status("a", namespace, ready=True)
            cluster.delete_pod("b", namespace)
            wait_until_serving(http, a, c)
            cluster.add_pod("b", "127.0.0.5", LLAMA, namespace)
            wait_until_serving(http, a, c, d)
            cluster.set_metadata("c", namespace, labels={"app": "quarantined"})
            wait_until_serving(http, a, d)
            cluster.set_metadata("a", namespace, annotations={"llm-extproc/cordon": "true"})
            wait_until_serving(http, d)
            cluster.set_metadata("a", namespace, annotations={"llm-extproc/cordon": None})
            wait_until_serving(http, a, d)

    def test_a_terminating_pod_finishes_its_stream_and_gets_no_new_request(self, cluster):
        release = threading.Event()
        for server in self.servers[:2]:
            server.script = Script([b"data: {}\n\n", release, b"data: [DONE]\n\n"])
        with self.envoy.http.stream("POST", "/v1/chat/completions", json=chat(stream=True)) as stream:
            a, b = self.servers[:2]
            a.script = b.script = None
            leaving, staying = ("a", b) if stream.headers["x-extproc-endpoint"] == a.address else ("b", a)
            cluster.delete_pod(leaving, self.namespace, grace_seconds=600)
            wait_until_serving(self.envoy.http, staying)
            assert cluster.get("pod", leaving, self.namespace)["status"]["conditions"][0]["status"] == "True"
            release.set()
            assert stream.read().endswith(b"[DONE]\n\n")

    def test_a_pod_deleted_while_the_watch_was_down_is_dropped(self, cluster):
        a, b = self.servers[:2]
        with steady_traffic(self.envoy.address):
            self.relay.cut()
            cluster.delete_pod("b", self.namespace)
            stale = self.sidecar.metric(STALENESS, pool="llama")
            wait_for(lambda: self.sidecar.metric(STALENESS, pool="llama") > stale + 1)
            wait_until_serving(self.envoy.http, a, b)
            assert self.sidecar.admin.get("/readyz").status_code == 200
            self.relay.mend()
            wait_until_serving(self.envoy.http, a)

    def test_the_watch_survives_a_restart_of_the_api_server(self, cluster):
        with steady_traffic(self.envoy.address):
            cluster.kill()
            cluster.start()
            cluster.add_pod("c", "127.0.0.4", LLAMA, self.namespace)
            wait_until_serving(self.envoy.http, *self.servers[:3])

    def test_an_upgrade_reloads_the_config_and_leaves_pods_policies_and_secrets_alone(self, cluster):
        def untouched():
            found = cluster.get(f"{POLICIES},deployments", namespace=self.namespace)
            generations = {each["kind"]: each["metadata"]["generation"] for each in found}
            return generations, cluster.get("secret", "llm-extproc", self.namespace)["data"]

        before = untouched()
        assert len(before[0]) == 5
        with steady_traffic(self.envoy.address):
            alias = {"name": "chat", "targets": [{"model": "m"}]}
            install(cluster, self.namespace, **self.values, models=[alias])
            wait_for(lambda: self.envoy.http.post("/v1/chat/completions", json=chat(model="chat")).is_success)
        wait_until_serving(self.envoy.http, *self.servers[:2], model="chat")
        assert untouched() == before

    def test_the_generated_admin_token_opens_the_admin_routes(self):
        token = {"authorization": f"Bearer {self.sidecar.env['EXTPROC_ADMIN_TOKEN']}"}
        assert self.sidecar.admin.get("/no-such-page").status_code == 401
        assert self.sidecar.admin.get("/no-such-page", headers=token).status_code == 404

    def test_the_console_follows_the_pods_and_calls_each_by_its_name(self, cluster):
        reply = self.envoy.http.post("/v1/chat/completions", json=chat())
        name = "a" if reply.headers["x-extproc-endpoint"] == self.servers[0].address else "b"
        with chromium() as browser:
            page = browser.new_page()
            page.goto(f"http://{self.sidecar.admin_address}/#/fleet")
            page.get_by_label("Admin token").fill(self.sidecar.env["EXTPROC_ADMIN_TOKEN"])
            page.keyboard.press("Enter")
            expect(page.locator("#fleet .id")).to_have_text(["a", "b"])
            cluster.delete_pod(name, self.namespace)
            expect(page.locator("#fleet .id")).to_have_count(1)
            page.goto(
                f"http://{self.sidecar.admin_address}/#/requests?search={reply.headers['x-request-id']}"
            )
            expect(page.locator("#requests [data-title=Pod]")).to_have_text(name)

    def test_the_service_account_can_do_no_more_than_watch_its_pods_and_its_config(self, cluster):
        token = {"authorization": f"Bearer {cluster.token_for('llm-extproc', self.namespace)}"}
        here = f"/api/v1/namespaces/{self.namespace}"
        assert cluster.http.get(f"{here}/pods", headers=token).status_code == 200
        for method, path in (
            ("GET", f"{here}/secrets"),
            ("GET", "/api/v1/pods"),
            ("GET", f"{here}/configmaps"),
            ("DELETE", f"{here}/configmaps/llm-extproc"),
            ("DELETE", f"{here}/pods/a"),
        ):
            assert cluster.http.request(method, path, headers=token).status_code == 403

    def test_prometheus_scrapes_the_usage_metrics(self, cluster, tmp_path):
        pod = cluster.get("deployment", "llm-extproc", self.namespace)["spec"]["template"]
        annotations, arguments = pod["metadata"]["annotations"], pod["spec"]["containers"][0]["args"]
        assert f"--admin-listen=[::]:{annotations['prometheus.io/port']}" in arguments
        job = {
            "job_name": "extproc",
            "scrape_interval": "1s",
            "metrics_path": annotations["prometheus.io/path"],
            "static_configs": [{"targets": [self.sidecar.admin_address]}],
        }
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        self.sidecar.wait_until_idle()
        served = sum(server.totals["output"] for server in self.servers)
        address, query = free_address(), 'sum(extproc_tokens_total{type="output",source="reported"})'
        flags = (
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        )

        def scraped():
            try:
                reply = http.get("/api/v1/query", params={"query": query})
            except httpx.TransportError:
                return None
            return reply.is_success and reply.json()["data"]["result"]

        with process(program("prometheus"), *flags, cwd=tmp_path), client_for(address) as http:
            assert int(wait_for(scraped, 90)[0]["value"][1]) == served > 0


def test_uninstall_removes_all_but_the_ledgers_volume_from_every_namespace(cluster, namespace):
    elsewhere = cluster.add_namespace(f"{namespace}-elsewhere")
    install(
        cluster,
        namespace,
        gateway={
            "name": "eg",
            "namespace": elsewhere,
            "sectionName": "https",
            "hostnames": ["*.example.com"],
        },
        pools=[
            {"name": "Llama_3.1", "selector": "app=llama", "namespace": elsewhere, "ports": [8000, 8001]},
            {"name": "listed", "endpoints": ["10.0.0.1:80", "[fd00::1]:80"], "hostnames": ["a.example.com"]},
        ],
        existingRoutes=[{"name": "theirs", "namespace": elsewhere}],
        securityPolicy={"basicAuth": {"users": {"name": "users"}}},
        tokenRateLimit={"enabled": True},
        persistence={"enabled": True},
    )

    def kinds():
        listed = f"{POLICIES},securitypolicies,referencegrants,roles,services,endpointslices,deployments,pvc"
        found = cluster.kubectl("get", listed, "-A", "-l", "app.kubernetes.io/instance=llm", "-o", "json")
        ours = (each for each in json.loads(found)["items"] if namespace in each["metadata"]["namespace"])
        return {each["kind"] for each in ours}

    assert len(kinds()) == 11
    cluster.helm("uninstall", "llm", "--namespace", namespace)
    assert kinds() == {"PersistentVolumeClaim"}


def test_the_picker_follows_its_inference_pool_in_another_namespace(cluster, namespace, run):
    elsewhere = cluster.add_namespace(f"{namespace}-models")
    cluster.add_pod("a", "127.0.0.2", LLAMA, elsewhere)
    cluster.add_pod("b", "::1", {"app": "next"}, elsewhere)
    one, two = (run(Pod(host="127.0.0.2")).address.split(":")[1] for _ in range(2))
    ipv6 = run(Pod(host="::1"))
    pools = [{"name": "llama", "inferencePool": "llama", "namespace": elsewhere}]
    assert "endpointPickerRef" in install(cluster, namespace, mode="picker", pools=pools)
    sidecar = run(Deployed(cluster, namespace))
    assert sidecar.logs("no such InferencePool")

    cluster.apply(inference_pool(LLAMA, int(one), int(two)), namespace=elsewhere)
    wait_for(lambda: endpoints_of(sidecar) == {f"127.0.0.2:{one}", f"127.0.0.2:{two}"})
    cluster.set_metadata("a", elsewhere, annotations={"inference.networking.k8s.io/active-ports": two})
    wait_for(lambda: endpoints_of(sidecar) == {f"127.0.0.2:{two}"})

    cluster.apply(inference_pool({"app": "next"}, int(ipv6.address.rpartition(":")[2])), namespace=elsewhere)
    wait_for(lambda: endpoints_of(sidecar) == {ipv6.address})
    envoy = run(Envoy([sidecar], {"llama": [ipv6.address]}))
    wait_for(lambda: envoy.http.post("/v1/chat/completions", json=chat()).is_success)
    assert ipv6.received[-1].headers["x-gateway-destination-endpoint"] == ipv6.address

    cluster.kubectl("delete", "inferencepool", "llama", "--namespace", elsewhere)
    wait_for(lambda: not endpoints_of(sidecar))


def test_the_charts_service_for_an_inference_pool_selects_its_pods(cluster, namespace):
    pools = [{"name": "llama", "inferencePool": "llama"}]
    with pytest.raises(CommandFailed, match="cannot see the InferencePool"):
        install(cluster, namespace, pools=pools)
    cluster.apply(inference_pool(LLAMA, 8000, 8001), namespace=namespace)
    install(cluster, namespace, pools=pools)
    service = cluster.get("service", "llm-extproc-pool-llama", namespace)["spec"]
    assert (service["selector"], [each["port"] for each in service["ports"]]) == (LLAMA, [8000, 8001])


def test_up_follows_a_selector_in_the_namespace_of_its_kubeconfig(cluster, namespace, port, run):
    a, b = (run(Pod(host=f"127.0.0.{n}", port=port)) for n in (2, 3))
    cluster.add_pod("a", "127.0.0.2", LLAMA, namespace)
    kubeconfig = cluster.write_kubeconfig("up", {"token": "test-admin"}, namespace)
    pools = [{"name": "llama", "selector": "app in (llama, other),!canary", "ports": [port]}]
    gateway = run(
        Up({"pools": pools, "routing": {"policy": "round-robin"}}, env={"KUBECONFIG": str(kubeconfig)})
    )
    wait_until_serving(gateway.http, a)
    cluster.add_pod("b", "127.0.0.3", LLAMA, namespace)
    wait_until_serving(gateway.http, a, b)
    gateway.reload({"pools": [{"name": "listed", "endpoints": [a.address]}]})
    wait_for(lambda: not gateway.samples(STALENESS))


def test_prefillers_are_found_by_label_and_by_selector_and_get_no_whole_request(
    cluster, namespace, port, run
):
    decoder, *prefillers = (run(Pod(host=f"127.0.0.{n}", port=port)) for n in (2, 3, 4))
    cluster.add_pod("decoder", "127.0.0.2", LLAMA, namespace)
    cluster.add_pod("labelled", "127.0.0.3", LLAMA | {"llm-d.ai/role": "prefill"}, namespace)
    cluster.add_pod("selected", "127.0.0.4", {"app": "prefill"}, namespace)
    for pod in prefillers:
        pod.script = json_reply({"kv_transfer_params": {"do_remote_prefill": True, "from": pod.address}})
    kubeconfig = cluster.write_kubeconfig("up", {"token": "test-admin"}, namespace)
    prefill = {"selector": "app=prefill", "when": "always"}
    pools = [{"name": "llama", "selector": "app=llama", "ports": [port], "prefill": prefill}]
    config = {"pools": pools, "routing": {"policy": "round-robin"}}
    gateway = run(Up(config, env={"KUBECONFIG": str(kubeconfig)}))
    wait_for(lambda: gateway.metric("extproc_endpoint_load_known") == 3)  # which names their engine
    wait_until_serving(gateway.http, decoder)
    handles = {each.json["kv_transfer_params"]["from"] for each in decoder.received}
    assert handles == {pod.address for pod in prefillers}


def test_missing_rights_and_a_bad_selector_are_named_and_recovery_needs_no_restart(cluster, namespace, run):
    cluster.kubectl("create", "serviceaccount", "bare", "--namespace", namespace)
    env = {"KUBECONFIG": str(cluster.kubeconfig_for("bare", namespace))}
    sidecar = run(Sidecar({"pools": [{"name": "llama", "selector": "app in llama"}]}, env=env, wait=False))

    def causes():
        return " ".join(line.get("cause", "") for line in sidecar.logs())

    wait_for(lambda: "RBAC" in causes(), 90)
    assert f'serviceaccount:{namespace}:bare" cannot list resource "pods"' in causes()
    install(cluster, namespace, serviceAccount={"create": False, "name": "bare"})
    wait_for(lambda: "unable to parse requirement" in causes())
    assert not sidecar.logs("ready")
    sidecar.reload({"pools": [{"name": "llama", "selector": "app=llama"}]})
    sidecar.wait_until_ready()


def test_several_replicas_share_the_bundled_valkey_with_a_lasting_password(cluster, namespace, port, run):
    install(cluster, namespace, replicas=2)
    valkey = cluster.get("deployment", "llm-extproc-valkey", namespace)["spec"]["template"]["spec"][
        "containers"
    ][0]
    arguments = [expand(each, environment_of(cluster, valkey, namespace)) for each in valkey["args"]]
    install(cluster, namespace, autoscaling={"enabled": True})
    with process(program(valkey["command"][0]), *arguments, "--bind", "127.0.0.1", "--port", str(port)):
        sidecar = run(Deployed(cluster, namespace, local={"llm-extproc-valkey:6379": f"127.0.0.1:{port}"}))
        wait_for(lambda: sidecar.metric("extproc_valkey_up") == 1)
    password = urlsplit(sidecar.env["EXTPROC_VALKEY"]).password
    assert arguments[arguments.index("--requirepass") + 1] == password
    assert len(password) >= 32


def test_the_pods_meet_the_restricted_security_standard(cluster, namespace):
    cluster.patch(
        f"/api/v1/namespaces/{namespace}",
        {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}},
    )
    values = {"gateway": {"name": "eg"}, "pools": [{"name": "a", "selector": "a=b"}], "replicas": 2}
    specs = [each["spec"]["template"]["spec"] for each in render(values) if each["kind"] == "Deployment"]
    assert [spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"] for spec in specs] == [
        True
    ] * 2
    for number, spec in enumerate(specs):
        cluster.create(
            f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": f"p{number}"}, "spec": spec}
        )
    with pytest.raises(httpx.HTTPStatusError):
        cluster.add_pod("unrestricted", "127.0.0.2", {}, namespace)


@pytest.mark.parametrize(
    ("target", "section", "stays_out"),
    [
        ({"targetRefs": [GATEWAY]}, "https", True),
        ({"targetRef": GATEWAY | {"sectionName": "http"}}, "", True),
        ({"targetSelectors": [{"kind": "Gateway", "matchLabels": {"team": "a"}}]}, "", True),
        ({"targetSelectors": [{"kind": "Gateway", "matchLabels": {"team": "b"}}]}, "", False),
        ({"targetRefs": [GATEWAY | {"sectionName": "http"}, GATEWAY | {"name": "other"}]}, "https", False),
    ],
)
def test_our_client_traffic_policy_stays_out_of_the_way_of_theirs(
    cluster, namespace, target, section, stays_out
):
    spec = {"gatewayClassName": "eg", "listeners": [{"name": "http", "port": 80, "protocol": "HTTP"}]}
    gateway = resource("Gateway", "eg", spec, "gateway.networking.k8s.io/v1", labels={"team": "a"})
    cluster.apply(gateway, resource("ClientTrafficPolicy", "theirs", target), namespace=namespace)
    notes = install(cluster, namespace, gateway={"name": "eg", "sectionName": section}, tenantHeader="X-Team")
    assert len(cluster.get("clienttrafficpolicies", namespace=namespace)) == (1 if stays_out else 2)
    assert ("earlyRequestHeaders" in notes and "- x-team" in notes) == stays_out


def test_the_gateways_own_processors_are_kept_and_conflicts_are_named(cluster, namespace):
    infra = cluster.add_namespace(f"{namespace}-infra")
    guard = {"backendRefs": [{"name": "guard", "port": 9000}]}
    route = {"group": "gateway.networking.k8s.io", "kind": "HTTPRoute", "name": "my-route"}
    cluster.apply(
        resource(
            "EnvoyExtensionPolicy", "guard", {"targetRefs": [GATEWAY], "extProc": [guard]}, namespace=infra
        ),
        resource("BackendTrafficPolicy", "tuning", {"targetRefs": [route]}, namespace=namespace),
    )
    values = {"gateway": {"name": "eg", "namespace": infra}, "existingRoutes": [{"name": "my-route"}]}
    notes = install(cluster, namespace, **values)
    processors = cluster.get("envoyextensionpolicy", "llm-extproc", namespace)["spec"]["extProc"]
    backends = [(ref["namespace"], ref["name"]) for each in processors for ref in each["backendRefs"]]
    assert backends == [(infra, "guard"), (namespace, "llm-extproc")]
    (grant,) = cluster.get("referencegrants", namespace=infra)
    assert (grant["spec"]["from"][0]["namespace"], grant["spec"]["to"][0]["name"]) == (namespace, "guard")
    assert "already has the BackendTrafficPolicy tuning" in notes
    assert "no durable storage" in notes
    assert "without a gap needs two replicas" in notes

    upgrades = {"targetRefs": [GATEWAY], "httpUpgrade": [{"type": "websocket"}]}
    cluster.apply(resource("BackendTrafficPolicy", "sockets", upgrades, namespace=infra))
    with pytest.raises(CommandFailed, match="`sockets` has httpUpgrade"):
        install(cluster, namespace, **values)


def test_someone_with_no_rights_in_the_gateways_namespace_can_install(cluster, namespace):
    cluster.kubectl("create", "serviceaccount", "team", "-n", namespace)
    rights = ("--clusterrole=cluster-admin", f"--serviceaccount={namespace}:team")
    cluster.kubectl("create", "rolebinding", "team", *rights, "-n", namespace)
    as_team = ("-n", namespace, "--kubeconfig", cluster.kubeconfig_for("team", namespace))
    values = {
        "gateway": {"name": "eg", "namespace": "default", "inspect": False},
        "pools": [{"name": "llama", "selector": "app=llama"}],
        "clientTrafficPolicy": {"enabled": False},
    }
    assert "earlyRequestHeaders" in cluster.helm("install", "llm", CHART, *as_team, values=values)


def test_the_api_server_accepts_the_example_every_mode_and_many_pools(cluster):
    cluster.apply(*documents((ROOT / "deploy/examples/existing-route.yaml").read_text()), dry_run=True)
    pools = [{"name": f"pool-{number}", "selector": f"pool={number}"} for number in range(20)]
    for values in ({"mode": "shadow"}, {"mode": "meter"}, {"pools": pools}):
        cluster.apply(*render({"gateway": {"name": "eg"}, "pools": pools[:1], **values}), dry_run=True)


def test_kedas_own_schema_accepts_the_scaled_object(cluster, namespace):
    crd = outside_data("keda/keda.sh_scaledobjects.yaml", optional=True)
    cluster.kubectl("apply", "--server-side", "--filename", crd)
    cluster.kubectl("wait", "--for=condition=Established", "--filename", crd)
    scaled = {"deployment": "vllm", "maxReplicas": 8, "requestsPerPod": 32}
    pools = [{"name": "llama", "selector": "app=llama", "models": ["m"], "wake": {}, "keda": scaled}]
    keda = {"prometheusUrl": "http://prometheus:9090", "authenticationRef": {"name": "token"}}
    values = {"gateway": {"name": "eg"}, "pools": pools, "keda": keda}
    (made,) = (each for each in render(values, namespace=namespace) if each["kind"] == "ScaledObject")
    cluster.apply(made)  # strictly, so that an unknown field is refused
    assert cluster.get("scaledobject", made["metadata"]["name"], namespace)["spec"] == made["spec"]
