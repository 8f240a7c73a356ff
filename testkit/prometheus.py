"""A real Prometheus that scrapes often, so that a few seconds of traffic are enough for rate()."""

import subprocess
import tempfile
from pathlib import Path

import httpx2 as httpx
import yaml
from aiohttp import web

from extproc.local.children import free_address
from testkit.pods import in_background
from testkit.product import client_for
from testkit.programs import program
from testkit.waiting import wait_for


class Prometheus:
    """`jobs` maps a job's name to its targets, in the namespace `llm`, and `relabelling` to its rules."""

    def __init__(self, jobs, relabelling=None):
        self._temporary = tempfile.TemporaryDirectory(prefix="extproc-test-")
        directory, address = Path(self._temporary.name), free_address()
        scrapes = [
            {"job_name": name, "static_configs": [{"targets": targets, "labels": {"namespace": "llm"}}]}
            for name, targets in jobs.items()
        ]
        for scrape in scrapes:
            scrape["relabel_configs"] = (relabelling or {}).get(scrape["job_name"], [])
        settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": scrapes}
        (directory / "prometheus.yml").write_text(yaml.safe_dump(settings))
        flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error")
        self._process = subprocess.Popen(
            [program("prometheus"), *flags, f"--web.listen-address={address}"], cwd=directory
        )
        self.http = client_for(address)

    def query(self, expression):
        """Each series' labels and value."""
        reply = self.http.post("/api/v1/query", data={"query": expression})
        assert reply.is_success, f"{expression}: {reply.text}"
        return [(each["metric"], float(each["value"][1])) for each in reply.json()["data"]["result"]]

    def wait_for_scrapes(self, count=2):
        """Until every target has been scraped this often from now on."""

        def scrapes():
            try:
                ready = self.http.get("/-/ready").is_success
            except httpx.TransportError:
                ready = False
            return [value for _, value in self.query("sum_over_time(up[1h])")] if ready else []

        goal = max(wait_for(scrapes, 60, "the first scrape")) + count
        wait_for(lambda: min(scrapes()) >= goal, 60, "scrapes")

    def close(self):
        self.http.close()
        self._process.kill()
        self._process.wait()
        self._temporary.cleanup()


class EnvoyStatistics:
    """Serves an Envoy's /stats/prometheus on a port, as Envoy Gateway's `metrics` listener does."""

    def __init__(self, envoy):
        async def statistics(_request):
            return web.Response(text=await envoy._envoy.admin("GET", "/stats/prometheus?filter=ext_proc"))

        app = web.Application()
        app.add_routes([web.get("/metrics", statistics)])
        self._runner = web.AppRunner(app)
        in_background(self._runner.setup())
        in_background(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.address = f"127.0.0.1:{self._runner.addresses[0][1]}"

    def close(self):
        in_background(self._runner.cleanup())
