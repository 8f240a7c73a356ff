"""A real llama.cpp server running SmolLM2-135M-Instruct."""

import os
import re
import subprocess
from contextlib import suppress

import httpx2 as httpx

from extproc.local.children import free_address
from testkit.product import client_for
from testkit.programs import ROOT, missing, program
from testkit.waiting import wait_for

MODEL = "smollm2"
SLOTS = 2


def model_file():
    path = ROOT / ".tools/smollm2-135m-instruct.gguf"
    if not path.exists():
        from testkit.gguf_model import REPOSITORY, convert

        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        try:
            convert(draft)
        except (OSError, httpx.HTTPError) as error:
            missing(f"cannot download {REPOSITORY}: {error}")
        draft.replace(path)
    return path


class LlamaServer:
    """`LlamaServer("--embeddings", "--pooling", "mean")` serves embeddings."""

    def __init__(self, *options):
        command = [program("llama-server"), "--model", model_file(), "--alias", MODEL, "--metrics"]
        self.address = free_address()
        command += ["--host", "127.0.0.1", "--port", self.address.split(":")[1]]
        command += ["--ctx-size", "2048", "--parallel", str(SLOTS), "--threads", "1", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.http = client_for(self.address)
        wait_for(self._is_ready, 120, "llama.cpp to load its model")

    def tokens_predicted(self):
        """For requests that ran to their end."""
        return self.metric("tokens_predicted_total")

    def metric(self, name):
        return int(re.search(rf"^llamacpp:{name} (\d+)", self.http.get("/metrics").text, re.M)[1])

    def close(self):
        self.http.close()
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        assert self.process.poll() is None, "llama.cpp exited"
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
