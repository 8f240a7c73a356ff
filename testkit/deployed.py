"""Does a kubelet's job for the chart's pods, and lets a test cut their way to the API server."""

import asyncio
import base64
import re
from contextlib import suppress

import yaml

from extproc.domain.address import split_address
from testkit.pods import in_background
from testkit.product import ANY_PORT, Sidecar


def environment_of(cluster, container, namespace):
    values = {}
    for variable in container["env"]:
        if source := variable.get("valueFrom", {}).get("secretKeyRef"):
            stored = cluster.get("secret", source["name"], namespace).get("data", {})
            if source["key"] in stored or not source.get("optional"):
                values[variable["name"]] = base64.b64decode(stored[source["key"]]).decode()
        else:
            values[variable["name"]] = expand(variable["value"], values)
    return values


def expand(text, environment):
    return re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], text)


class Deployed(Sidecar):
    """The sidecar with its Deployment's arguments, variables, ConfigMap and ServiceAccount.

    It listens on free loopback ports. `local` maps other text, such as a mount path, to what stands for it.
    `pod` is a spec to run in place of the Deployment's.
    """

    def __init__(
        self, cluster, namespace, name="llm-extproc", api_address=None, local=None, pod=None, **options
    ):
        config = cluster.get("configmap", name, namespace)["data"]["config.yaml"]
        pod = pod or cluster.get("deployment", name, namespace)["spec"]["template"]["spec"]
        container = pod["containers"][0]

        def localise(text):
            for inside, here in (local or {}).items():
                text = text.replace(inside, str(here))
            return re.sub(r"\[::\]:\d+", ANY_PORT, text)

        self.command = [localise(argument) for argument in container["args"]]
        self.env = {
            key: localise(text) for key, text in environment_of(cluster, container, namespace).items()
        }
        kubeconfig = cluster.kubeconfig_for(pod["serviceAccountName"], namespace, api_address)
        super().__init__(config, env=self.env | {"KUBECONFIG": str(kubeconfig)}, **options)

    def write_config(self, text):
        self.config = yaml.safe_load(text)
        draft = self.directory / "config.new"
        draft.write_text(text)
        draft.replace(self.config_file)

    def close(self):
        self.process.kill()  # a stop would wait out the chart's drain delay
        super().close()


class Relay:
    """Passes TCP connections on to an address, except while cut."""

    def __init__(self, target):
        self._target = split_address(target)
        self._writers = set()
        self._is_cut = False
        self._server = in_background(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def cut(self):
        self._is_cut = True
        in_background(self._drop_connections())

    def mend(self):
        self._is_cut = False

    def close(self):
        self.cut()
        self._server.get_loop().call_soon_threadsafe(self._server.close)

    async def _drop_connections(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, reader, writer):
        with suppress(OSError):
            if not self._is_cut:
                far_reader, far_writer = await asyncio.open_connection(*self._target)
                self._writers |= {writer, far_writer}
                await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        writer.close()


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()
