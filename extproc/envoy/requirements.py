"""What Envoy must be told for the sidecar to work.

`up` writes these into its Envoy, doctor looks for them in a cluster, and a test holds the chart to them.
"""

import math
from dataclasses import dataclass

from extproc.config.schema import Config
from extproc.config.upstreams import Provider
from extproc.domain.batches import API_PREFIXES
from extproc.envoy.messages import LB_NAMESPACE, USAGE_NAMESPACE
from extproc.exchange.headers import CLIENT_REQUEST_ID, DESTINATION, OWNED, POOL, REQUEST_ID, TENANT

# On top of the longest wait that the config allows, so that our answer comes before Envoy's.
TIMEOUT_MARGIN_SECONDS = 10
MIN_STREAM_IDLE_SECONDS = 900
CORS_METHODS = ("GET", "POST", "DELETE")
CORS_MAX_AGE_SECONDS = 7200  # the most that Chromium honours
# Codex tries a WebSocket here first. Envoy's own answer would be 403, and only 426 makes it turn to HTTP.
WEBSOCKET_PATH = "/v1/responses"
# Set before Envoy replaces `x-request-id`, unless the client has set it.
COPIED_REQUEST_ID = (CLIENT_REQUEST_ID, f"%REQ({REQUEST_ID})%")

# What Envoy, a proxy before it or the sidecar adds to a request. An HTTPRoute can remove 16 headers at most,
# which leaves room for the tenant header.
_KEPT_FROM_PROVIDERS = (
    *(DESTINATION, POOL, TENANT, REQUEST_ID),
    *("x-envoy-external-address", "x-envoy-internal"),
    *("x-forwarded-for", "x-forwarded-host", "x-forwarded-port", "x-forwarded-proto"),
    *("x-forwarded-client-cert", "forwarded", "x-real-ip", "cookie", "traceparent"),
)
# No processor may remove these headers, and a route removes only by name. So they go as a request arrives.
_ENVOYS_PREFIX = "x-envoy-"
# Until the request is written, nothing can have been run or billed.
_UNSENT = ("connect-failure", "reset-before-request")


@dataclass(frozen=True)
class UpstreamRequirements:
    """How Envoy must connect to one kind of upstream, and when it may try again."""

    connect_seconds: int
    # Envoy must close an idle connection before the server does, or a request can meet the close.
    connection_idle_seconds: int
    retry_triggers: tuple[str, ...]
    retry_statuses: tuple[int, ...] = ()
    retries: int = 2


@dataclass(frozen=True)
class EnvoyRequirements:
    """The settings of Envoy that follow from one config, or that hold for any."""

    fail_open: bool
    longest_hold_seconds: float  # from a request's arrival until we answer its body
    message_timeout_seconds: int
    stream_idle_seconds: int
    request_buffer_bytes: int
    stripped_from_clients: tuple[str, ...]
    stripped_prefixes: tuple[str, ...]
    kept_from_providers: tuple[str, ...]
    cors_origins: tuple[str, ...]
    pools: UpstreamRequirements
    # The connect timeout covers the TLS handshake. Load balancers commonly close idle connections at 60 s.
    providers: UpstreamRequirements = UpstreamRequirements(5, 50, _UNSENT)
    processor_connect_seconds: int = 1
    # A dead replica gets no request after the two together.
    health_check_interval_seconds: float = 0.5
    health_check_timeout_seconds: float = 2
    max_parallel: int = 16384  # for every circuit breaker
    response_attributes: tuple[str, ...] = ("upstream.address", "upstream.request_attempt_count")
    writable_namespaces: tuple[str, ...] = (USAGE_NAMESPACE, LB_NAMESPACE)
    # Routed to the sidecar's API port, round the request buffer and ext_proc.
    api_prefixes: tuple[str, ...] = (*API_PREFIXES, "/v1/me")

    @classmethod
    def from_config(cls, config: Config) -> "EnvoyRequirements":
        wakes = [pool.wake.max_wait_seconds for pool in config.pools if pool.wake]
        admission = config.admission
        cache_wait = admission.max_cache_wait_seconds if admission.protect_cache else 0
        hold = max([admission.max_wait_seconds, cache_wait, *wakes])
        hold += max(
            (math.ceil(pool.prefill.lease_seconds) for pool in config.pools if pool.prefill), default=0
        )
        silence = max(hold, config.requests.deadline_seconds or 0, config.requests.first_token_seconds or 0)
        tenant_header = [config.tenant_header.lower()] if config.tenant_header else []
        statuses = config.retry_statuses
        return cls(
            fail_open=not config.enforcing,
            longest_hold_seconds=hold,
            message_timeout_seconds=math.ceil(hold) + TIMEOUT_MARGIN_SECONDS,
            stream_idle_seconds=max(MIN_STREAM_IDLE_SECONDS, math.ceil(silence) + TIMEOUT_MARGIN_SECONDS),
            request_buffer_bytes=config.requests.max_body_bytes,
            stripped_from_clients=tuple(dict.fromkeys([*OWNED, *tenant_header])),
            stripped_prefixes=(_ENVOYS_PREFIX,) if routed_providers(config) else (),
            kept_from_providers=tuple(dict.fromkeys([*_KEPT_FROM_PROVIDERS, *tenant_header])),
            cors_origins=config.cors.origins,
            pools=UpstreamRequirements(
                connect_seconds=1,
                connection_idle_seconds=4,  # vLLM closes at 5 s
                retry_triggers=(*_UNSENT, "retriable-status-codes") if statuses else _UNSENT,
                retry_statuses=statuses,
            ),
        )


def routed_providers(config: Config) -> tuple[Provider, ...]:
    """The providers that get a route. A sidecar that only meters would pass on a client's own pool header."""
    return () if config.meter_only else config.providers
