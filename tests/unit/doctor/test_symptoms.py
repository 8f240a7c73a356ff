"""What doctor makes of a sidecar's metrics, and of the API server's proxy to its pods."""

import re

import pytest

from extproc.doctor import running, symptoms
from extproc.doctor.objects import Installation
from extproc.fleet.kubernetes_api import KubernetesError
from testkit.programs import ROOT

WELL = {
    "open_requests": 0,
    "requests_total": 5000,
    'tokens_total{type="input",source="reported"}': 9_500_000,
    'tokens_total{type="input",source="estimated"}': 500_000,
    "config_valid": 1,
    "database_up": 1,
    "database_free_bytes": 160,
    "database_reserve_bytes": 100,
    "ledger_stalled_seconds": 5,
    "valkey_up": 1,
    "replicas": 2,
    "peers_in_step": 1,
    "picks_ignored_total": 40,
    'discovery_staleness_seconds{pool="a"}': 59,
    'endpoint_busy_unseen{pool="a"}': 0,
}


def page(changes=None):
    return "".join(f"extproc_{name} {value}\n" for name, value in (WELL | (changes or {})).items())


def pod(name, is_ready=True, **metadata):
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "llm", **metadata},
        "spec": {"containers": [{"ports": [{"name": "admin", "containerPort": 9191}]}]},
        "status": {"conditions": [{"type": "Ready", "status": str(is_ready)}]},
    }


class SimulatedProxy:
    """Gives each pod's pages in turn, and then the last one again."""

    def __init__(self, **pages):
        self.paths = []
        self._pages = pages

    async def get(self, path, **_query):
        self.paths.append(path)
        pages = self._pages[re.search(r"pods/(\w+):", path)[1]]
        answer = pages.pop(0) if len(pages) > 1 else pages[0]
        if isinstance(answer, Exception):
            raise answer
        return answer.encode()


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(symptoms, "SECOND_LOOK_SECONDS", 0)


@pytest.mark.parametrize(
    ("changes", "alert"),
    [
        ({"database_up": 0, "ledger_stalled_seconds": 99}, "DatabaseDown"),
        ({"ledger_stalled_seconds": 61}, "LedgerStalled"),
        ({"ledger_unwritten_rows": 50_001}, "LedgerStalled"),
        ({"ledger_dropped_requests_total": 1}, "LedgerLosingUsage"),
        ({"ledger_gaps_total": 1}, "LedgerGap"),
        ({"database_free_bytes": 140}, "VolumeNearlyFull"),
        ({'internal_faults_total{stage="stream"}': 1}, "InternalFaults"),
        ({'tokens_total{type="input",source="estimated"}': 2_000_000}, "UsageEstimated"),
        ({'billing_gaps{subject="m"}': 1}, "BillingGap"),
        ({"valkey_up": 0, "peers_in_step": 0}, "ValkeyDown"),
        ({"peers_in_step": 0}, "PeersUnheard"),
        ({"replicas": 1, "peers_in_step": 0}, "ReplicasApart"),
        ({"ledger_other_writers": 1}, "LimitsNotShared"),
        ({"picks_ignored_total": 51}, "PicksIgnored"),
        ({'endpoint_busy_unseen{pool="a"}': 1}, "TrafficUnseen"),
        ({"config_valid": 0}, "ConfigInvalid"),
        ({"limits_restoring": 1}, "LimitsNotRestored"),
        ({'discovery_staleness_seconds{pool="a"}': 181}, "DiscoveryStale"),
    ],
)
def test_each_fault_is_one_finding_that_names_a_shipped_alert(changes, alert):
    [finding] = symptoms.symptoms("a", symptoms.Metrics(page(changes)), ready_replicas=2)
    assert f"Extproc{alert} " in finding.fix
    assert f"alert: Extproc{alert}\n" in (ROOT / "deploy/helm/llm-extproc/files/alerts.yaml").read_text()


def test_a_part_that_is_not_in_use_is_no_fault():
    assert not list(symptoms.symptoms("a", symptoms.Metrics("extproc_open_requests 0\n")))


async def test_each_ready_replica_is_asked_and_a_passing_fault_is_forgiven():
    unheard = page({"peers_in_step": 0})
    proxy = SimulatedProxy(joining=[unheard, page()], deaf=[unheard])
    pods = [pod("joining"), pod("deaf"), pod("starting", False), pod("leaving", deletionTimestamp="now")]
    findings = await running.ask_sidecars(proxy, Installation({}, replicas=pods))
    assert [each[:2] for each in findings] == [("ok", "Pod llm/joining"), ("problem", "Pod llm/deaf")]
    assert proxy.paths[0] == "/api/v1/namespaces/llm/pods/joining:9191/proxy/metrics"


@pytest.mark.parametrize("answer", [KubernetesError("RBAC", 403), "<html>", "other_metric 1\n"])
async def test_a_replica_that_cannot_be_asked_is_not_called_well(answer):
    [finding] = await running.ask_sidecars(SimulatedProxy(a=[answer]), Installation({}, replicas=[pod("a")]))
    assert finding.verdict == "not checked"


async def test_an_envoy_that_has_bypassed_the_sidecar_is_found():
    series = 'envoy_http_ext_proc_failure_mode_allowed{{listener="a"}} {}\n'
    proxy = SimulatedProxy(clean=[series.format(0)], leaky=[series.format(1200)])
    [finding] = await running.ask_envoys(proxy, [pod("clean"), pod("leaky")])
    assert finding.subject == "Pod llm/leaky"
    assert "1,200 requests" in finding.text
