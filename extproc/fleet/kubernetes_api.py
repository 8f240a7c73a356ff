"""Credentials for the Kubernetes API, and reads that fail with a message naming the cause."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import msgspec
import yaml

from extproc.domain.address import join_address

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REQUEST_SECONDS = 30
CONNECT_SECONDS = 5
# aiohttp takes lines of twice this. etcd holds no object over 1.5 MiB.
READ_BUFFER_BYTES = 4 * 1024 * 1024

_ADVICE = {
    401: "The API server refused the credentials",
    403: "RBAC does not allow this; grant it in a Role",
    404: "No such object, or its CRD is not installed",
}


class KubernetesError(Exception):
    """`status` is the API server's HTTP status, or 0 if it gave none."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ApiStatus(msgspec.Struct):
    code: int = 0
    message: str = ""

    def as_error(self) -> KubernetesError:
        advice = _ADVICE.get(self.code, "The API server answered with an error")
        return KubernetesError(f"{advice} ({self.code}): {self.message[:500]}", self.code)


@dataclass(frozen=True)
class Access:
    server: str
    namespace: str
    tls: ssl.SSLContext
    authorization: str = field(repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)


class KubernetesApi:
    def __init__(self, access: Access, session: aiohttp.ClientSession) -> None:
        self.namespace = access.namespace
        self._access, self._session = access, session

    async def get(self, path: str, **query: str | int) -> bytes:
        """The JSON at a path such as /api/v1/namespaces/NAME/pods."""
        async with self._open(path, query, REQUEST_SECONDS) as reply:
            return await reply.read()

    async def post(self, path: str, body: object) -> bytes:
        async with self._open(path, {}, REQUEST_SECONDS, body) as reply:
            return await reply.read()

    @asynccontextmanager
    async def lines(
        self, path: str, seconds: float, **query: str | int
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """A watch's lines. `seconds` is our own deadline: a half-open connection never ends by itself."""
        async with self._open(path, query, seconds) as reply:
            yield aiter(reply.content)

    @asynccontextmanager
    async def _open(
        self, path: str, query: dict[str, str | int], seconds: float, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        access = self._access
        with _explained(access.server):
            async with self._session.request(
                "GET" if body is None else "POST",
                access.server + path,
                json=body,
                params={name: value for name, value in query.items() if value != ""},
                headers={"authorization": access.authorization} if access.authorization else None,
                ssl=access.tls,
                server_hostname=access.server_name,
                proxy=access.proxy,
                timeout=aiohttp.ClientTimeout(seconds, connect=CONNECT_SECONDS),
            ) as reply:
                if reply.status not in (200, 201):
                    raise ApiStatus(reply.status, _message_in(await reply.content.read(65536))).as_error()
                yield reply


@asynccontextmanager
async def connect(
    strict_certificates: bool = True, kubeconfig: str | None = None, context: str | None = None
) -> AsyncIterator[KubernetesApi]:
    """Reads the credentials afresh, so connecting again picks up a rotated token or CA.

    They come from `kubeconfig`, else KUBECONFIG, else the pod's ServiceAccount, else ~/.kube/config.
    """
    access = await asyncio.to_thread(_find_access, kubeconfig or os.environ.get("KUBECONFIG"), context)
    if not strict_certificates:
        access.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    async with aiohttp.ClientSession(read_bufsize=READ_BUFFER_BYTES) as session:
        yield KubernetesApi(access, session)


def _find_access(kubeconfig: str | None, context: str | None) -> Access:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if host and not (kubeconfig or context):
        try:
            return _from_service_account(host)
        except (OSError, ValueError) as error:
            raise KubernetesError(f"Cannot read the pod's ServiceAccount credentials: {error}") from None
    paths = kubeconfig or "~/.kube/config"
    if not any(os.path.isfile(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
        raise KubernetesError(f"No Kubernetes credentials: {paths} does not exist. Set KUBECONFIG to a file.")
    try:
        return asyncio.run(_from_kubeconfig(paths, context))
    except yaml.YAMLError:  # its message quotes the line, which may hold a token
        raise KubernetesError(f"The kubeconfig {paths} is not valid YAML.") from None
    except Exception as error:  # the loader lets every kind through
        raise KubernetesError(f"Cannot use the kubeconfig {paths}: {error}") from None


def _from_service_account(host: str) -> Access:
    return Access(
        server="https://" + join_address(host, int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))),
        namespace=(SERVICE_ACCOUNT / "namespace").read_text().strip(),
        authorization="Bearer " + (SERVICE_ACCOUNT / "token").read_text().strip(),
        tls=ssl.create_default_context(cafile=SERVICE_ACCOUNT / "ca.crt"),
    )


async def _from_kubeconfig(paths: str, context: str | None) -> Access:
    from kubernetes.aio import client, config  # takes a second and 24 MB, which a pod never pays

    found = client.Configuration()
    loader = await config.load_kube_config(  # type: ignore[no-untyped-call]
        paths, context, found, persist_config=False
    )
    tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
    if found.cert_file:
        tls.load_cert_chain(found.cert_file, found.key_file)
    if not found.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    namespace = loader.current_context["context"].get("namespace") or "default"
    authorization = found.api_key.get("BearerToken", "").strip()
    return Access(found.host, namespace, tls, authorization, found.tls_server_name, found.proxy)


def _message_in(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=ApiStatus).message
    except msgspec.DecodeError:
        return body.decode(errors="replace").strip()


@contextmanager
def _explained(server: str) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientConnectorCertificateError as error:
        raise KubernetesError(
            f"The certificate of {server} was refused: {error.certificate_error}. "
            "For an old cluster CA without key identifiers, set `kubernetes.strictCertificates: false`."
        ) from None
    except TimeoutError:
        raise KubernetesError(f"The API server at {server} did not answer in time.") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise KubernetesError(f"No connection to the API server at {server}: {error}") from None
