"""Who is calling."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from extproc.config.schema import DEFAULT_NAME, Config
from extproc.domain.values import Refusal

MAX_TENANT_LENGTH = 128


class Caller(NamedTuple):
    tenant: str
    key_name: str = ""


UNIDENTIFIED = Caller("unknown")


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def identify(config: Config, headers: Mapping[str, str]) -> Caller:
    """`headers` has lower-case names, and repeated headers joined by commas."""
    if config.tenant_header:
        tenant = headers.get(config.tenant_header.lower(), "").strip()
        # A comma means two copies, of which one may be the client's own.
        if not tenant or "," in tenant or len(tenant) > MAX_TENANT_LENGTH or not tenant.isprintable():
            raise _unauthorised("missing_tenant", "The gateway did not name one tenant for this request.")
        return Caller(tenant)
    if not config.keys:
        return Caller(DEFAULT_NAME)

    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip()]
    for key in filter(None, offered):
        if found := config.keys.get(key_digest(key)):
            return Caller(found[0].name, found[1])
    if any(offered):
        raise _unauthorised("invalid_api_key", "The API key is not valid.")
    raise _unauthorised("missing_api_key", "Send an API key, as `Authorization: Bearer KEY` or `x-api-key`.")


def check_not_suspended(config: Config, tenant: str) -> None:
    if config.rules_for(tenant).suspended:
        raise Refusal(403, "tenant_suspended", "This tenant is suspended.")


def _unauthorised(code: str, message: str) -> Refusal:
    return Refusal(401, code, message, {"www-authenticate": "Bearer"})
