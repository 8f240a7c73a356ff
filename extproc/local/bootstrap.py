"""Envoy's configuration under `up`: what Envoy Gateway makes of the chart's policies."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from extproc.config.schema import Config
from extproc.domain.address import split_address
from extproc.envoy.messages import LB_NAMESPACE, USAGE_NAMESPACE
from extproc.exchange import headers as names

Json = dict[str, Any]

EXT_PROC = "envoy.filters.http.ext_proc"
BUFFER = "envoy.filters.http.buffer"
API_PREFIXES = ("/v1/files", "/v1/batches", "/files", "/batches")
MAX_PARALLEL = 16384
RETRIES = 2
# On top of the longest time that a request may wait with us.
MESSAGE_TIMEOUT_MARGIN_SECONDS = 10


def bootstrap(directory: Path) -> Json:
    """Listeners and clusters come from files, which Envoy rereads when they are replaced."""

    def from_file(name: str) -> Json:
        return {"resource_api_version": "V3", "path_config_source": {"path": str(directory / name)}}

    return {
        "node": {"id": "extproc-up", "cluster": "extproc-up"},
        "admin": {"address": {"pipe": {"path": str(directory / "admin.sock"), "mode": 0o600}}},
        "dynamic_resources": {
            "lds_config": from_file("listeners.json"),
            "cds_config": from_file("clusters.json"),
        },
    }


def listener(config: Config, listen: str) -> Json:
    manager = _typed(
        "extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="gateway",
        use_remote_address=True,
        normalize_path=True,
        merge_slashes=True,
        path_with_escaped_slashes_action="KEEP_UNCHANGED",  # SDKs send a model's slash as %2F
        server_header_transformation="PASS_THROUGH",
        http2_protocol_options={"initial_stream_window_size": 65536, "max_concurrent_streams": 100},
        early_header_mutation_extensions=[_strip_early(config)],
        route_config={
            "virtual_hosts": [{"name": "gateway", "domains": ["*"], "routes": _routes(config)}],
            # Envoy may read a new pool's route before its cluster, and would then refuse it for good.
            "validate_clusters": False,
        },
        http_filters=[
            _extension(
                BUFFER, "filters.http.buffer.v3.Buffer", max_request_bytes=config.requests.max_body_bytes
            ),
            _processor(config),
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


def clusters(
    pools: Mapping[str, Sequence[str]], grpc: Sequence[str], api: Sequence[str], tls: bool
) -> list[Json]:
    least_request = _extension("least_request", "load_balancing_policies.least_request.v3.LeastRequest")
    override_host = _extension(
        "override_host",
        "load_balancing_policies.override_host.v3.OverrideHost",
        override_host_sources=[{"header": names.DESTINATION}],
        fallback_policy={"policies": [{"typed_extension_config": least_request}]},
    )
    steered = {"load_balancing_policy": {"policies": [{"typed_extension_config": override_host}]}}
    options = "extensions.upstreams.http.v3.HttpProtocolOptions"
    http2 = _typed(options, explicit_http_config={"http2_protocol_options": {}})
    processor = _cluster("extproc", grpc) | {"typed_extension_protocol_options": {f"envoy.{options}": http2}}
    if tls:
        processor["transport_socket"] = _extension(
            "tls",
            "transport_sockets.tls.v3.UpstreamTlsContext",
            common_tls_context={"alpn_protocols": ["h2"]},
        )
    files = _cluster("extproc-api", api)
    if len(grpc) > 1:  # in a cluster, Kubernetes takes an unready replica out
        processor["health_checks"] = [_health_check(grpc_health_check={"service_name": "readiness"})]
        files["health_checks"] = [_health_check(tcp_health_check={})]
    return [processor, files, *(_cluster(f"pool-{name}", pods) | steered for name, pods in pools.items())]


def _processor(config: Config) -> Json:
    return _extension(
        EXT_PROC,
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "extproc"}},
        failure_mode_allow=not config.enforcing,
        message_timeout=f"{config.admission.max_wait_seconds + MESSAGE_TIMEOUT_MARGIN_SECONDS:.3f}s",
        allow_mode_override=True,
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": "BUFFERED",
            "response_header_mode": "SEND",
            "response_body_mode": "STREAMED",
        },
        response_attributes=["upstream.address"],
        metadata_options={"receiving_namespaces": {"untyped": [USAGE_NAMESPACE, LB_NAMESPACE]}},
    )


def _routes(config: Config) -> list[Json]:
    off = _typed("config.route.v3.FilterConfig", disabled=True)
    routes: list[Json] = [
        {
            "match": {"path_separated_prefix": prefix},
            "route": {"cluster": "extproc-api", "timeout": "0s"},
            "typed_per_filter_config": {EXT_PROC: off, BUFFER: off},
        }
        for prefix in API_PREFIXES
    ]
    for pool in config.pools:
        header = {"name": names.POOL, "string_match": {"exact": pool.name}}
        routes.append({"match": {"prefix": "/", "headers": [header]}, "route": _to_pool(pool.name)})
    # Every request matches this one first, and keeps it if we name no pool.
    first_pool = config.pools[0].name if config.pools else "none"
    return [*routes, {"match": {"prefix": "/"}, "route": _to_pool(first_pool)}]


def _to_pool(name: str) -> Json:
    previous_hosts = _extension("previous_hosts", "retry.host.previous_hosts.v3.PreviousHostsPredicate")
    return {
        "cluster": f"pool-{name}",
        "timeout": "0s",
        "idle_timeout": "900s",
        "retry_policy": {
            "retry_on": "connect-failure,reset-before-request,retriable-status-codes",
            "retriable_status_codes": [503],
            "num_retries": RETRIES,
            "retry_host_predicate": [previous_hosts],
            "host_selection_retry_max_attempts": 5,
        },
    }


def _strip_early(config: Config) -> Json:
    # `up` has no authentication of its own, so a tenant header can only come from a proxy in front of it.
    owned = [name for name in names.OWNED if name != (config.tenant_header or "").lower()]
    kind = "http.early_header_mutation.header_mutation.v3.HeaderMutation"
    return _extension("strip", kind, mutations=[{"remove": name} for name in owned])


def _cluster(name: str, addresses: Sequence[str]) -> Json:
    limits = ("max_connections", "max_pending_requests", "max_requests", "max_retries")
    members = [{"endpoint": {"address": _socket(address)}} for address in addresses]
    return _typed(
        "config.cluster.v3.Cluster",
        name=name,
        type="STATIC",
        connect_timeout="1s",
        per_connection_buffer_limit_bytes=32768,
        circuit_breakers={"thresholds": [dict.fromkeys(limits, MAX_PARALLEL)]},
        load_assignment={"cluster_name": name, "endpoints": [{"lb_endpoints": members}]},
    )


def _health_check(**kind: Json) -> Json:
    intervals = dict.fromkeys(("interval", "no_traffic_interval", "unhealthy_interval"), "0.25s")
    return {"timeout": "5s", "healthy_threshold": 1, "unhealthy_threshold": 1, **intervals, **kind}


def _socket(address: str) -> Json:
    host, port = split_address(address)
    return {"socket_address": {"address": "127.0.0.1" if host == "localhost" else host, "port_value": port}}


def _extension(name: str, kind: str, /, **fields: Any) -> Json:
    return {"name": name, "typed_config": _typed(f"extensions.{kind}", **fields)}


def _typed(kind: str, /, **fields: Any) -> Json:
    return {"@type": f"type.googleapis.com/envoy.{kind}", **fields}
