"""The chart's alert rules and dashboard: under promtool, and in a Prometheus that scraped real traffic."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

from extproc.local.children import free_address
from testkit.kubernetes import CHART, render, run_program
from testkit.pods import Pod, json_reply
from testkit.product import Envoy, Sidecar, chat, pool, processor_of
from testkit.programs import ROOT
from testkit.prometheus import EnvoyStatistics, Prometheus
from testkit.services import Valkey
from testkit.waiting import wait_for

RULE_FILE = CHART / "files/alerts.yaml"
GROUPS = yaml.safe_load(RULE_FILE.read_text())["groups"]
RULES = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())

# Declared, but given a series only by a bug, a full cache or a prefiller.
WITHOUT_SERIES_HERE = (
    "extproc_internal_faults_total",
    "extproc_cache_shortage_turns_total",
    "extproc_prefills_total",
    "extproc_split_decisions_total",
)

STEADY, RISING = "0x60", "0+60x60"
STALLED = "extproc_ledger_stalled_seconds"
ALLOWED, FAILED, TIMEOUTS = (
    f"envoy_http_ext_proc_{name}" for name in ("failure_mode_allowed", "streams_failed", "message_timeouts")
)


def requests(**rates):
    return {f'extproc_requests_total{{model="m",outcome="{key}"}}': f"0+{n}x60" for key, n in rates.items()}


def tokens(**rates):
    series = 'extproc_tokens_total{{model="m",type="input",source="{}"}}'
    return {series.format(source): f"0+{rate}x60" for source, rate in rates.items()}


def lag(prompt):
    series = 'extproc_event_loop_lag_seconds_bucket{{le="{}"}}'
    return {series.format(le): f"0+{n}x60" for le, n in (("0.05", prompt), ("1", 1000), ("+Inf", 1000))}


def ejections(count):
    return {"extproc_endpoint_ejections_total": count, "extproc_endpoint_out": STEADY}


def budget(per, used, size=100, instance="a"):
    labels = f'{{tenant="a",limit="spend",per="{per}",action="refused",instance="{instance}"}}'
    return {f"extproc_limit_used{labels}": f"{used}x60", f"extproc_limit_size{labels}": f"{size}x60"}


def volume(free):
    return {"extproc_database_free_bytes": f"{free}x60", "extproc_database_reserve_bytes": "100x60"}


def replica(instance="a", seen=1, heard=0, up=1):
    values = {"replicas": seen, "peers_in_step": heard, "valkey_up": up}
    return {f'extproc_{name}{{instance="{instance}"}}': f"{value}x60" for name, value in values.items()}


def refused(code):
    return {f'gen_ai_server_request_duration_seconds_count{{error_type="{code}"}}': RISING}


# For each alert, an hour of samples a minute apart at whose end it fires, and one at whose end it does not.
HOURS = {
    "ExtprocRequestsBypassed": ({ALLOWED: "0x58 1 1"}, {ALLOWED: "0 7x58 0"}),
    "ExtprocRequestsFailedClosed": (
        {FAILED: STEADY, TIMEOUTS: RISING, ALLOWED: STEADY},
        {FAILED: RISING, TIMEOUTS: STEADY, ALLOWED: RISING},
    ),
    "ExtprocEnvoyNotScraped": (requests(ok=1), requests(ok=1) | {ALLOWED: STEADY}),
    "ExtprocPicksIgnored": (
        {"extproc_picks_ignored_total": RISING},
        {"extproc_picks_ignored_total": "0x49 30x10"},
    ),
    "ExtprocTrafficUnseen": (
        {"extproc_endpoint_busy_unseen": "0x30 1x29"},
        {"extproc_endpoint_busy_unseen": "0" + " 1 0 0" * 20},
    ),
    "ExtprocBudgetNearlySpent": (
        budget("month", used=80) | budget("month", used=10, instance="behind"),
        budget("month", used=79) | budget("minute", used=100) | budget("day", used=1, size=0),
    ),
    "ExtprocBillingGap": ({"extproc_billing_gaps": "_x40 1x20"}, {"extproc_billing_gaps": "_x55 1x5"}),
    "ExtprocLimitsNotRestored": (
        {"extproc_limits_restoring": "0x55 1x4"},
        {"extproc_limits_restoring": "0x59 1"},
    ),
    "ExtprocServerErrors": (requests(ok=90, server_error=10, rejected=900), requests(ok=99, server_error=1)),
    "ExtprocNoReadyEndpoint": (refused("no_ready_endpoint"), refused("rate_limit_exceeded")),
    "ExtprocEndpointFailing": (ejections("0+1x60"), ejections("0x54 2x5")),
    "ExtprocEndpointTurningAway": (
        {"extproc_endpoint_turned_away_total": RISING},
        {"extproc_endpoint_turned_away_total": "0x57 9x2"},
    ),
    "ExtprocQueueOverflowing": (
        {"extproc_queue_overflows_total": RISING},
        {"extproc_queue_overflows_total": "0x57 9x2"},
    ),
    "ExtprocShortOfCache": (
        {'extproc_cache_shortage_turns_total{pool="a",action="confined"}': "0x39 1+1x20"},
        {'extproc_cache_shortage_turns_total{pool="a",action="confined"}': "0x49 1+1x10"},
    ),
    "ExtprocUsageEstimated": (tokens(reported=80, estimated=20), tokens(reported=95, estimated=5)),
    "ExtprocDown": (
        {
            'extproc_open_requests{namespace="a"}': "0x50 stale",
            'extproc_open_requests{namespace="b"}': STEADY,
        },
        {'extproc_open_requests{instance="a"}': "0x50 stale", 'extproc_open_requests{instance="b"}': STEADY},
    ),
    "ExtprocOverloaded": (lag(prompt=900), lag(prompt=995)),
    "ExtprocSheddingRequests": (
        {"extproc_shed_requests_total": "_x57 1x3"},
        {"extproc_shed_requests_total": "_x20 1x40"},
    ),
    "ExtprocInternalFaults": (
        {"extproc_internal_faults_total": "_x57 1x3"},
        {"extproc_internal_faults_total": "_x20 1x40"},
    ),
    "ExtprocConfigInvalid": ({"extproc_config_valid": "1x50 0x9"}, {"extproc_config_valid": "1x58 0 0"}),
    "ExtprocDiscoveryStale": (
        {"extproc_discovery_staleness_seconds": RISING},
        {"extproc_discovery_staleness_seconds": "59x60"},
    ),
    "ExtprocProviderFailing": (
        {"extproc_provider_failing": "0x50 1x9"},
        {"extproc_provider_failing": "0x58 1 1"},
    ),
    "ExtprocPrefillsFailing": (
        {'extproc_prefills_total{result="no_handle"}': "0+5x60"},
        {'extproc_prefills_total{result="refused"}': "0+5x60"},
    ),
    "ExtprocFallingBack": (
        {'extproc_fallbacks_total{reason="failing"}': "0+5x60"},
        {'extproc_fallbacks_total{reason="waking"}': "0+5x60"},
    ),
    "ExtprocValkeyDown": ({"extproc_valkey_up": "1x50 0x9"}, {"extproc_valkey_up": "1x58 0 0"}),
    "ExtprocPeersUnheard": (replica(seen=2, heard=0), replica(seen=2, heard=1) | replica("b", 2, 0, up=0)),
    "ExtprocReplicasApart": (
        replica(seen=1, heard=0) | replica("b", seen=1, heard=0),
        replica(seen=2, heard=1) | replica("b", seen=2, heard=1) | replica("c", seen=1, heard=0, up=0),
    ),
    "ExtprocDatabaseDown": ({"extproc_database_up": "1x50 0x9"}, {"extproc_database_up": "1x58 0 0"}),
    "ExtprocLedgerLosingUsage": (
        {"extproc_ledger_dropped_requests_total": "0x58 1 1"},
        {"extproc_ledger_dropped_requests_total": "0 5x59"},
    ),
    "ExtprocLedgerStalled": ({STALLED: "0x56 60+60x3"}, {STALLED: "0x58 60 120"}),
    "ExtprocUsageLostAtExit": ({STALLED: "0x50 60 120 stale"}, {STALLED: "0x48 60 120 0 stale"}),
    "ExtprocLedgerGap": ({"extproc_ledger_gaps_total": "0x58 1 1"}, {"extproc_ledger_gaps_total": "0 1x59"}),
    "ExtprocVolumeNearlyFull": (volume(free=140), volume(free=160)),
    "ExtprocLimitsNotShared": (
        {"extproc_ledger_other_writers": "0x20" + " 1 0" * 20},
        {"extproc_ledger_other_writers": "0x44 1x15"},
    ),
}


@pytest.mark.parametrize("fires", [True, False], ids=["trouble", "no trouble"])
def test_each_alert_fires_only_on_trouble(fires, tmp_path):
    def hour(inputs):
        """Alerts share an hour, each with series of its own job, since promtool is slow to start one."""
        series, checks = [], []
        for alert, given in inputs.items():
            for name, values in given.items():
                metric, _, labels = name.rstrip("}").partition("{")
                series.append({"series": f'{metric}{{job="{alert}",{labels}}}', "values": values})
            count = f'count(ALERTS{{alertname="{alert}", alertstate="firing", job=~"{alert}|"}})'
            expected = [{"labels": "{}", "value": 1}] * fires
            checks.append({"expr": count, "eval_time": "60m", "exp_samples": expected})
        return {"interval": "1m", "input_series": series, "promql_expr_test": checks}

    inputs = {alert: HOURS[alert][not fires] for alert in RULES}
    about_absence = {"ExtprocEnvoyNotScraped": inputs.pop("ExtprocEnvoyNotScraped")}
    if fires:
        about_absence["ExtprocDown"] = {}
    other_arms = {
        "ExtprocLedgerStalled": {"extproc_ledger_unwritten_rows": "60000x60" if fires else "40000x60"},
        "ExtprocUsageLostAtExit": {
            STALLED: "0x56 60 120 0 0",
            "process_start_time_seconds": "0x58 3530 3530" if fires else STEADY,
        },
    }
    cases = [hour(inputs), hour(about_absence), hour(other_arms)]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULE_FILE)], "tests": cases}))
    assert "SUCCESS" in run_program("promtool", "test", "rules", tmp_path / "test.yaml")


def test_promtool_accepts_the_rules_and_their_templates():
    assert f"{len(RULES)} rules found" in run_program("promtool", "check", "rules", "--lint-fatal", RULE_FILE)


def test_each_alert_links_to_its_runbook_entry():
    entries = re.findall(r"^### (Extproc\w+)\n\n\w", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert entries == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"


def test_the_chart_ships_both_files_and_keeps_the_statistics_that_they_read():
    monitoring = dict.fromkeys(("prometheusRule", "dashboard", "envoyPodMonitor"), True)
    values = {"gateway": {"name": "eg"}, "pools": [{"name": "a", "selector": "app=a"}]}
    objects = render(values | {"monitoring": monitoring})
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert by_name["PrometheusRule", "llm-extproc"]["spec"] == {"groups": GROUPS}
    assert json.loads(by_name["ConfigMap", "llm-extproc-dashboard"]["data"]["llm-extproc.json"]) == DASHBOARD
    [endpoint] = by_name["PodMonitor", "llm-extproc-envoy"]["spec"]["podMetricsEndpoints"]
    read = set(re.findall(r"envoy_\w+", json.dumps([GROUPS, DASHBOARD])))
    assert ALLOWED in read
    assert all(re.fullmatch(endpoint["metricRelabelings"][0]["regex"], name) for name in read)


def service_monitor():
    """What the Prometheus Operator makes of the chart's ServiceMonitor: its own relabelling, then ours."""
    values = {"gateway": {"name": "eg"}, "pools": [{"name": "a", "selector": "app=a"}]}
    objects = render(values | {"monitoring": {"serviceMonitor": True}, "fullnameOverride": "sidecar"})
    [endpoint] = next(each for each in objects if each["kind"] == "ServiceMonitor")["spec"]["endpoints"]
    its_own = [
        {"targetLabel": "endpoint", "replacement": "admin"},
        {"targetLabel": "job", "replacement": "x"},
    ]
    return [
        {key.replace("Label", "_label"): value for key, value in rule.items()}
        for rule in its_own + endpoint["relabelings"]
    ]


