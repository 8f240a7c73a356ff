"""What we keep of a request's line and headers, which as a whole hold the client's key."""

import os
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct

from extproc.config.schema import Config
from extproc.domain.values import Request
from extproc.exchange import headers as names
from extproc.formats.apis import Api, canonical_path, find_api
from extproc.formats.engine_controls import SentControl, find_in_head
from extproc.tenants.principal import UNIDENTIFIED


class RequestHead(Struct, kw_only=True):
    """What is known before the body, including the `Api` that the path names."""

    method: str  # empty if Envoy did not show us the headers
    path: str  # as a server will see it
    query: str  # it may hold the client's key, so it is cleared once the request is sent
    authorization: str  # for a prefiller; cleared at once if it was meant for us, or else at the response
    api: Api
    path_id: str  # the model or the response that the path names
    content_type: str
    content_encoding: str
    is_from_anthropic_sdk: bool
    names_rank: bool
    engine_controls: Sequence[SentControl]  # looked for only when enforcing
    header_names: tuple[str, ...]  # kept only if there are providers
    user_agent: str
    client_request_id: str
    traceparent: str
    tracestate: str

    def describe(self, *, batch: bool) -> Request:
        """The request as records show it, with an id of its own."""
        return Request(
            id="req_" + os.urandom(12).hex(),
            received_at=time.time(),
            method=self.method[:16],
            path=self.path[:256],
            operation=self.api.operation,
            dialect=self.api.dialect.name,
            tenant=UNIDENTIFIED.tenant,
            batch=batch,
            user_agent=self.user_agent,
            client_request_id=self.client_request_id,
            traceparent=self.traceparent,
            tracestate=self.tracestate,
        )


def read_head(method: str, uri: str, headers: Mapping[str, str], config: Config) -> RequestHead:
    path = canonical_path(uri)
    api, path_id = find_api(method, path)
    return RequestHead(
        method=method,
        path=path,
        query=uri.partition("?")[2],
        authorization=headers.get("authorization", ""),
        api=api,
        path_id=path_id,
        content_type=headers.get("content-type", ""),
        content_encoding=headers.get("content-encoding", ""),
        is_from_anthropic_sdk="anthropic-version" in headers,
        names_rank=names.RANK in headers,
        engine_controls=find_in_head(uri, headers) if config.enforcing else (),
        header_names=tuple(headers) if config.providers else (),
        user_agent=headers.get("user-agent", "")[:256],
        client_request_id=(headers.get(names.CLIENT_REQUEST_ID) or headers.get(names.REQUEST_ID, ""))[:128],
        traceparent=headers.get("traceparent", "")[:128],
        tracestate=headers.get("tracestate", "")[:512],
    )
