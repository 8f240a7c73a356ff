"""Every setting, with its default. Keys are camelCase in the file. docs/configuration.md explains each."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Literal
from urllib.parse import SplitResult, urlsplit

from msgspec import Meta, Struct

from extproc.domain.address import split_address
from extproc.domain.ledger import Period
from extproc.domain.times import unix_time

MIB = 1024 * 1024
DEFAULT_NAME = "default"
ANY_MODEL = "*"  # as a price's model: every model without a price of its own
MAX_AMOUNT = 10**6
MAX_LABELS = 16
MAX_TOKENS_PER_CHUNK = 32  # a stream that is abandoned has up to so many tokens that no chunk counted
# A name, not an address: Envoy Gateway checks a certificate only against a name.
PROVIDER_URL = r"https://([a-z0-9-]{1,63}\.)*[a-z][a-z0-9-]{0,62}(:[0-9]{1,5})?(/[A-Za-z0-9._~%:@/-]*)?"

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=30 * 86400)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
# Pool names become Envoy cluster names, file names and header values.
PoolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z")]
TenantName = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]{1,128}\Z")]
LabelName = Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9_.-]{0,62}\Z")]
LabelValue = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]{0,256}\Z")]
# As a browser sends it, with no path. `*` is any origin, and `*.` any subdomain.
Origin = Annotated[str, Meta(pattern=r"^(\*|https?://(\*\.)?[a-z0-9-]+(\.[a-z0-9-]+)*(:[0-9]{1,5})?)\Z")]
AuthMode = Literal["keys", "header", "none"]
# Capitals only, so that a key pasted in place of its variable's name is refused, and never printed.
VariableName = Annotated[str, Meta(pattern=r"^[A-Z_][A-Z0-9_]{0,127}\Z")]
ProviderApi = Literal["chat", "completions", "responses", "messages", "embeddings", "rerank"]

# Marks a setting that is read once, at start-up. See `restart.py`.
NEEDS_RESTART = Meta(extra={"needs_restart": True})


class Section(Struct, frozen=True, forbid_unknown_fields=True, rename="camel", dict=True):
    """A mapping of the file. `dict=True` makes room for cached properties."""


def _require_unique(what: str, values: Iterable[str]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise ValueError(f"the {what} `{value}` appears {times} times")


def _require_one_of(**choices: object) -> None:
    if sum(value is not None for value in choices.values()) != 1:
        raise ValueError("set exactly one of " + ", ".join(f"`{name}`" for name in choices))


def _require_amounts(*amounts: Decimal | None) -> None:
    if any(
        amount is not None and not (amount.is_finite() and 0 <= amount <= MAX_AMOUNT) for amount in amounts
    ):
        raise ValueError(f"an amount of money must be between 0 and {MAX_AMOUNT}")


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
        _require_one_of(selector=self.selector, inferencePool=self.inference_pool, endpoints=self.endpoints)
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


class Fallback(Section, frozen=True):
    """A model that an alias may lead to: one that the pools serve, or a provider's."""

    model: Name
    provider: PoolName | None = None

    @property
    def full_name(self) -> str:
        """The name in prices, limits and records: a provider's model is PROVIDER/MODEL."""
        return f"{self.provider}/{self.model}" if self.provider else self.model


class Target(Fallback, frozen=True):
    weight: Count = 1


class Alias(Section, frozen=True):
    name: Name
    targets: tuple[Target, ...]
    fallbacks: tuple[Fallback, ...] = ()
    fallback_after_seconds: Annotated[float, Meta(ge=0, le=3000)] | None = None

    def __post_init__(self) -> None:
        if not any(target.weight for target in self.targets):
            raise ValueError("an alias needs a target with a weight above 0")
        if self.fallback_after_seconds is not None and not self.fallbacks:
            raise ValueError("`fallbackAfterSeconds` needs `fallbacks`")

    @property
    def providers(self) -> tuple[str, ...]:
        """The names of the providers among its targets and fallbacks."""
        return tuple(each.provider for each in (*self.targets, *self.fallbacks) if each.provider)


class Price(Section, frozen=True):
    """Currency units for a million tokens, and for one second of audio."""

    model: Name
    input: Decimal = Decimal(0)
    output: Decimal = Decimal(0)
    cached_input: Decimal | None = None
    audio_second: Decimal | None = None

    def __post_init__(self) -> None:
        _require_amounts(self.input, self.output, self.cached_input, self.audio_second)