@pytest.fixture(scope="module")
def scraped(run_for_module, tmp_path_factory):
    """Real Envoy, sidecar, Valkey and SQLite over simulated servers, after traffic of every kind."""
    run = run_for_module
    pod = run(Pod())
    fallbacks = [{"model": "m"}, {"provider": "hosted", "model": "closed-to-all"}]
    config = {
        "pools": [pool(pod), {"name": "empty", "endpoints": [], "models": ["absent"], "prefill": {}}],
        "providers": [
            {"name": "hosted", "url": f"https://localhost:{free_address().split(':')[1]}", "apis": ["chat"]}
        ],
        "models": [{"name": "spared", "targets": [{"model": "absent"}], "fallbacks": fallbacks}],
        "prices": [{"model": "m", "input": 1, "output": 2}],
        "tenantDefaults": {
            "limits": [{"requests": 1, "per": "day", "reportOnly": True}, {"requests": 33, "per": "month"}]
        },
        "admission": {"maxRequestsPerEndpoint": 1, "maxQueued": 1, "maxWaitSeconds": 0.2},
    }
    storage = ("--valkey", run(Valkey()).url, "--data-dir", tmp_path_factory.mktemp("data"))
    sidecar = run(Sidecar(config, *storage, env={"KUBECONFIG": "/nonexistent"}))
    gone = SimpleNamespace(config=config, grpc_address=free_address(), api_address=free_address())

    def envoy(behind, fail_open):
        def adjust(manager, _clusters):
            manager["stat_prefix"] = "http-10080"  # as Envoy Gateway names a listener
            processor_of(manager)["failure_mode_allow"] = fail_open

        return run(Envoy([behind], {"default": [pod.address], "empty": []}, adjust))

    envoys = {"healthy": envoy(sidecar, True), "open": envoy(gone, True), "closed": envoy(gone, False)}
    jobs = {name: [run(EnvoyStatistics(each)).address] for name, each in envoys.items()}
    prometheus = run(Prometheus(jobs | {"sidecar": [sidecar.admin_address]}, {"sidecar": service_monitor()}))

    def send(body, through="healthy"):
        return envoys[through].http.post("/v1/chat/completions", json=body).status_code

    for _ in range(2):  # rate() needs a series to rise after its first sample
        pod.script = None
        with ThreadPoolExecutor(6) as senders:
            assert set(senders.map(send, [chat("Hello " * 300, stream=True)] * 12)) == {200}
        assert (send(chat(), "open"), send(chat(), "closed"), send(chat(model="absent"))) == (200, 500, 503)
        pod.script = json_reply({"choices": [{"message": {"content": "No usage here. " * 2000}}]})
        assert send(chat("Hello " * 3000, "spared")) == 200
        pod.script = json_reply({"error": {"message": "A simulated failure."}}, 500)
        assert send(chat()) == 500
        prometheus.wait_for_scrapes()
    sidecar.reload(config | {"pools": [*config["pools"], {"name": "watched", "selector": "app=a"}]})
    wait_for(lambda: prometheus.query("extproc_discovery_staleness_seconds"))
    return prometheus


