"""Faults of the Kubernetes API that a real server will not produce on demand, from a scripted one."""

import asyncio
import datetime
import ipaddress
import json
import ssl

import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.config import LiveConfig, parse_config
from extproc.fleet import kubernetes_api, watch
from extproc.fleet.discovery import Discovery
from extproc.fleet.kubernetes_api import KubernetesError, connect
from extproc.fleet.registry import Fleet

END = "end"


def pod(number, version="1", name=None, **status):
    ready = {
        "phase": "Running",
        "podIP": f"127.0.0.{number}",
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    metadata = {"uid": f"uid-{number}", "name": name or f"pod-{number}", "resourceVersion": version}
    return {"metadata": metadata, "status": {key: value for key, value in (ready | status).items() if value}}


def write_old_certificates(folder):
    """A CA without key identifiers, as old clusters have, and a certificate for 127.0.0.1 under it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    day, pem = datetime.timedelta(days=1), serialization.Encoding.PEM
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    for name, extension in (("ca", x509.BasicConstraints(True, None)), ("server", loopback)):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=True).sign(key, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.key").write_bytes(private)


class ScriptedApi:
    """Lists `pods`. A watch sends what is put in `events`, and otherwise stays silent for ever."""

    def __init__(self):
        self.pods, self.version, self.token = [pod(2), pod(3)], "10", "first"
        self.events = asyncio.Queue()
        self.refuse_watch_with = []
        self.lists, self.watched_from = 0, []

    async def handle(self, request):
        assert request.match_info["namespace"] == "mounted"
        if request.headers["authorization"] != f"Bearer {self.token}":
            return web.json_response({"message": "Unauthorized"}, status=401)
        if "watch" not in request.query:
            start = int(request.query.get("continue", 0))
            end = start + int(request.query["limit"])
            self.lists += start == 0
            metadata = {"resourceVersion": self.version, "continue": str(end) if end < len(self.pods) else ""}
            return web.json_response({"metadata": metadata, "items": self.pods[start:end]})
        if self.refuse_watch_with:
            return web.Response(status=self.refuse_watch_with.pop(), text="not JSON")
        self.watched_from.append(request.query["resourceVersion"])
        response = web.StreamResponse()
        await response.prepare(request)
        while (event := await self.events.get()) != END:
            await response.write(event)
        return response

    def send(self, kind, content):
        self.events.put_nowait(json.dumps({"type": kind, "object": content}).encode() + b"\n")


@pytest.fixture
async def api(tmp_path, monkeypatch):
    """The scripted server, and the files and variables that a pod would have for it."""
    scripted, app = ScriptedApi(), web.Application()
    app.router.add_get("/api/v1/namespaces/{namespace}/pods", scripted.handle)
    write_old_certificates(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    (tmp_path / "namespace").write_text("mounted")
    (tmp_path / "token").write_text("first\n")
    monkeypatch.setattr(kubernetes_api, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(watch, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(runner.addresses[0][1]))
    yield scripted
    await runner.cleanup()


class Following:
    def __init__(self):
        config = parse_config(b"{pools: [{name: p, selector: a=b}], kubernetes: {strictCertificates: false}}")
        self.fleet = Fleet()
        self.discovery = Discovery(LiveConfig(config), self.fleet)
        self.task = asyncio.create_task(self.discovery.run())

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                assert not self.task.done(), self.task.exception()
                await asyncio.sleep(0.01)

    async def until_pods(self, *numbers):
        wanted = {f"127.0.0.{number}:8000" for number in numbers}
        await self.until(lambda: {endpoint.address for endpoint in self.fleet.endpoints} == wanted)


@pytest.fixture
async def following(api):
    started = Following()
    await started.until_pods(2, 3)
    await started.until(lambda: api.watched_from)
    yield started
    started.task.cancel()
    await asyncio.gather(started.task, return_exceptions=True)


@pytest.mark.parametrize("fault", ["410 event", "410 status", "502 from a proxy", "cut line"])
async def test_after_a_fault_a_new_list_replaces_the_whole_set(api, following, fault):
    api.pods, api.version = [pod(2), pod(4)], "20"
    if fault == "410 event":
        api.send("ERROR", {"kind": "Status", "code": 410, "message": "too old resource version"})
    elif fault == "cut line":
        api.events.put_nowait(b'{"type": "DELETED", "obj')
        api.events.put_nowait(END)
    else:
        api.refuse_watch_with.append(int(fault[:3]))
        api.events.put_nowait(END)
    await following.until_pods(2, 4)
    await following.until(lambda: api.watched_from == ["10", "20"])


async def test_a_bookmark_only_moves_the_version_from_which_the_next_watch_resumes(api, following):
    before = following.fleet.endpoints
    api.send("BOOKMARK", {"metadata": {"resourceVersion": "15"}})
    api.events.put_nowait(END)
    await following.until(lambda: api.watched_from == ["10", "15"])
    assert (api.lists, following.fleet.endpoints) == (1, before)


async def test_a_half_open_watch_is_given_up(api, following, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", (0, 0))
    monkeypatch.setattr(watch, "WATCH_MARGIN_SECONDS", 0.2)
    api.pods = [pod(2)]
    api.events.put_nowait(END)
    await following.until_pods(2)


async def test_an_evicted_pod_that_lost_its_address_is_dropped(api, following):
    api.send("MODIFIED", pod(3, "11", podIP=None))
    await following.until_pods(2)
    api.send("MODIFIED", pod(2, "12", phase="Failed"))
    await following.until_pods()


async def test_a_late_delete_spares_the_replacement_of_the_same_name(api, following):
    api.send("ADDED", pod(4, "11", name="pod-3"))
    api.send("DELETED", pod(3, "12"))
    await following.until_pods(2, 4)


async def test_long_lists_and_large_objects_are_read_whole(api, following):
    api.pods = [pod(number) for number in range(2, 252)]
    api.send("ERROR", {"code": 410})
    await following.until_pods(*range(2, 252))
    api.send("ADDED", pod(252, "11", message="x" * 1_500_000))
    await following.until_pods(*range(2, 253))
    assert api.lists == 2


async def test_staleness_grows_while_the_token_is_refused_and_a_rotated_one_ends_it(api, following, tmp_path):
    api.token, api.pods = "second", [pod(2)]
    api.events.put_nowait(END)
    await following.until(lambda: following.discovery.staleness()["p"] > 0.5)
    await following.until_pods(2, 3)
    rotated_at = asyncio.get_running_loop().time()
    (tmp_path / "token").write_text("second")
    await following.until_pods(2)
    assert following.discovery.staleness()["p"] < asyncio.get_running_loop().time() - rotated_at


async def test_only_the_strict_certificate_checks_can_be_relaxed(api, tmp_path, monkeypatch):
    create = ssl.create_default_context

    def as_from_python_3_13(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    async def list_pods(strict):
        async with connect(strict) as client:
            return json.loads(await client.get("/api/v1/namespaces/mounted/pods", limit=5))["items"]

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    with pytest.raises(KubernetesError, match="strictCertificates: false"):
        await list_pods(strict=True)
    assert await list_pods(strict=False) == api.pods
    write_old_certificates(tmp_path)  # now another CA than the server's
    with pytest.raises(KubernetesError, match=r"certificate .* was refused"):
        await list_pods(strict=False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No Kubernetes credentials"),
        ("users: [{token: hunter2", "not valid YAML"),
        ("", "Cannot use the kubeconfig"),
        ("clusters: []", "current-context"),
    ],
)
async def test_an_unusable_kubeconfig_is_named_as_the_reason_for_not_being_ready(
    tmp_path, monkeypatch, content, cause
):
    if content is not None:
        (tmp_path / "config").write_text(content)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    following = Following()
    await following.until(lambda: cause in following.discovery.why_not_synced())
    assert "hunter2" not in following.discovery.why_not_synced()
    following.task.cancel()


async def test_a_pod_without_a_mounted_token_is_told_so(api, tmp_path):
    (tmp_path / "token").unlink()
    with pytest.raises(KubernetesError, match=r"ServiceAccount credentials.*token"):
        async with connect():
            pass
