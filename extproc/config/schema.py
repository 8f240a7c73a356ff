"""The whole config file. Keys are camelCase there, and docs/configuration.md explains each."""

from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta

from extproc.config.models import Alias, Price
from extproc.config.section import DEFAULT_NAME, NEEDS_RESTART, Name, Section, require_unique
from extproc.config.tenants import Tenant, TenantRules
from extproc.config.tuning import (
    AdmissionSettings,
    Batches,
    Cors,
    Drain,
    Grpc,
    Kubernetes,
    LedgerSettings,
    Log,
    Metrics,
    RecorderSettings,
    Requests,
    Routing,
    Tls,
    Tracing,
)
from extproc.config.upstreams import Pool, Provider
from extproc.domain.address import split_address

AuthMode = Literal["keys", "header", "none"]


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
        require_unique("pool", (pool.name for pool in self.pools))
        require_unique("provider", (provider.name for provider in self.providers))
        require_unique("alias", (alias.name for alias in self.models))
        require_unique("tenant", (tenant.name for tenant in self.tenants))
        require_unique("priced model", (price.model for price in self.prices))
        require_unique("key hash", (key.digest for tenant in self.tenants for key in tenant.full_keys))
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
        targets = (each.full_name for alias in self.models for each in alias.members)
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

    @cached_property
    def retry_statuses(self) -> tuple[int, ...]:
        """`routing.retryOn`. Pools that split get none by default: a refusal spends a handle."""
        if self.routing.retry_on is not None:
            return self.routing.retry_on
        return () if any(pool.prefill for pool in self.pools) else (429, 503)

    @property
    def may_use_handles(self) -> bool:
        """Whether Envoy will not resend a spent handle, or the operator has chosen to let it."""
        return self.routing.retry_on is not None or not self.retry_statuses

    @property
    def connection_age_seconds(self) -> float | None:
        """When grpcio has Envoy replace a connection. A drain delay shows that a Service is in front."""
        given = self.grpc.max_connection_age_seconds
        seconds = self.drain.delay_seconds if given is None else given
        return max(seconds, 1) if seconds else None

    @property
    def unreachable_tenants(self) -> list[str]:
        """Those that no request can be identified as, so that their limits never apply."""
        if self.auth_mode == "header":
            return []
        keyless = (tenant.name for tenant in self.tenants if not tenant.keys)
        return [name for name in keyless if self.auth_mode == "keys" or name != DEFAULT_NAME]
