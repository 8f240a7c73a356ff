"""What passes between a client and a provider, which is outside the cluster and trusted with nothing else."""

from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, quote, urlencode

from extproc.config.upstreams import Provider
from extproc.domain.values import Refusal
from extproc.exchange import headers as names
from extproc.exchange.rewriting import HeaderChanges
from extproc.formats.apis import Api

_FRAMING = ("content-type", "content-length", "content-encoding", "transfer-encoding", "connection", "host")
# Envoy matches no route without x-forwarded-proto. The provider's route then removes it.
_REQUEST_HEADERS = frozenset(
    (*_FRAMING, "accept", "user-agent", "anthropic-version", "anthropic-beta", "x-forwarded-proto")
)
# Others name the operator's account, or give its rate limits as if they were the tenant's.
_RESPONSE_HEADERS = frozenset(
    (*_FRAMING, "cache-control", "date", "server", "retry-after", "retry-after-ms", "x-should-retry")
)
# Those of the routes that read a stored response. Any other may hold the client's key.
_QUERY_PARAMETERS = ("after", "include", "include[]", "limit", "order", "starting_after", "stream")


def headers_for_provider(
    provider: Provider, api: Api, path: str, query: str, client_headers: Iterable[str]
) -> HeaderChanges:
    """Selects the provider's route, and gives the request its path and key. All else of the client's goes."""
    assert api.provider_api is not None
    kept_query = urlencode([pair for pair in parse_qsl(query) if pair[0] in _QUERY_PARAMETERS])
    target = provider.path_prefix + quote(path.removeprefix("/v1"))
    setting = {
        names.POOL: provider.route_name,
        ":path": f"{target}?{kept_query}" if kept_query else target,
        **provider.credentials(api.provider_api),
    }
    removing = {*_others(client_headers, _REQUEST_HEADERS), *names.OWNED, *names.CREDENTIALS}
    return HeaderChanges(setting, tuple(sorted(removing - setting.keys())))


def headers_kept_from_client(response_headers: Mapping[str, str]) -> list[str]:
    return _others(response_headers, _RESPONSE_HEADERS)


def check_provider_status(provider: Provider, status: int) -> None:
    """Refuses a response that is about our key. It may quote the key, and is not the client's to mend."""
    if status in (401, 403):
        message = f"The provider `{provider.name}` refused the gateway's credentials, with status {status}."
        raise Refusal(502, "provider_unauthorised", message)


def without_key(provider: Provider, chunk: bytes) -> bytes:
    """Masks the provider's key in a chunk of its response, and keeps the length."""
    key = (provider.api_key or "").encode()
    return chunk.replace(key, b"*" * len(key)) if key else chunk


def _others(headers: Iterable[str], allowed: frozenset[str]) -> list[str]:
    # Envoy lets no processor change its own headers, so it is told to remove them itself.
    return [name for name in headers if name not in allowed and not name.startswith((":", "x-envoy-"))]
