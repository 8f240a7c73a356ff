"""A real kube-apiserver and etcd. There is no kubelet, so tests set each pod's status."""

import json
import os
import ssl
import subprocess
import tempfile
from pathlib import Path

import httpx2 as httpx
import yaml

from extproc.envoy.tls import self_signed
from extproc.local.children import free_address
from testkit.programs import ROOT, outside_data, program
from testkit.waiting import wait_for

CHART = ROOT / "deploy/helm/llm-extproc"
SERVER_NAME = "kubernetes.test"
ADMIN_TOKEN = "test-admin"

# Values with which the chart needs no CRDs.
WITHOUT_ENVOY_GATEWAY = {"gateway": {"name": "eg"}} | {
    name: {"enabled": False}
    for name in ("httpRoute", "envoyExtensionPolicy", "backendTrafficPolicy", "clientTrafficPolicy")
}

_MERGE_PATCH = {"content-type": "application/merge-patch+json"}


def run_program(*command, stdin=None, env=None):
    """Gives the output. A failure raises CommandFailed with what the program said."""
    done = subprocess.run(
        [program(command[0]), *map(str, command[1:])],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
    )
    if done.returncode:
        raise CommandFailed(done.stderr or done.stdout)
    return done.stdout


class CommandFailed(Exception):
    pass


def documents(text):
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def render(values, *flags, release="llm", namespace="default", chart=CHART):
    """The chart's objects from `helm template`, which needs no cluster."""
    command = ("helm", "template", release, chart, "--namespace", namespace, "--values", "-", *flags)
    return documents(run_program(*command, stdin=yaml.safe_dump(values), env={"KUBECONFIG": os.devnull}))


