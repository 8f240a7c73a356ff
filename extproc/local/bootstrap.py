"""Envoy's configuration under `up`: what Envoy Gateway makes of the chart's policies."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import certifi

from extproc.config.schema import Config
from extproc.config.tuning import MIB
from extproc.config.upstreams import Provider
from extproc.domain.address import join_address, split_address
from extproc.envoy.requirements import (
    COPIED_REQUEST_ID,
    CORS_MAX_AGE_SECONDS,
    CORS_METHODS,
    WEBSOCKET_PATH,
    EnvoyRequirements,
    UpstreamRequirements,
    routed_providers,
)
from extproc.exchange import headers as names

Json = dict[str, Any]

EXT_PROC = "envoy.filters.http.ext_proc"
BUFFER = "envoy.filters.http.buffer"
CORS = "envoy.filters.http.cors"
LISTENERS_FILE = "listeners.json"
ROUTES_FILE = "routes.json"
CLUSTERS_FILE = "clusters.json"

# A body of this size or of none declared is uploaded only after the sidecar has seen its headers.
LARGE_BODY_BYTES = MIB
UPLOAD_SECONDS = 600
MIN_HEAP_BYTES = 512 * MIB


def bootstrap(directory: Path, heap_bytes: int) -> Json:
    """Listeners, routes and clusters come from files, which Envoy rereads when they are replaced."""
    return {
        "node": {"id": "extproc-up", "cluster": "extproc-up"},
        "admin": {"address": {"pipe": {"path": str(directory / "admin.sock"), "mode": 0o600}}},
        "dynamic_resources": {
            "lds_config": _from_file(directory / LISTENERS_FILE),
            "cds_config": _from_file(directory / CLUSTERS_FILE),
        },
        "overload_manager": _overload_manager(heap_bytes),
    }


def heap_limit(config: Config) -> int:
    """Room for each body that the replicas may hold, once as it came and once as it is sent on."""
    held = max(config.requests.max_buffered_bytes, config.requests.max_body_bytes)
    return MIN_HEAP_BYTES + 2 * config.replicas * held


def listener(config: Config, listen: str, directory: Path) -> Json:
    """The routes are not part of it, since an open connection keeps the listener that accepted it."""
    required = EnvoyRequirements.from_config(config)
    manager = _typed(
        "extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="gateway",
        use_remote_address=True,
        request_timeout=f"{UPLOAD_SECONDS + required.message_timeout_seconds}s",  # until it is sent on
        normalize_path=True,
        merge_slashes=True,
        path_with_escaped_slashes_action="KEEP_UNCHANGED",  # SDKs send a model's slash as %2F
        server_header_transformation="PASS_THROUGH",
        http_protocol_options={"accept_http_10": True, "default_host_for_http_10": "gateway"},
        http2_protocol_options={"initial_stream_window_size": 65536, "max_concurrent_streams": 100},
        early_header_mutation_extensions=[_edit_early(config, required)],
        rds={"route_config_name": "gateway", "config_source": _from_file(directory / ROUTES_FILE)},
        http_filters=[
            _extension(CORS, "filters.http.cors.v3.Cors"),  # first, so that every refusal gets its headers
            _extension(
                BUFFER, "filters.http.buffer.v3.Buffer", max_request_bytes=required.request_buffer_bytes
            ),
            _processor(required),
            _extension(
                "envoy.filters.http.router", "filters.http.router.v3.Router", suppress_envoy_headers=True
            ),
        ],
    )
    return _typed(
        "config.listener.v3.Listener",
        name="gateway",
        address=_socket(listen),
        enable_reuse_port=False,  # or a second `up` would silently share the port
        per_connection_buffer_limit_bytes=32768,
        filter_chains=[{"filters": [{"name": "http", "typed_config": manager}]}],
    )


def route_table(config: Config) -> Json:
    """The Files and Batch API, a route for each value of the pool header, and a catch-all."""
    required = EnvoyRequirements.from_config(config)
    routes = [_api_route({"path_separated_prefix": prefix}) for prefix in required.api_prefixes]
    routes.append(_websocket_route())
    for pool in config.pools:
        routes.append({"match": _pool_header_is(pool.name), "route": _to_pool(pool.name, required)})
    routes += [_provider_route(provider, required) for provider in routed_providers(config)]
    # Every request matches this one first, and keeps it if we name no pool.
    first_pool = config.pools[0].name if config.pools else "none"
    catch_all = {"match": {"prefix": "/"}, "route": _to_pool(first_pool, required)}
    if not config.meter_only:
        routes.append(_for_large_bodies(catch_all))
    routes.append(catch_all)
    if config.path_prefix:
        routes = [_under_prefix(route, config.path_prefix) for route in routes]
    host: Json = {"name": "gateway", "domains": ["*"], "routes": routes}
    host["request_body_buffer_limit"] = required.request_buffer_bytes
    if required.cors_origins:
        host["typed_per_filter_config"] = {CORS: _cors_policy(required.cors_origins)}
    return _typed("config.route.v3.RouteConfiguration", name="gateway", virtual_hosts=[host])


def clusters(
    config: Config,
    pools: Mapping[str, Sequence[str]],
    grpc: Sequence[str],
    api: Sequence[str],
    grpc_tls: bool,
) -> list[Json]:
    """`pools` has each pool's endpoints. `grpc` and `api` have an address for each replica."""
    required = EnvoyRequirements.from_config(config)
    processor = _cluster("extproc", grpc, required.processor_connect_seconds, required)
    processor |= _http_options(explicit_http_config={"http2_protocol_options": {}})
    if grpc_tls:
        processor |= _tls(common_tls_context={"alpn_protocols": ["h2"]})
    files = _cluster("extproc-api", api, required.processor_connect_seconds, required)
    if len(grpc) > 1:
        processor |= _health_check(required, grpc_health_check={"service_name": "readiness"})
        # The API port has no page at its root, and any answer shows life.
        not_found = [{"start": 404, "end": 405}]
        files |= _health_check(required, http_health_check={"path": "/", "expected_statuses": not_found})
    return [
        processor,
        files,
        *(_provider_cluster(provider, required) for provider in routed_providers(config)),
        *(_pool_cluster(name, endpoints, required) for name, endpoints in pools.items()),
    ]


