"""An Envoy that falls silent without closing its connections, as one on a lost node does."""

import asyncio
import time
from contextlib import closing

import psutil

from bench.soak.checks import Checks
from testkit.pods import Pod
from testkit.product import Envoy, Sidecar, chat, pool

MAX_SECONDS = 100


def _run(checks: Checks) -> None:
    with (
        closing(Pod(token_seconds=0.5)) as pod,
        closing(Sidecar({"pools": [pool(pod)]})) as sidecar,
        closing(Envoy([sidecar], {"default": [pod.address]})) as envoy,
        envoy.http.stream("POST", "/v1/chat/completions", json=chat(stream=True, max_tokens=1000)) as reply,
    ):
        events = reply.iter_bytes()
        next(events)
        psutil.Process(envoy.process.pid).suspend()
        frozen_at = time.monotonic()
        checks.expect(sidecar.metric("extproc_open_requests") == 1, "a stream was open as Envoy froze")
        while sidecar.metric("extproc_open_requests") and time.monotonic() - frozen_at < 2 * MAX_SECONDS:
            time.sleep(1)
        seconds = time.monotonic() - frozen_at
        checks.expect(seconds < MAX_SECONDS, f"it settled {seconds:.0f} s later")


async def run(checks: Checks) -> None:
    await asyncio.to_thread(_run, checks)
