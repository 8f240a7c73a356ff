"""The settings of pools and providers."""

import os
import re
from functools import cached_property
from typing import Annotated, Literal
from urllib.parse import SplitResult, urlsplit

from msgspec import Meta

from extproc.config.section import Name, PoolName, Section, require_one_of
from extproc.domain.address import split_address

# A name, not an address: Envoy Gateway checks a certificate only against a name.
PROVIDER_URL = r"https://([a-z0-9-]{1,63}\.)*[a-z][a-z0-9-]{0,62}(:[0-9]{1,5})?(/[A-Za-z0-9._~%:@/-]*)?"

Port = Annotated[int, Meta(ge=1, le=65535)]
# Capitals only, so that a key pasted in place of its variable's name is refused, and never printed.
VariableName = Annotated[str, Meta(pattern=r"^[A-Z_][A-Z0-9_]{0,127}\Z")]
ProviderApi = Literal["chat", "completions", "responses", "messages", "embeddings", "rerank"]


class Upstream(Section, frozen=True, kw_only=True):
    """What pools and providers share: a name, and a key that stays in the environment, out of any repr."""

    name: PoolName
    api_key_env: VariableName | None = None

    @cached_property
    def api_key(self) -> str | None:
        """The variable's value, without the newline that often ends a Secret."""
        return os.environ.get(self.api_key_env, "").strip() if self.api_key_env else None


class Wake(Section, frozen=True):
    max_wait_seconds: Annotated[float, Meta(gt=0, le=3000)] = 300
    settle_seconds: Annotated[float, Meta(ge=0, le=60)] = 2


class Prefill(Section, frozen=True):
    selector: Annotated[str, Meta(min_length=1)] | None = None
    endpoints: tuple[str, ...] | None = None
    when: Literal["cheaper", "always"] = "cheaper"
    lease_seconds: Annotated[float, Meta(ge=10, le=600)] = 30
    bootstrap_port: Port = 8998
    helper: bool | None = None

    def __post_init__(self) -> None:
        if self.selector is not None and self.endpoints is not None:
            raise ValueError("set at most one of `selector`, `endpoints`")
        for endpoint in self.endpoints or ():
            split_address(endpoint)


class Pool(Upstream, frozen=True, kw_only=True):
    selector: Annotated[str, Meta(min_length=1)] | None = None
    inference_pool: Name | None = None
    endpoints: tuple[str, ...] | None = None
    namespace: Name | None = None
    ports: Annotated[tuple[Port, ...], Meta(min_length=1)] = (8000,)
    models: tuple[Name, ...] = ()
    wake: Wake | None = None
    prefill: Prefill | None = None

    def __post_init__(self) -> None:
        require_one_of(selector=self.selector, inferencePool=self.inference_pool, endpoints=self.endpoints)
        for endpoint in self.endpoints or ():
            split_address(endpoint)
        if self.wake and not self.models:
            raise ValueError("`wake` needs `models`, since a pool with no pod cannot say what it serves")

    @cached_property
    def prefillers(self) -> "Pool | None":
        """Where to find the prefillers that are not among its own pods, in the form of a pool."""
        prefill = self.prefill
        if prefill is None or (prefill.selector is None and prefill.endpoints is None):
            return None
        return Pool(
            name=self.name,
            selector=prefill.selector,
            endpoints=prefill.endpoints,
            namespace=self.namespace,
            ports=self.ports,
        )


class Provider(Upstream, frozen=True, kw_only=True):
    """A hosted service, reached over HTTPS."""

    url: str
    apis: Annotated[tuple[ProviderApi, ...], Meta(min_length=1)]
    api_key_header: Literal["authorization", "x-api-key", "api-key"] | None = None
    ca_file: Name | None = None

    def __post_init__(self) -> None:
        # The message leaves the value out: it may hold a password.
        if not re.fullmatch(PROVIDER_URL, self.url) or not self.port:
            raise ValueError("`url` must be https://NAME[:PORT][/PATH], with a DNS name in lower case")

    @cached_property
    def _url(self) -> SplitResult:
        return urlsplit(self.url)

    @property
    def route_name(self) -> str:
        """The value of the pool header that leads to it. No pool's name has a slash."""
        return f"provider/{self.name}"

    @property
    def host(self) -> str:
        return self._url.hostname or ""

    @property
    def port(self) -> int:
        return 443 if self._url.port is None else self._url.port

    @property
    def path_prefix(self) -> str:
        """What stands in place of `/v1` in a request's path. It has no final slash, and may be empty."""
        return self._url.path.rstrip("/")

    def credentials(self, api: str) -> dict[str, str]:
        """The header that carries the key. Unless it is set, each API gets the one that its own SDK sends."""
        if not self.api_key:
            return {}
        header = self.api_key_header or ("x-api-key" if api == "messages" else "authorization")
        return {header: f"Bearer {self.api_key}" if header == "authorization" else self.api_key}