def _overload_manager(heap_bytes: int) -> Json:
    """With its heap full, Envoy ends the requests that are still arriving. Responses flow on."""
    monitor = "envoy.resource_monitors.fixed_heap"
    kind = "resource_monitors.fixed_heap.v3.FixedHeapConfig"
    when_full = [{"name": monitor, "threshold": {"value": 1}}]
    points = ("http1_server_abort_dispatch", "http2_server_go_away_on_dispatch")
    return {
        "refresh_interval": "0.1s",
        "resource_monitors": [_extension(monitor, kind, max_heap_size_bytes=heap_bytes)],
        "loadshed_points": [
            {"name": f"envoy.load_shed_points.{each}", "triggers": when_full} for each in points
        ],
    }


def _for_large_bodies(route: Json) -> Json:
    """The route without the buffer filter, so that the sidecar can refuse a request before its upload."""
    small = {"name": "content-length", "range_match": {"start": 0, "end": LARGE_BODY_BYTES}}
    not_small = small | {"invert_match": True, "treat_missing_header_as_empty": True}
    return route | {"match": route["match"] | {"headers": [not_small]}, **without_filters(BUFFER)}


def _under_prefix(route: Json, prefix: str) -> Json:
    kinds = ("prefix", "path", "path_separated_prefix")
    match = {key: prefix + value if key in kinds else value for key, value in route["match"].items()}
    rewrite = {"pattern": {"regex": f"^{re.escape(prefix)}"}, "substitution": ""}
    return route | {"match": match, "route": route["route"] | {"regex_rewrite": rewrite}}


def without_filters(*filters: str) -> Json:
    return {
        "typed_per_filter_config": dict.fromkeys(
            filters, _typed("config.route.v3.FilterConfig", disabled=True)
        )
    }


