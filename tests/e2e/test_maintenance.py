"""The chart under Kubernetes' own scheduler and controllers. `make soak` has the other modes, at length."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from testkit.deployed import environment_of
from testkit.kubernetes import CHART, WITHOUT_ENVOY_GATEWAY, Kubernetes, documents, render
from testkit.maintenance import Installed
from testkit.nodes import add_nodes, sidecar_pods
from testkit.waiting import wait_for

VALUES = WITHOUT_ENVOY_GATEWAY | {"pools": [{"name": "a", "selector": "app=a"}]}


@pytest.fixture(scope="module")
def cluster(run_for_module):
    cluster = run_for_module(Kubernetes(crds=False))
    cluster.start_controllers()
    add_nodes(cluster, "node", "other")  # `add_pod` uses the first
    return cluster


def test_a_drain_and_a_rolling_update_fail_no_request_and_cut_no_stream(cluster):
    with closing(Installed(cluster, "steer", drain_delay=2)) as site, site.traffic() as endings:
        assert site.drain_a_node() == 1
        site.uncordon()
        assert site.roll() == 2
    assert endings.keys() == {"ok"}, endings


def test_with_a_volume_a_new_pod_joins_the_old_one_but_can_leave_a_drained_node(cluster):
    namespace = cluster.add_namespace("volume")
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
        "volumeName": "disk",
    }
    disk = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": "a", "volumeHandle": "a"},
    }
    cluster.create("/api/v1/persistentvolumes", {"metadata": {"name": "disk"}, "spec": disk})
    bound = {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    cluster.create(
        f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", {"metadata": bound, "spec": claim}
    )

    def install(**values):
        values |= VALUES | {"persistence": {"existingClaim": "data"}}
        cluster.helm("upgrade", "--install", "llm", CHART, "-n", namespace, values=values)

    def nodes(count):
        def scheduled():
            found = [pod["spec"].get("nodeName") for pod in sidecar_pods(cluster, namespace)]
            return len(found) == count and all(found) and found

        return wait_for(scheduled, 60, f"{count} scheduled pods")

    install()
    [first] = nodes(1)
    cluster.set_status(sidecar_pods(cluster, namespace)[0]["metadata"]["name"], namespace, phase="Running")
    install(podAnnotations={"rolled": "yes"})
    assert nodes(2) == [first, first]

    cluster.kubectl("cordon", first)
    for pod in sidecar_pods(cluster, namespace):
        cluster.delete_pod(pod["metadata"]["name"], namespace, grace_seconds=900)
    assert nodes(4).count(first) == 2
    cluster.kubectl("uncordon", first)


def test_prometheus_still_finds_a_draining_pod_that_envoy_has_let_go(cluster):
    namespace = cluster.add_namespace("scraped")
    objects = render(VALUES | {"monitoring": {"serviceMonitor": True}}, namespace=namespace)
    cluster.apply(*(each for each in objects if each["kind"] == "Service"))
    labels = next(each for each in objects if each["kind"] == "Deployment")["spec"]["template"]["metadata"][
        "labels"
    ]
    cluster.add_pod("leaving", "192.0.2.1", labels, namespace)
    cluster.delete_pod("leaving", namespace, grace_seconds=900)

    def listed_as_ready():
        slices = cluster.http.get(f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices").json()
        return {
            each["metadata"]["labels"]["kubernetes.io/service-name"]: endpoint["conditions"]["ready"]
            for each in slices["items"]
            for endpoint in each["endpoints"] or ()
            if endpoint["conditions"]["terminating"]
        }

    wait_for(
        lambda: listed_as_ready() == {"llm-extproc": False, "llm-extproc-metrics": True}, what=listed_as_ready
    )


class Rendered:
    """`helm template | kubectl apply`, and the init container that makes the secrets."""

    def __init__(self, cluster, namespace):
        self._cluster = cluster
        self._namespace = cluster.add_namespace(namespace)

    def apply(self, *, sees_cluster=False, **values):
        """Applies the Secret and the rights. Gives the template of each Deployment's pods."""
        values |= VALUES | {"replicas": 2}
        if sees_cluster:
            command = ("template", "llm", CHART, "-n", self._namespace, "--dry-run=server")
            objects = documents(self._cluster.helm(*command, values=values))
        else:
            objects = render(values, namespace=self._namespace)
        kinds = ("Secret", "ServiceAccount", "Role", "RoleBinding")
        kept = [each for each in objects if each["kind"] in kinds]
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": kept})
        self._cluster.kubectl("apply", "--filename=-", stdin=listing)
        return [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]

    def start(self, pod):
        [init] = pod["spec"]["initContainers"]
        env = os.environ | environment_of(self._cluster, init, self._namespace)
        env["KUBECONFIG"] = str(self._cluster.kubeconfig_for("llm-extproc", self._namespace))
        command = [sys.executable, *init["command"][1:], *init["args"]]
        return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)

    def stored(self):
        return self._cluster.get("secret", "llm-extproc", self._namespace).get("data", {})


def complaint_of(process):
    said = process.communicate(timeout=60)[1]
    return said if process.returncode else None


def test_a_render_with_no_cluster_leaves_the_generated_secrets_as_they_are(cluster):
    site = Rendered(cluster, "rendered")
    sidecar, _ = site.apply(upstreamApiKey="dropped by the next render")
    assert [complaint_of(each) for each in (site.start(sidecar), site.start(sidecar))] == [None, None]
    generated = {key: site.stored()[key] for key in ("adminToken", "valkeyPassword")}
    assert len(set(generated.values())) == 2
    sidecar, _ = site.apply()
    assert complaint_of(site.start(sidecar)) is None
    assert site.stored() == generated


def test_without_our_role_the_pod_says_which_secrets_to_add_and_no_render_changes_them(cluster):
    site = Rendered(cluster, "own-role")
    pods = site.apply(rbac={"create": False})
    assert "lacks adminToken and valkeyPassword" in complaint_of(site.start(pods[0]))
    by_hand = {"stringData": {"adminToken": "a", "valkeyPassword": "b"}}
    stored = cluster.patch("/api/v1/namespaces/own-role/secrets/llm-extproc", by_hand)["data"]
    assert site.apply(rbac={"create": False}) == pods
    assert complaint_of(site.start(pods[0])) is None
    assert site.stored() == stored


def test_a_render_that_takes_the_secrets_out_of_the_manifest_restarts_all_who_use_them(cluster):
    site = Rendered(cluster, "mixed")
    before = site.apply(sees_cluster=True)
    assert site.stored().keys() == {"adminToken", "valkeyPassword"}
    assert [old != new for old, new in zip(before, site.apply(), strict=True)] == [True, True]
