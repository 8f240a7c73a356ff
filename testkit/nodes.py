"""Nodes under the real scheduler and controller manager. The kubelet and kube-proxy are simulated."""

import asyncio
import random
import signal
import threading
from contextlib import suppress

from extproc.doctor.objects import dig, is_ready, name_of
from extproc.domain.address import split_address
from testkit.deployed import Deployed, copy
from testkit.pods import in_background
from testkit.waiting import wait_for

POLL_SECONDS = 0.2
_ROOM = {"cpu": "8", "memory": "32Gi", "pods": "110"}


def add_nodes(cluster, *names):
    for name in names:
        status = {
            "capacity": _ROOM,
            "allocatable": _ROOM,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        cluster.create("/api/v1/nodes", {"metadata": metadata, "status": status})
        cluster.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": None}})  # each starts as not ready


def sidecar_pods(cluster, namespace):
    selector = {"labelSelector": "app.kubernetes.io/component=sidecar"}
    return cluster.http.get(f"/api/v1/namespaces/{namespace}/pods", params=selector).json()["items"]


class Kubelet:
    """Runs a namespace's scheduled sidecar pods as processes, and keeps their status.

    `on_change` gets (sidecar, is ready) for each running pod, as an EndpointSlice would list them.
    """

    def __init__(self, cluster, namespace, on_change):
        self.sidecars = {}  # by pod, also those that have ended
        self._cluster = cluster
        self._namespace = namespace
        self._on_change = on_change
        self._signalled = set()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait_until_settled(self, replicas):
        """Until the Deployment is rolled out and no other pod is left. Gives the pods."""

        def settled():
            assert self._thread.is_alive()
            path = f"/apis/apps/v1/namespaces/{self._namespace}/deployments/llm-extproc"
            deployment = self._cluster.http.get(path).json()
            status = deployment["status"]
            is_current = status.get("observedGeneration") == deployment["metadata"]["generation"]
            is_rolled_out = is_current and status.get("updatedReplicas") == status.get("replicas") == replicas
            pods = sidecar_pods(self._cluster, self._namespace)
            self._is_closing.wait(POLL_SECONDS)
            return is_rolled_out and len(pods) == replicas and all(map(is_ready, pods)) and pods

        return wait_for(settled, 240, "the Deployment to settle")

    def close(self):
        self._is_closing.set()
        self._thread.join()
        for sidecar in self.sidecars.values():
            sidecar.close()

    def _run(self):
        listed = None
        while not self._is_closing.wait(POLL_SECONDS):
            pods = [pod for pod in sidecar_pods(self._cluster, self._namespace) if dig(pod, "spec.nodeName")]
            running = [
                (self.sidecars[name_of(pod)], is_ready(pod)) for pod in pods if dig(pod, "status.podIP")
            ]
            if running != listed:
                listed = running
                self._on_change(running)
            for pod in pods:
                self._sync(pod)

    def _sync(self, pod):
        name = name_of(pod)
        if name not in self.sidecars:
            self.sidecars[name] = Deployed(self._cluster, self._namespace, pod=pod["spec"], wait=False)
        sidecar = self.sidecars[name]
        if not dig(pod, "metadata.deletionTimestamp"):
            assert sidecar.process.poll() is None, sidecar.output()
            if not is_ready(pod) and sidecar.logs("ready"):
                sidecar.wait_until_ready()
                self._cluster.set_status(name, self._namespace, phase="Running", podIP="127.0.0.1")
        elif name not in self._signalled:
            self._signalled.add(name)
            sidecar.process.send_signal(signal.SIGTERM)
        elif sidecar.process.poll() is not None:
            self._cluster.delete_pod(name, self._namespace)


class ClusterIp:
    """A Service's address. Each new connection goes to a ready pod, and stays there as long as it lasts."""

    def __init__(self):
        self.ready = []  # addresses
        self._server = in_background(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self):
        self._server.get_loop().call_soon_threadsafe(self._server.close)

    async def _serve(self, reader, writer):
        with suppress(OSError, IndexError):
            far_reader, far_writer = await asyncio.open_connection(*split_address(random.choice(self.ready)))
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        writer.close()