def _processor(required: EnvoyRequirements) -> Json:
    return _extension(
        EXT_PROC,
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "extproc"}},
        failure_mode_allow=required.fail_open,
        message_timeout=f"{required.message_timeout_seconds}s",
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": "BUFFERED",
            "response_header_mode": "SEND",
            "response_body_mode": "STREAMED",
        },
        response_attributes=list(required.response_attributes),
        metadata_options={"receiving_namespaces": {"untyped": list(required.writable_namespaces)}},
    )


def _edit_early(config: Config, required: EnvoyRequirements) -> Json:
    """Removes a client's copies of our headers, so that none can pick a pod, and saves its request id."""
    # `up` has no authentication of its own, so a tenant header can only come from a proxy in front of it.
    stripped = [
        name for name in required.stripped_from_clients if name != (config.tenant_header or "").lower()
    ]
    kind = "http.early_header_mutation.header_mutation.v3.HeaderMutation"
    key, value = COPIED_REQUEST_ID
    copy = {"append": {"header": {"key": key, "value": value}, "append_action": "ADD_IF_ABSENT"}}
    by_prefix = (
        {"remove_on_match": {"key_matcher": {"prefix": each}}} for each in required.stripped_prefixes
    )
    return _extension("strip", kind, mutations=[*({"remove": name} for name in stripped), *by_prefix, copy])


def _cors_policy(origins: Sequence[str]) -> Json:
    """Keys travel in headers, so cookies are not allowed. Envoy answers `*` with the headers asked for."""
    patterns = [".*".join(map(re.escape, origin.split("*"))) for origin in origins]
    return _typed(
        "extensions.filters.http.cors.v3.CorsPolicy",
        allow_origin_string_match=[{"safe_regex": {"regex": pattern}} for pattern in patterns],
        allow_methods=", ".join(CORS_METHODS),
        allow_headers="*",
        expose_headers="*",
        max_age=str(CORS_MAX_AGE_SECONDS),
        forward_not_matching_preflights=False,
    )


def _websocket_route() -> Json:
    upgrade = {"name": "upgrade", "string_match": {"exact": "websocket"}}
    match = {"path": WEBSOCKET_PATH, "headers": [upgrade]}
    return _api_route(match, upgrade_configs=[{"upgrade_type": "websocket"}])


def _api_route(match: Json, **action: Any) -> Json:
    return {
        "match": match,
        "route": {"cluster": "extproc-api", "timeout": "0s", **action},
        **without_filters(EXT_PROC, BUFFER),
    }


def _provider_route(provider: Provider, required: EnvoyRequirements) -> Json:
    action = _to_cluster(f"provider-{provider.name}", required.providers, required)
    return {
        "match": _pool_header_is(provider.route_name),
        "route": action | {"host_rewrite_literal": provider.host},
        "request_headers_to_remove": list(required.kept_from_providers),
    }


def _pool_header_is(value: str) -> Json:
    return {"prefix": "/", "headers": [{"name": names.POOL, "string_match": {"exact": value}}]}


def _to_pool(name: str, required: EnvoyRequirements) -> Json:
    return _to_cluster(f"pool-{name}", required.pools, required)


def _to_cluster(name: str, upstream: UpstreamRequirements, required: EnvoyRequirements) -> Json:
    previous_hosts = _extension("previous_hosts", "retry.host.previous_hosts.v3.PreviousHostsPredicate")
    return {
        "cluster": name,
        "timeout": "0s",
        "idle_timeout": f"{required.stream_idle_seconds}s",
        "retry_policy": {
            "retry_on": ",".join(upstream.retry_triggers),
            "retriable_status_codes": list(upstream.retry_statuses),
            "num_retries": upstream.retries,
            "retry_host_predicate": [previous_hosts],
            "host_selection_retry_max_attempts": 5,
        },
    }


def _pool_cluster(name: str, endpoints: Sequence[str], required: EnvoyRequirements) -> Json:
    """Follows the destination header, and without one takes the endpoint with the fewest requests."""
    least_request = _extension("least_request", "load_balancing_policies.least_request.v3.LeastRequest")
    override_host = _extension(
        "override_host",
        "load_balancing_policies.override_host.v3.OverrideHost",
        override_host_sources=[{"header": names.DESTINATION}],
        fallback_policy={"policies": [{"typed_extension_config": least_request}]},
    )
    cluster = _upstream_cluster(f"pool-{name}", endpoints, required.pools, required)
    return cluster | {"load_balancing_policy": {"policies": [{"typed_extension_config": override_host}]}}


