"""The commands as a user meets them, installed copies included."""

import hashlib
import re
import shlex
import socket
import subprocess

import httpx2 as httpx
import pytest

from testkit.pods import Pod
from testkit.product import ANY_PORT, EXTPROC, Sidecar, Up, chat, require_envoy
from testkit.programs import ROOT, missing, program
from testkit.waiting import wait_for


def extproc(*arguments):
    return subprocess.run([*EXTPROC, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def test_the_demo_shows_what_it_says_and_keeps_its_data(tmp_path):
    require_envoy()
    curl, out = program("curl"), tmp_path / "out"
    with out.open("w") as file:
        flags = ("--listen", ANY_PORT, "--admin-listen", ANY_PORT, "--data-dir", tmp_path / "data")
        demo = subprocess.Popen([*EXTPROC, "demo", *flags], stdout=file)
    try:
        line = wait_for(lambda: re.search(r"curl (.*)\n", out.read_text()), 90)[1]
        assert re.search(r"simulated-large\W+[1-9]", out.read_text())
        assert subprocess.check_output([curl, "-s", "--noproxy", "*", *shlex.split(line)]).endswith(
            b"[DONE]\n\n"
        )
        with httpx.Client(base_url=re.search(r"Console: (.*)", out.read_text())[1], trust_env=False) as admin:
            wait_for(lambda: any(pool["sick"] for pool in admin.get("/console/summary").json()["pools"]))
            wait_for(lambda: re.search(r"extproc_fallbacks_total{.*} [1-9]", admin.get("/metrics").text))
            wait_for(lambda: admin.get("/console/tenants/trial").json()["limits"][0]["used"])
    finally:
        demo.terminate()
    assert demo.wait(60) == 0
    assert "simulated-large" in extproc("usage", "--data-dir", tmp_path / "data").stdout


def test_what_a_user_can_put_right_is_one_line(tmp_path):
    require_envoy()
    (tmp_path / "bad.yaml").write_text("pools:\n  - nam: a\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        for arguments, cause in [
            (["up"], "--endpoint"),
            (["up", "--endpoint", "nonsense"], "`nonsense` is not HOST:PORT"),
            (["up", "--endpoint", busy, "--listen", busy], f"cannot listen on {busy}"),
            (["serve", "--admin-listen", busy], f"cannot listen on {busy}"),
            (["serve", "--config", tmp_path / "absent.yaml"], "No such file"),
            (["check", tmp_path / "bad.yaml"], "line 2: pools[0].nam: unknown key"),
        ]:
            result = extproc(*arguments)
            assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (1, 1, True), (
                result
            )


def test_a_flag_beats_a_variable_which_beats_the_file(run):
    file, variable = {"adminToken": "file"}, {"EXTPROC_ADMIN_TOKEN": "variable"}
    sidecars = {
        "file": run(Sidecar(file, wait=False)),
        "variable": run(Sidecar(file, env=variable, wait=False)),
        "flag": run(Sidecar(file, "--admin-token", "flag", env=variable, wait=False)),
    }
    for winner, sidecar in sidecars.items():
        sidecar.wait_until_ready()
        statuses = {
            token: sidecar.admin.get("/nothing", headers={"authorization": f"Bearer {token}"})
            for token in sidecars
        }
        assert [token for token, reply in statuses.items() if reply.status_code != 401] == [winner]
        assert sidecar.admin.get("/readyz").status_code == 200


def test_without_a_token_the_admin_routes_answer_only_loopback_callers(run):
    admin = run(Sidecar()).admin
    assert admin.get("/nothing").status_code == 404
    for foreign in ({"host": "example.com"}, {"origin": "http://example.com"}):
        assert admin.get("/nothing", headers=foreign).status_code == 403
        assert admin.get("/metrics", headers=foreign).status_code == 200


def test_key_prints_a_key_and_its_hash():
    key, digest = re.fullmatch(r"key: +(\S+)\nhash: sha256:(\S+)\n", extproc("key").stdout).groups()
    assert hashlib.sha256(key.encode()).hexdigest() == digest


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_and_meters(run, tmp_path, source):
    own_uv = ROOT / ".tools/uv/bin/uv"
    uv = own_uv if own_uv.exists() else program("uv")
    if source == "wheel":
        subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        location = next(tmp_path.glob("*.whl")).as_uri()
    elif (ROOT / ".git").exists():
        location = f"git+{ROOT.as_uri()}"
    else:
        missing("this is not a git checkout")
    subprocess.run([uv, "venv", "--quiet", "--python", EXTPROC[0], "venv"], check=True, cwd=tmp_path)
    install = [uv, "pip", "install", "--quiet", "--python", "venv", f"llm-extproc[envoy] @ {location}"]
    subprocess.run(install, check=True, cwd=tmp_path)

    flags = ["--endpoint", run(Pod()).address, "--data-dir", tmp_path / "data"]
    gateway = run(Up({}, *flags, command=[tmp_path / "venv/bin/extproc"], env={"PATH": "/usr/bin:/bin"}))
    gateway.settled(gateway.http.post("/v1/chat/completions", json=chat(stream=True, max_tokens=9)))
    assert gateway.metric("extproc_tokens_total", type="output", source="reported") == 9


def test_check_warns_of_a_misspelt_engine_control(tmp_path):
    (tmp_path / "config.yaml").write_text("requests: {allowEngineFields: [lora-path, rid, x-override-rid]}")
    warnings = extproc("check", tmp_path / "config.yaml").stderr.splitlines()
    assert warnings == ["warning: requests.allowEngineFields: lora-path is not an engine control's name"]


def test_check_warns_of_a_tenant_that_nobody_can_be(tmp_path):
    (tmp_path / "config.yaml").write_text("tenants: [{name: acme, priority: 1}, {name: default}]")
    result = extproc("check", tmp_path / "config.yaml")
    assert (result.returncode, "no request can come from acme:" in result.stderr) == (0, True)


def test_up_without_a_data_dir_has_batches_and_says_that_they_will_not_last(run):
    gateway = run(Up({}, "--endpoint", run(Pod()).address))
    assert gateway.http.get("/v1/batches").json()["data"] == []
    assert wait_for(lambda: "only until exit" in gateway.output())