class Kubernetes:
    """`http` is an administrator's client. `crds` adds Gateway API's, Envoy Gateway's and InferencePool."""

    def __init__(self, crds=True):
        crd_folder = outside_data("crds") if crds else None
        etcd, self._apiserver = program("etcd"), program("kube-apiserver")
        self._temporary = tempfile.TemporaryDirectory(prefix="extproc-test-")
        self.directory = Path(self._temporary.name)
        self._processes = {}
        self.address = free_address()
        self._etcd_url = f"http://{free_address()}"
        key, certificate = self_signed(SERVER_NAME)
        self.ca_file = self.directory / "server.crt"
        self.ca_file.write_bytes(certificate)
        (self.directory / "server.key").write_bytes(key)
        (self.directory / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig("admin", {"token": ADMIN_TOKEN})
        trust = ssl.create_default_context(cafile=self.ca_file)
        trust.check_hostname = False
        self.http = httpx.Client(
            base_url=f"https://{self.address}",
            headers={"authorization": f"Bearer {ADMIN_TOKEN}"},
            verify=trust,
            timeout=60,
            trust_env=False,
        )
        try:
            self._spawn(
                "etcd",
                [
                    *(etcd, "--data-dir", "etcd", "--unsafe-no-fsync"),
                    *("--listen-client-urls", self._etcd_url, "--advertise-client-urls", self._etcd_url),
                    *("--listen-peer-urls", f"http://{free_address()}"),
                ],
            )
            self.start()
            if crd_folder:
                self.kubectl("apply", "--server-side", "--validate=false", "--filename", crd_folder)
                wait_for(self._crds_are_established, 60, "the CRDs")
        except BaseException:
            self.close()
            raise

    def start(self):
        """Starts the API server, also after `kill`."""
        host, port = self.address.split(":")
        flags = {
            "etcd-servers": self._etcd_url,
            "bind-address": host,
            "advertise-address": host,
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": "server.crt",
            "tls-private-key-file": "server.key",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "disable-admission-plugins": "ServiceAccount,StorageObjectInUseProtection",
            "service-account-key-file": "server.crt",
            "service-account-signing-key-file": "server.key",
            "service-account-issuer": f"https://{SERVER_NAME}",
            "service-cluster-ip-range": "10.96.0.0/16",
        }
        self._spawn("apiserver", [self._apiserver, *(f"--{flag}={value}" for flag, value in flags.items())])
        wait_for(self._is_ready, 120, lambda: (self.directory / "apiserver.log").read_text()[-3000:])

    def start_controllers(self):
        """Starts the scheduler, and the controllers of Deployments, disruption budgets and EndpointSlices."""
        flags = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        controllers = "--controllers=deployment,replicaset,disruption,endpointslice"
        self._spawn("scheduler", [program("kube-scheduler"), *flags])
        self._spawn("controllers", [program("kube-controller-manager"), *flags, controllers])

    def kill(self):
        """Kills the API server. etcd keeps the objects."""
        process = self._processes.pop("apiserver")
        process.kill()
        process.wait()

    def close(self):
        self.http.close()
        for process in self._processes.values():
            process.kill()
            process.wait()
        self._temporary.cleanup()

    def kubectl(self, *arguments, stdin=None):
        cache = f"--cache-dir={self.directory / 'cache'}"
        return run_program("kubectl", "--kubeconfig", self.kubeconfig, cache, *arguments, stdin=stdin)

    def helm(self, *arguments, values=None):
        env = {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.directory / "cache")}
        if values is None:
            return run_program("helm", *arguments, env=env)
        return run_program("helm", *arguments, "--values", "-", stdin=yaml.safe_dump(values), env=env)

    def apply(self, *objects, namespace=None, dry_run=False):
        flags = [f"--namespace={namespace}"] * bool(namespace) + ["--dry-run=server"] * dry_run
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("apply", "--server-side", "--force-conflicts", *flags, "--filename=-", stdin=listing)

    def get(self, kind, name=None, namespace="default"):
        """One object, or without a name the list of them."""
        found = json.loads(self.kubectl("get", kind, *filter(None, [name]), "-n", namespace, "-o", "json"))
        return found if name else found["items"]

    def create(self, collection, body):
        return self.http.post(collection, json=body).raise_for_status().json()

    def patch(self, path, body):
        return self.http.patch(path, content=json.dumps(body), headers=_MERGE_PATCH).raise_for_status().json()

    def add_namespace(self, name):
        self.create("/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def add_pod(self, name, ip, labels, namespace="default", ready=True, **container):
        """A running pod. It has a node, so a graceful delete leaves it terminating."""
        spec = {"nodeName": "node", "containers": [{"name": "server", "image": "simulated", **container}]}
        self.create(_pods(namespace), {"metadata": {"name": name, "labels": labels}, "spec": spec})
        return self.set_status(name, namespace, ready, phase="Running", podIP=ip, podIPs=[{"ip": ip}])

    def set_status(self, name, namespace="default", ready=True, **fields):
        conditions = [{"type": "Ready", "status": str(ready)}]
        return self.patch(
            f"{_pods(namespace)}/{name}/status", {"status": {"conditions": conditions, **fields}}
        )

    def set_metadata(self, name, namespace="default", **fields):
        return self.patch(f"{_pods(namespace)}/{name}", {"metadata": fields})

    def delete_pod(self, name, namespace="default", grace_seconds=0):
        path = f"{_pods(namespace)}/{name}"
        self.http.delete(path, params={"gracePeriodSeconds": grace_seconds}).raise_for_status()

    def token_for(self, service_account, namespace="default"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        return self.create(path, {"spec": {}})["status"]["token"]

    def kubeconfig_for(self, service_account, namespace="default", address=None):
        """A kubeconfig with just the rights of a ServiceAccount, and its namespace."""
        user = {"token": self.token_for(service_account, namespace)}
        return self.write_kubeconfig(f"{namespace}.{service_account}", user, namespace, address)

    def write_kubeconfig(self, name, user, namespace="default", address=None):
        cluster = {
            "server": f"https://{address or self.address}",
            "certificate-authority": str(self.ca_file),
            "tls-server-name": SERVER_NAME,
        }
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": name, "namespace": namespace}}
            ],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        path = self.directory / f"{name}.kubeconfig"
        path.touch(0o600)
        path.write_text(yaml.safe_dump(content))
        return path

    def _spawn(self, name, command):
        with (self.directory / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.directory / f"{name}.log").read_text()[-3000:]
        try:
            return all(self.http.get(path).is_success for path in ("/readyz", "/api/v1/namespaces/default"))
        except httpx.TransportError:
            return False

    def _crds_are_established(self):
        crds = self.http.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").json()["items"]
        return all(
            any(each["type"] == "Established" and each["status"] == "True" for each in conditions or ())
            for conditions in (crd["status"].get("conditions") for crd in crds)
        )


def _pods(namespace):
    return f"/api/v1/namespaces/{namespace}/pods"