def _provider_cluster(provider: Provider, required: EnvoyRequirements) -> Json:
    """Resolves the provider's name as other programs do, and checks its certificate against that name."""
    address = join_address(provider.host, provider.port)
    validation = {
        "trusted_ca": {"filename": provider.ca_file or certifi.where()},
        "match_typed_subject_alt_names": [{"san_type": "DNS", "matcher": {"exact": provider.host}}],
    }
    versions = {"tls_maximum_protocol_version": "TLSv1_3"}  # as a client, Envoy stops at 1.2 unless told
    resolver = _extension("system", "network.dns_resolver.getaddrinfo.v3.GetAddrInfoDnsResolverConfig")
    return (
        _upstream_cluster(f"provider-{provider.name}", [address], required.providers, required)
        | {"type": "STRICT_DNS", "dns_lookup_family": "V4_PREFERRED", "typed_dns_resolver_config": resolver}
        | _tls(
            sni=provider.host, common_tls_context={"validation_context": validation, "tls_params": versions}
        )
    )


def _upstream_cluster(
    name: str, addresses: Sequence[str], upstream: UpstreamRequirements, required: EnvoyRequirements
) -> Json:
    return _cluster(name, addresses, upstream.connect_seconds, required) | _http_options(
        common_http_protocol_options={"idle_timeout": f"{upstream.connection_idle_seconds}s"},
        explicit_http_config={"http_protocol_options": {}},
    )


def _cluster(name: str, addresses: Sequence[str], connect_seconds: int, required: EnvoyRequirements) -> Json:
    limits = ("max_connections", "max_pending_requests", "max_requests", "max_retries")
    members = [{"endpoint": {"address": _socket(address)}} for address in addresses]
    return _typed(
        "config.cluster.v3.Cluster",
        name=name,
        type="STATIC",
        connect_timeout=f"{connect_seconds}s",
        per_connection_buffer_limit_bytes=32768,
        circuit_breakers={"thresholds": [dict.fromkeys(limits, required.max_parallel)]},
        load_assignment={"cluster_name": name, "endpoints": [{"lb_endpoints": members}]},
    )


def _http_options(**fields: Json) -> Json:
    kind = "extensions.upstreams.http.v3.HttpProtocolOptions"
    return {"typed_extension_protocol_options": {f"envoy.{kind}": _typed(kind, **fields)}}


def _tls(**fields: Any) -> Json:
    return {"transport_socket": _extension("tls", "transport_sockets.tls.v3.UpstreamTlsContext", **fields)}


def _from_file(path: Path) -> Json:
    return {"resource_api_version": "V3", "path_config_source": {"path": str(path)}}


def _health_check(required: EnvoyRequirements, **kind: Json) -> Json:
    """A cluster's settings that keep requests from a dead replica. If none passes, Envoy tries them all."""
    intervals = dict.fromkeys(
        ("interval", "no_traffic_interval"), f"{required.health_check_interval_seconds}s"
    )
    thresholds = {"healthy_threshold": 1, "unhealthy_threshold": 1}
    check = {"timeout": f"{required.health_check_timeout_seconds}s", **thresholds, **intervals, **kind}
    return {"health_checks": [check], "common_lb_config": {"healthy_panic_threshold": {"value": 1}}}


def _socket(address: str) -> Json:
    host, port = split_address(address)
    return {"socket_address": {"address": "127.0.0.1" if host == "localhost" else host, "port_value": port}}


def _extension(name: str, kind: str, /, **fields: Any) -> Json:
    return {"name": name, "typed_config": _typed(f"extensions.{kind}", **fields)}


def _typed(kind: str, /, **fields: Any) -> Json:
    return {"@type": f"type.googleapis.com/envoy.{kind}", **fields}