class Limit(Section, frozen=True, omit_defaults=True):
    requests: Count | None = None
    tokens: Count | None = None
    spend: Decimal | None = None
    concurrent: Count | None = None
    per: Period | None = None
    model: Name | None = None  # an alias or a served model; unset, every request counts
    report_only: bool = False

    def __post_init__(self) -> None:
        _require_one_of(
            requests=self.requests, tokens=self.tokens, spend=self.spend, concurrent=self.concurrent
        )
        _require_amounts(self.spend)
        if (self.per is None) == (self.concurrent is None):
            raise ValueError("`requests`, `tokens` and `spend` need `per`; `concurrent` takes none")


class Key(Section, frozen=True):
    hash: str
    name: TenantName | None = None
    expires: str | None = None
    limits: tuple[Limit, ...] = ()

    def __post_init__(self) -> None:
        # The message leaves the value out: it may be a key pasted by mistake.
        if not re.fullmatch(r"sha256:[0-9a-fA-F]{64}", self.hash):
            raise ValueError("a key must be `sha256:` and 64 hex digits, as `extproc key` prints it")
        if self.expires is not None:
            _expiry_time(self.expires)

    @property
    def digest(self) -> str:
        return self.hash.removeprefix("sha256:").lower()

    @property
    def id(self) -> str:
        """A key without a name goes by the start of its digest."""
        return self.name or self.digest[:8]

    @property
    def expires_at(self) -> int | None:
        return None if self.expires is None else _expiry_time(self.expires)


def _expiry_time(text: str) -> int:
    try:
        return unix_time(text)
    except ValueError:
        raise ValueError(
            "`expires` must be a date or time, such as 2027-03-01 or 2027-03-01T12:00Z"
        ) from None


class TenantRules(Section, frozen=True, kw_only=True, omit_defaults=True):
    """The store leaves defaults out, so that an older release can read rules that use nothing new."""

    priority: int = 0
    limits: tuple[Limit, ...] = ()
    models: tuple[Name, ...] | None = None
    denied_models: tuple[Name, ...] = ()
    suspended: bool = False
    providers: tuple[PoolName, ...] = ()

    def __post_init__(self) -> None:
        if self.models is not None and self.denied_models:
            raise ValueError("set `models` or `deniedModels`, not both")


class NamedTenant(TenantRules, frozen=True):
    """What the config file and the admin API both say of a tenant."""

    name: TenantName
    labels: Annotated[dict[LabelName, LabelValue], Meta(max_length=MAX_LABELS)] = {}

    @property
    def rules(self) -> TenantRules:
        return TenantRules(**{name: getattr(self, name) for name in TenantRules.__struct_fields__})


