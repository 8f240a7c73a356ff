"""The chart under Kubernetes' own scheduler and controllers. `make soak` has the other modes, at length."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from testkit.kubernetes import CHART, WITHOUT_ENVOY_GATEWAY, Kubernetes, render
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


def test_a_render_with_no_cluster_leaves_the_generated_secrets_as_they_are(cluster):
    namespace = cluster.add_namespace("rendered")

    def apply(**values):
        objects = render(VALUES | {"replicas": 2} | values, namespace=namespace)
        kept = [
            each for each in objects if each["kind"] in ("Secret", "ServiceAccount", "Role", "RoleBinding")
        ]
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": kept})
        cluster.kubectl("apply", "--filename=-", stdin=listing)
        deployments = {each["metadata"]["name"]: each for each in objects if each["kind"] == "Deployment"}
        return deployments["llm-extproc"]["spec"]["template"]["spec"]["initContainers"][0]

    def start_pod(init):
        env = os.environ | {"KUBECONFIG": str(cluster.kubeconfig_for("llm-extproc", namespace))}
        return subprocess.Popen([sys.executable, *init["command"][1:], *init["args"]], env=env)

    def stored():
        return cluster.get("secret", "llm-extproc", namespace)["data"]

    init = apply(upstreamApiKey="dropped by the next render")
    assert [each.wait(60) for each in (start_pod(init), start_pod(init))] == [0, 0]
    generated = {key: stored()[key] for key in ("adminToken", "valkeyPassword")}
    assert len(set(generated.values())) == 2
    assert start_pod(apply()).wait(60) == 0
    assert stored() == generated
