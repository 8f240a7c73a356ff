"""A real vLLM: the one at TEST_VLLM_ADDRESS, or else a CPU build serving SmolLM2-135M-Instruct."""

import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2 as httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from extproc.local.children import free_address
from testkit.product import client_for
from testkit.programs import ROOT
from testkit.waiting import wait_for

COMMAND = Path(os.environ.get("TEST_VLLM_PREFIX", ROOT / ".tools/vllm")) / "bin/vllm"
MAX_RUNNING = 4  # few, so that a test can make a queue
START_SECONDS = 900
LEASE_SECONDS = 18  # a pair's kv_lease_duration, which tests have to outwait
KV_ROLES = {"prefiller": "kv_producer", "decoder": "kv_consumer"}


class VllmServer:
    """Nothing else may use it meanwhile, since tests compare its counters with ours."""

    def __init__(self, role=None):
        """A "prefiller" or "decoder" is half of a pair, with a variable of that name for its address."""
        self.address = os.environ.get(f"TEST_VLLM_{(role or 'address').upper()}", "")
        self._process = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        if not self.address:
            self.address = free_address()
            port = self.address.split(":")[1]
            command = [ROOT / "scripts/serve-vllm", port, "--max-num-seqs", str(MAX_RUNNING)]
            if role:
                command = [
                    ROOT / "scripts/serve-vllm-half",
                    port,
                    KV_ROLES[role],
                    free_address().split(":")[1],
                    str(LEASE_SECONDS),
                ]
            self._process = subprocess.Popen(
                command, stdout=self._log, stderr=self._log, start_new_session=True
            )
        self.http = client_for(self.address)
        try:
            wait_for(self._is_ready, START_SECONDS if self._process else 5, f"vLLM at {self.address}")
        except BaseException:
            self.close()
            raise
        self.model = self.http.get("/v1/models").json()["data"][0]["id"]

    def tokens_used(self):
        """The prompt and output tokens of all requests so far, once none is running."""
        wait_for(lambda: not any(self._read("vllm:num_requests_running", "vllm:num_requests_waiting")), 120)
        return self._read("vllm:prompt_tokens_total", "vllm:generation_tokens_total")

    def waiting(self):
        return self._read("vllm:num_requests_waiting")[0]

    def metric(self, name, labels):
        return sum(each.value for each in self._samples(name) if each.labels.items() >= labels.items())

    @contextmanager
    def engine_stalled(self):
        """Its HTTP server goes on taking requests."""
        if self._process is None:
            pytest.skip("only a vLLM that the tests started can be stalled")
        os.killpg(self._process.pid, signal.SIGSTOP)
        self._process.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def close(self):
        self.http.close()
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # its engine is a process of its own
            self._process.wait()
        self._log.close()

    def _read(self, *names):
        samples = self._samples(*names)
        return [int(sum(sample.value for sample in samples if sample.name == name)) for name in names]

    def _samples(self, *names):
        lines = [line for line in self.http.get("/metrics").text.splitlines() if line.startswith(names)]
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples if sample.name in names]

    def _is_ready(self):
        if self._process and self._process.poll() is not None:
            self._log.seek(0)
            raise AssertionError(f"vLLM exited:\n{self._log.read().decode(errors='replace')[-4000:]}")
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
