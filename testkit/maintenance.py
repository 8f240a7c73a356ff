"""Two replicas of the chart under traffic, while their nodes are drained and their Deployment is rolled.

Envoy is real. It learns of the pods as Envoy Gateway tells it, or as a picker's gateway through a ClusterIP.
"""

import json
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2 as httpx
import yaml

from extproc.domain.address import split_address
from extproc.local.children import free_address
from testkit.kubernetes import CHART, WITHOUT_ENVOY_GATEWAY
from testkit.nodes import ClusterIp, Kubelet
from testkit.pods import Pod, Script
from testkit.product import Envoy, chat, client_for, in_full_duplex, pool, processor_of
from testkit.services import Valkey
from testkit.waiting import wait_for

CHAT = "/v1/chat/completions"
_CHUNK = b'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'
_DONE = b"data: [DONE]\n\n"


class Installed:
    """`mode` is the chart's. Every stream outlasts `drain_delay`, so some are open whenever a pod leaves."""

    def __init__(self, cluster, mode, drain_delay):
        self.cluster = cluster
        self.mode = mode
        self.namespace = cluster.add_namespace(mode)
        self._chunks_per_stream = int(2 * drain_delay) + 3
        with ExitStack() as stack:
            self._model = stack.enter_context(closing(Pod()))
            stream = Script([*[_CHUNK, 0.5] * self._chunks_per_stream, _DONE])
            self._model.script = lambda request: stream if request.json.get("stream") else None
            self._values = WITHOUT_ENVOY_GATEWAY | {
                "mode": mode,
                "replicas": 2,
                "pools": [pool(self._model)],
                "prices": [{"model": "m", "input": 1, "output": 1}],  # so that Envoy fails closed
                "valkey": stack.enter_context(closing(Valkey())).url,
                "drain": {"delaySeconds": drain_delay},
                "admission": {"maxLagSeconds": 0},  # or a busy machine makes the replicas shed requests
            }
            self._upgrade()
            self._endpoints_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "endpoints.json"
            self._service = stack.enter_context(closing(ClusterIp()))
            self._kubelet = stack.enter_context(closing(Kubelet(cluster, self.namespace, self._publish)))
            self._kubelet.wait_until_settled(2)
            self._envoy = stack.enter_context(closing(self._start_envoy()))
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()
        self.cluster.helm("uninstall", "llm", "-n", self.namespace)
        self.cluster.kubectl("delete", "replicasets,pods", "--all", "--force", "-n", self.namespace)

    def drain_a_node(self):
        """`kubectl drain`, which evicts as the PodDisruptionBudget allows. Gives how many pods moved."""
        nodes = [pod["spec"]["nodeName"] for pod in self._kubelet.wait_until_settled(2)]
        self.cluster.kubectl("drain", nodes[0], "--delete-emptydir-data", "--timeout=240s")
        assert nodes[0] not in [pod["spec"]["nodeName"] for pod in self._kubelet.wait_until_settled(2)]
        return nodes.count(nodes[0])

    def uncordon(self):
        self.cluster.kubectl("uncordon", "--selector=kubernetes.io/hostname")

    def roll(self):
        """Gives how many pods were replaced."""
        before = len(self._kubelet.sidecars)
        self._upgrade(podAnnotations={"rolled": str(before)})
        self._kubelet.wait_until_settled(2)
        return len(self._kubelet.sidecars) - before

    @contextmanager
    def traffic(self):
        """Gives a Counter of how requests ended, which is whole after the block. `ok` is the good ending."""
        endings = Counter()
        is_over = threading.Event()
        counted_before = self._counted()

        def keep_asking(stream, delay):
            results = []
            is_over.wait(delay)
            with client_for(self._envoy.address) as http:
                while not is_over.wait(0.1):
                    results.append(self._ask(http, stream))
            return results

        with ThreadPoolExecutor(8) as clients:
            asking = [clients.submit(keep_asking, False, 0)]
            asking += [clients.submit(keep_asking, True, index / 2) for index in range(7)]
            try:
                time.sleep(1)
                yield endings
            finally:
                is_over.set()
        for client in asking:
            endings.update(client.result())
        give_up_at = time.monotonic() + 10
        wait_for(lambda: self._counted() - counted_before >= endings["ok"] or time.monotonic() > give_up_at)
        endings += Counter(uncounted=endings["ok"] - (self._counted() - counted_before))

    def _ask(self, http, stream):
        try:
            reply = http.post(CHAT, json=chat(stream=stream, max_tokens=2))
        except httpx.TransportError:
            return "cut"
        if reply.status_code != 200:
            return f"status {reply.status_code}"
        return "cut" if stream and reply.content != _CHUNK * self._chunks_per_stream + _DONE else "ok"

    def _counted(self):
        lines = (line for each in list(self._kubelet.sidecars.values()) for line in each.logs("request"))
        return sum(line["outcome"] == "ok" for line in lines)

    def _upgrade(self, **values):
        self.cluster.helm(
            "upgrade", "--install", "llm", CHART, "-n", self.namespace, values=self._values | values
        )

    def _publish(self, running):
        self._service.ready = [sidecar.grpc_address for sidecar, is_ready in running if is_ready]
        members = []
        for sidecar, is_ready in running:
            host, port = split_address(sidecar.grpc_address)
            endpoint = {"address": {"socket_address": {"address": host, "port_value": port}}}
            members.append({"endpoint": endpoint, "health_status": "UNKNOWN" if is_ready else "DRAINING"})
        kind = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment"
        assignment = {"@type": kind, "cluster_name": "extproc", "endpoints": [{"lb_endpoints": members}]}
        draft = self._endpoints_file.with_suffix(".new")
        draft.write_text(json.dumps({"resources": [assignment]}))
        draft.replace(self._endpoints_file)

    def _start_envoy(self):
        def adjust(manager, clusters):
            if self.mode == "picker":
                in_full_duplex(manager)
                return
            source = {"path_config_source": {"path": str(self._endpoints_file)}}
            del clusters[0]["load_assignment"]
            clusters[0] |= {"type": "EDS", "eds_cluster_config": {"eds_config": source}}
            clusters[0]["ignore_health_on_host_removal"] = True
            if self.mode == "shadow":
                processor_of(manager)["observability_mode"] = True
                processor_of(manager)["processing_mode"]["request_body_mode"] = "STREAMED"

        config = yaml.safe_load(
            self.cluster.get("configmap", "llm-extproc", self.namespace)["data"]["config.yaml"]
        )
        service = SimpleNamespace(
            config=config, grpc_address=self._service.address, api_address=free_address()
        )
        # Envoy checks the health of several addresses, and a picker's gateway knows only one.
        addresses = [service] if self.mode == "picker" else [service, service]
        return Envoy(addresses, {"default": [self._model.address]}, adjust)