class Tenant(NamedTenant, frozen=True):
    keys: tuple[str | Key, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        limits_by_id: dict[str, set[Limit]] = {}
        for key in self.full_keys:
            if limits_by_id.setdefault(key.id, set(key.limits)) != set(key.limits):
                raise ValueError(
                    f"the keys named `{key.id}` share their counts, so they need the same `limits`"
                )

    @cached_property
    def full_keys(self) -> tuple[Key, ...]:
        """`keys`, where a hash may stand alone, all in the long form."""
        return tuple(Key(key) if isinstance(key, str) else key for key in self.keys)


class Cors(Section, frozen=True):
    origins: Annotated[tuple[Origin, ...], Meta(max_length=64)] = ()


class Requests(Section, frozen=True):
    max_body_bytes: Annotated[int, Meta(ge=1024, le=1024 * MIB)] = 32 * MIB
    max_buffered_bytes: Positive = 128 * MIB
    deadline_seconds: Seconds | None = None
    first_token_seconds: Seconds | None = None
    continuous_usage: bool | None = None
    allow_engine_fields: tuple[Name, ...] = ()
    default_max_tokens: Positive = 1024
    assume_full_duplex: bool = False
    tokens_per_chunk: Literal["auto"] | Annotated[int, Meta(ge=1, le=MAX_TOKENS_PER_CHUNK)] = "auto"


class Routing(Section, frozen=True):
    policy: Literal["cache-aware", "least-requests", "round-robin"] = "cache-aware"
    fallbacks: Annotated[int, Meta(ge=0, le=10)] = 2
    retry_on: tuple[Annotated[int, Meta(ge=400, le=599)], ...] = (429, 503)


class AdmissionSettings(Section, frozen=True):
    max_requests_per_endpoint: Positive | None = None
    max_queued: Count = 1000
    max_queued_bytes: Count = 64 * MIB
    max_wait_seconds: Annotated[float, Meta(ge=0, le=3000)] = 30
    overflow: Literal["send", "reject"] = "send"
    max_lag_seconds: Annotated[float, Meta(ge=0, le=60)] = 0.25
    protect_cache: bool = False
    max_cache_wait_seconds: Annotated[float, Meta(ge=0, le=3000)] = 60


class Metrics(Section, frozen=True):
    max_label_values: Count = 100


class Log(Section, frozen=True):
    level: Annotated[Literal["debug", "info", "warning", "error"], NEEDS_RESTART] = "info"
    requests: bool = True
    text: bool = False


class RecorderSettings(Section, frozen=True):
    per_model: Count = 10
    failures: Count = 100
    max_bytes: Positive = 64 * MIB
    max_body_bytes: Positive = 2 * MIB


class LedgerSettings(Section, frozen=True):
    enabled: Annotated[bool, NEEDS_RESTART] = True
    retention_days: Positive = 400
    unrestored_limits: Literal["refuse", "admit"] = "refuse"


class Batches(Section, frozen=True):
    enabled: Annotated[bool, NEEDS_RESTART] = True
    quota_bytes: Positive = 10 * 1024 * MIB
    max_concurrent_lines: Positive = 1024
    store_responses: bool = False


class Tracing(Section, frozen=True):
    endpoint: str | None = None
    sample_ratio: Annotated[float, Meta(ge=0, le=1)] = 1


class Tls(Section, frozen=True):
    self_signed: bool = False
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("`certFile` and `keyFile` go together")
        if self.self_signed and self.cert_file:
            raise ValueError("set `selfSigned` or `certFile`, not both")

    @property
    def enabled(self) -> bool:
        return self.self_signed or self.cert_file is not None


class Grpc(Section, frozen=True):
    transport: Literal["grpcio", "nghttp2"] = "grpcio"
    max_connection_age_seconds: Annotated[float, Meta(ge=1, le=86400)] | None = None


class Kubernetes(Section, frozen=True):
    strict_certificates: bool = True


class Drain(Section, frozen=True):
    delay_seconds: Annotated[float, Meta(ge=0)] = 0
    timeout_seconds: Seconds = 900


class Config(Section, frozen=True):
    """The whole file, with the look-ups that follow from it. A reload makes a new one."""

    pools: tuple[Pool, ...] = ()
    providers: tuple[Provider, ...] = ()
    models: tuple[Alias, ...] = ()
    auth: AuthMode | None = None
    tenants: tuple[Tenant, ...] = ()
    tenant_header: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z")] | None = None
    tenant_defaults: TenantRules = TenantRules()
    prices: tuple[Price, ...] = ()
    currency: Annotated[str, Meta(pattern=r"^[a-z]{3}\Z")] = "usd"
    passthrough_paths: tuple[Annotated[str, Meta(pattern=r"^/")], ...] = ()
    path_prefix: Annotated[str, Meta(pattern=r"^(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*\Z")] = ""
    meter_only: bool = False
    debug_headers: bool = False
    record_bodies: bool = False
    upstream_api_key: Annotated[str, Meta(pattern=r"^[ -~]+\Z")] | None = None

    cors: Cors = Cors()
    requests: Requests = Requests()
    routing: Routing = Routing()
    admission: AdmissionSettings = AdmissionSettings()
    metrics: Metrics = Metrics()
    log: Log = Log()
    recorder: RecorderSettings = RecorderSettings()
    ledger: LedgerSettings = LedgerSettings()
    batches: Batches = Batches()
    tracing: Annotated[Tracing, NEEDS_RESTART] = Tracing()
    grpc: Annotated[Grpc, NEEDS_RESTART] = Grpc()
    tls: Annotated[Tls, NEEDS_RESTART] = Tls()
    kubernetes: Annotated[Kubernetes, NEEDS_RESTART] = Kubernetes()
    drain: Drain = Drain()

    listen: Annotated[str, NEEDS_RESTART] = "127.0.0.1:8080"
    grpc_listen: Annotated[str, NEEDS_RESTART] = "127.0.0.1:9002"
    api_listen: Annotated[str, NEEDS_RESTART] = "127.0.0.1:8081"
    admin_listen: Annotated[str, NEEDS_RESTART] = "127.0.0.1:9090"
    admin_token: str | None = None
    config_map: Annotated[Name | None, NEEDS_RESTART] = None
    data_dir: Annotated[str | None, NEEDS_RESTART] = None
    database: Annotated[str | None, NEEDS_RESTART] = None
    valkey: Annotated[str | None, NEEDS_RESTART] = None
    replicas: Annotated[int, Meta(ge=1, le=64), NEEDS_RESTART] = 1

    def __post_init__(self) -> None:
        _require_unique("pool", (pool.name for pool in self.pools))
        _require_unique("provider", (provider.name for provider in self.providers))
        _require_unique("alias", (alias.name for alias in self.models))
        _require_unique("tenant", (tenant.name for tenant in self.tenants))
        _require_unique("priced model", (price.model for price in self.prices))
        _require_unique("key hash", (key.digest for tenant in self.tenants for key in tenant.full_keys))
        self._require_one_way_to_identify()
        for address in (self.listen, self.grpc_listen, self.api_listen, self.admin_listen):
            split_address(address)
        self._require_known_providers()

    def _require_one_way_to_identify(self) -> None:
        if self.tenant_header and self._has_keys:
            raise ValueError("tenants come from `keys` or from `tenantHeader`, not both")
        if self._has_keys and self.auth_mode != "keys":
            raise ValueError(f"`auth: {self.auth}` would never ask for the tenants' `keys`")
        if bool(self.tenant_header) != (self.auth_mode == "header"):
            raise ValueError("`auth: header` and `tenantHeader` go together")
        if self.auth == "keys" and self.meter_only:
            raise ValueError("`auth: keys` cannot keep anyone out with `meterOnly`, which never refuses")

    def _require_known_providers(self) -> None:
        named = {f"the alias `{alias.name}`": alias.providers for alias in self.models}
        named |= {f"the tenant `{tenant.name}`": tenant.providers for tenant in self.tenants}
        named["`tenantDefaults`"] = self.tenant_defaults.providers
        for holder, names in named.items():
            for name in names:
                if name not in self.providers_by_name:
                    raise ValueError(f"{holder} names the provider `{name}`, which is not under `providers`")

    @cached_property
    def pools_by_name(self) -> dict[str, Pool]:
        return {pool.name: pool for pool in self.pools}

    @cached_property
    def providers_by_name(self) -> dict[str, Provider]:
        return {provider.name: provider for provider in self.providers}

    @cached_property
    def providers_by_route(self) -> dict[str, Provider]:
        return {provider.route_name: provider for provider in self.providers}

    @cached_property
    def pool_api_keys(self) -> dict[str, str]:
        return {pool.name: key for pool in self.pools if (key := self.api_key_for(pool.name))}

    def api_key_for(self, pool_name: str) -> str | None:
        """The key that a pool's pods want: its own, or else `upstreamApiKey`."""
        pool = self.pools_by_name.get(pool_name)
        return (pool.api_key if pool else None) or self.upstream_api_key

    @cached_property
    def aliases(self) -> dict[str, Alias]:
        return {alias.name: alias for alias in self.models}

    @cached_property
    def prices_by_model(self) -> dict[str, Price]:
        return {price.model: price for price in self.prices}

    @cached_property
    def model_names(self) -> frozenset[str]:
        """Every model or alias that the file names."""
        targets = (each.full_name for alias in self.models for each in (*alias.targets, *alias.fallbacks))
        pooled = (model for pool in self.pools for model in pool.models)
        return frozenset((*self.aliases, *self.prices_by_model, *targets, *pooled))

    @cached_property
    def _has_keys(self) -> bool:
        return any(tenant.keys for tenant in self.tenants)

    @cached_property
    def auth_mode(self) -> AuthMode:
        """`auth`, or else what follows from the other settings."""
        return self.auth or ("header" if self.tenant_header else "keys" if self._has_keys else "none")

    @property
    def identifies_tenants(self) -> bool:
        return self.auth_mode != "none"

    @cached_property
    def enforcing(self) -> bool:
        limited = any(rules.limits for rules in (self.tenant_defaults, *self.tenants))
        return not self.meter_only and (self.identifies_tenants or limited or bool(self.prices))

    @property
    def unreachable_tenants(self) -> list[str]:
        """Those that no request can be identified as, so that their limits never apply."""
        if self.auth_mode == "header":
            return []
        keyless = (tenant.name for tenant in self.tenants if not tenant.keys)
        return [name for name in keyless if self.auth_mode == "keys" or name != DEFAULT_NAME]
