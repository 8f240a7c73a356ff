"""Runs the real commands as processes, and a real Envoy that a test may set up differently."""

import json
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2 as httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from extproc.config import parse_config
from extproc.local import bootstrap
from extproc.local.children import free_address
from extproc.local.envoy import LocalEnvoy, find_envoy
from testkit.pods import in_background
from testkit.programs import missing
from testkit.waiting import wait_for

EXTPROC = (sys.executable, "-m", "extproc")
ANY_PORT = "127.0.0.1:0"
# For clients of plain HTTP, each of which would otherwise be slow to load the system's certificates.
TRUST_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def pool(*pods, name="default", **settings):
    return {"name": name, "endpoints": [pod.address for pod in pods], **settings}


def chat(content="Hello", model="m", **fields):
    return {"model": model, "messages": [{"role": "user", "content": content}], **fields}


def token_prompt(**fields):
    """A completion of nine token ids, whose size needs no estimating."""
    return {"model": "m", "prompt": list(range(9)), **fields}


def client_for(address, **options):
    return httpx.Client(
        base_url=f"http://{address}", timeout=60, trust_env=False, verify=TRUST_NOBODY, **options
    )


def require_envoy():
    try:
        find_envoy()
    except OSError as error:
        missing(str(error))


class Sidecar:
    """`extproc serve`. `config` is the file's content, as a dict."""

    command = ("serve", "--grpc-listen", ANY_PORT, "--api-listen", ANY_PORT)

    def __init__(self, config=None, *flags, env=None, command=EXTPROC, wait=True):
        self._temporary = tempfile.TemporaryDirectory(prefix="extproc-test-")
        self.directory = Path(self._temporary.name)
        self.config_file = self.directory / "config.yaml"
        self._is_current = command == EXTPROC
        self.write_config(config or {})
        self._clients = []
        self._lines, self._read_to = [], 0
        arguments = [*self.command, "--admin-listen", ANY_PORT, "--config", str(self.config_file), *flags]
        with (self.directory / "out").open("wb") as out, (self.directory / "err").open("wb") as err:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdout=out,
                stderr=err,
                env=os.environ | (env or {}),
                cwd=self.directory,
            )
        try:
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, f"extproc exited:\n{self.output()}"
            return self.logs("ready")

        line = wait_for(ready, 90, self.output)[0]
        self.grpc_address, self.api_address, self.admin_address = line["grpc"], line["api"], line["admin"]
        self.admin = self._client(self.admin_address)

    def write_config(self, config):
        self.config = config
        draft = self.directory / "config.new"
        draft.write_text(yaml.safe_dump(config | self._transport_under_test(config)))
        draft.replace(self.config_file)

    def reload(self, config):
        before = len(self.logs("config reloaded"))
        self.write_config(config)
        wait_for(lambda: len(self.logs("config reloaded")) > before, what=self.output)

    def output(self):
        return "".join((self.directory / name).read_text(errors="replace") for name in ("out", "err"))

    def logs(self, event=None):
        with (self.directory / "out").open("rb") as out:
            out.seek(self._read_to)
            whole, newline, _ = out.read().rpartition(b"\n")
        self._read_to += len(whole + newline)
        self._lines += [json.loads(line) for line in whole.split(b"\n") if line]
        return [line for line in self._lines if event in (None, line["event"])]

    def settled(self, response):
        """The log line of the request that this response answered."""
        request_id = response.headers["x-request-id"]
        lines = wait_for(lambda: [line for line in self.logs("request") if line["request_id"] == request_id])
        assert len(lines) == 1
        return lines[0]

    def samples(self, name, **labels):
        # Parsing the whole page would take most of the time of a test that polls.
        lines = [line for line in self.admin.get("/metrics").text.split("\n") if line.startswith(name)]
        families = text_string_to_metric_families("\n".join(lines))
        samples = (sample for family in families for sample in family.samples)
        return [
            sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(sample.value for sample in self.samples(name, **labels))

    def wait_until_idle(self):
        wait_for(lambda: self.metric("extproc_open_requests") == 0, what="open requests to settle")

    def stop(self, how=signal.SIGTERM, timeout=30):
        """Gives the exit status."""
        self.process.send_signal(how)
        return self.process.wait(timeout)

    def close(self):
        for client in self._clients:
            client.close()
        for how in (signal.SIGTERM, signal.SIGTERM, signal.SIGKILL):
            try:
                self.stop(how, timeout=3)
                break
            except subprocess.TimeoutExpired:
                continue
        self._temporary.cleanup()

    def _transport_under_test(self, config):
        """TEST_GRPC_TRANSPORT moves every sidecar whose config names none, but for an earlier release's."""
        name = os.environ.get("TEST_GRPC_TRANSPORT")
        return {"grpc": {"transport": name} | config.get("grpc", {})} if name and self._is_current else {}

    def _client(self, address):
        self._clients.append(client_for(address))
        return self._clients[-1]


class Up(Sidecar):
    """`extproc up`: the sidecar behind its own real Envoy. `http` is a client of that Envoy."""

    command = ("up", "--listen", ANY_PORT)

    def __init__(self, *arguments, **options):
        require_envoy()
        super().__init__(*arguments, **options)

    def wait_until_ready(self):
        super().wait_until_ready()
        self.address = wait_for(lambda: re.search(r"Gateway: http://([^/]+)\S*/v1", self.output()))[1]
        self.url = f"http://{self.address}"
        self.http = self._client(self.address)


class Envoy:
    """A real Envoy in front of running sidecars. `adjust(connection_manager, clusters)` edits its set-up."""

    def __init__(self, sidecars, pools, adjust=None):
        require_envoy()
        self._temporary = tempfile.TemporaryDirectory(prefix="extproc-test-")
        self._envoy = LocalEnvoy(Path(self._temporary.name))
        self.address = free_address()
        self.url = f"http://{self.address}"
        self.configure(sidecars, pools, adjust)
        self.process = self._envoy.start().process
        self.http = client_for(self.address)
        wait_for(lambda: in_background(self._envoy.is_serving()), what="Envoy to serve")

    def configure(self, sidecars, pools, adjust=None):
        """`pools` maps a pool's name to its addresses."""
        named = {**sidecars[0].config, "pools": [{"name": name, "endpoints": []} for name in pools]}
        config = parse_config(yaml.safe_dump(named).encode())
        grpc, api = [each.grpc_address for each in sidecars], [each.api_address for each in sidecars]
        listener = bootstrap.listener(config, self.address, self._envoy.directory)
        clusters = bootstrap.clusters(config, pools, grpc, api, config.tls.enabled)
        manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
        manager["route_config"] = bootstrap.route_table(config)  # there for `adjust` alone
        if adjust:
            adjust(manager, clusters)
        self._envoy.configure(listener, manager.pop("route_config"), clusters)

    def admin(self, path):
        return in_background(self._envoy.admin("GET", path))

    def close(self):
        self.http.close()
        self.process.kill()
        self.process.wait()
        self._temporary.cleanup()


def processor_of(manager):
    """The ext_proc filter's settings, for an `adjust` function."""
    return next(
        each["typed_config"] for each in manager["http_filters"] if each["name"] == bootstrap.EXT_PROC
    )


def in_full_duplex(manager):
    """Sets the ext_proc filter up as an InferencePool's gateway does, and gives its settings."""
    processor = processor_of(manager)
    for direction in ("request", "response"):
        processor["processing_mode"] |= {
            f"{direction}_body_mode": "FULL_DUPLEX_STREAMED",
            f"{direction}_trailer_mode": "SEND",
        }
    processor["failure_mode_allow"] = False
    del processor["response_attributes"]
    return processor