def test_every_dashboard_query_has_data(scraped):
    def as_grafana_sends(query):
        for name, value in {"__rate_interval": "5m", "__range": "1h"}.items():
            query = query.replace(f"${name}", value)
        return query.replace("$namespace", "llm").replace("$model", ".*").replace("$tenant", "default")

    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    assert panels
    for panel in panels:
        assert panel["targets"], panel["title"]
        for target in panel["targets"]:
            series = scraped.query(as_grafana_sends(target["expr"]))
            assert any(math.isfinite(value) for _, value in series), target["expr"]
            for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
                is_optional = "extproc_limit_used" in target["expr"] and label in ("key", "model")
                assert is_optional or any(label in labels for labels, _ in series), target["expr"]
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert any(label in labels for labels, _ in scraped.query(as_grafana_sends(selector)))


def test_under_a_service_monitor_the_endpoint_label_still_names_the_pod(scraped):
    [(labels, _)] = scraped.query("extproc_endpoint_requests")
    assert (labels["endpoint"].split(":")[0], labels["job"]) == ("127.0.0.1", "sidecar")


def test_every_alert_reads_series_that_exist(scraped):
    for rule in RULES.values():
        scraped.query(rule["expr"])
        selectors = re.findall(r"\b(?:extproc_|envoy_|gen_ai_server_)\w+(?:{.*?})?", rule["expr"])
        assert selectors
        for selector in selectors:
            if (name := selector.partition("{")[0]) in WITHOUT_SERIES_HERE:
                assert name in scraped.http.get("/api/v1/metadata").json()["data"]
            else:
                assert scraped.query(selector), selector


def test_real_faults_meet_their_alerts_conditions_and_no_others(scraped):
    met = {
        (name, labels["job"])
        for name, rule in RULES.items()
        if name not in ("ExtprocOverloaded", "ExtprocVolumeNearlyFull")  # those depend on the machine
        for labels, _ in scraped.query(rule["expr"])
    }
    assert met == {
        ("ExtprocRequestsBypassed", "open"),
        ("ExtprocRequestsFailedClosed", "closed"),
        ("ExtprocBudgetNearlySpent", "sidecar"),
        ("ExtprocBillingGap", "sidecar"),
        ("ExtprocServerErrors", "sidecar"),
        ("ExtprocNoReadyEndpoint", "sidecar"),
        ("ExtprocFallingBack", "sidecar"),
        ("ExtprocQueueOverflowing", "sidecar"),
        ("ExtprocUsageEstimated", "sidecar"),
    }
