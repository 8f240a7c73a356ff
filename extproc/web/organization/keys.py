"""Service accounts and their API keys."""

import asyncio
import time
from collections.abc import Sequence
from typing import Annotated, Literal

from aiohttp import web
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.config.tenants import Limit, TenantName
from extproc.domain.ledger import DAY
from extproc.tenants.change import Change, conflict
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.key_use import KeyUse
from extproc.tenants.records import KeyRecord, ServiceAccount, TenantRecord
from extproc.web import query
from extproc.web.organization.scope import ProjectScope
from extproc.web.organization.spend import SpendLimit, SpendLimits
from extproc.web.organization.wire import PROJECT, Params, list_page, not_found, page_of, read_body
from extproc.web.replies import Json, json_page

ACCOUNTS = PROJECT + "/service_accounts"
ACCOUNT = ACCOUNTS + "/{account_id}"
KEY = PROJECT + "/api_keys/{key_id}"

Lifetime = Annotated[int, Meta(ge=1, le=100 * 366 * DAY)]


class KeyTerms(Params, frozen=True):
    """What can be set on a key. A member that is left out stays as it is, and one that is null is lifted."""

    expires_in_seconds: Lifetime | UnsetType | None = UNSET
    spend_limit: SpendLimit | UnsetType | None = UNSET
    limits: tuple[Limit, ...] | UnsetType | None = UNSET
    scopes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.scopes:
            raise ValueError("This gateway has no `scopes`: a key may do all that its project may")


class NewKey(KeyTerms, frozen=True):
    name: TenantName | None = None


class NewAccount(KeyTerms, frozen=True, kw_only=True):
    name: TenantName
    create_service_account_only: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.create_service_account_only and (self.expires_in_seconds or self.spend_limit or self.limits):
            raise ValueError("`create_service_account_only` makes no key that could expire or have a limit")


class AccountUpdate(Params, frozen=True):
    name: TenantName | None = None
    role: Literal["member", "owner"] | None = None


class KeysApi:
    def __init__(
        self,
        config: LiveConfig,
        directory: TenantDirectory,
        scope: ProjectScope,
        spend_limits: SpendLimits,
        key_use: KeyUse,
    ) -> None:
        self._config = config
        self._directory = directory
        self._scope = scope
        self._spend_limits = spend_limits
        self._key_use = key_use

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(ACCOUNTS, self.list_accounts),
            web.post(ACCOUNTS, self.create_account),
            web.get(ACCOUNT, self.retrieve_account),
            web.post(ACCOUNT, self.update_account),
            web.delete(ACCOUNT, self.delete_account),
            web.post(f"{ACCOUNT}/api_keys", self.create_key),
            web.get(f"{PROJECT}/api_keys", self.list_keys),
            web.get(KEY, self.retrieve_key),
            web.post(KEY, self.update_key),
            web.delete(KEY, self.delete_key),
        ]

    async def list_accounts(self, request: web.Request) -> web.Response:
        tenant = await self._scope.read(request)
        accounts = self._directory.index_of(tenant.id).accounts_of(tenant.id)
        ids, has_more = page_of(request, (each.id for each in accounts.values() if _exists(tenant, each)))
        return list_page([_describe_account(accounts[each]) for each in ids], has_more)

    async def create_account(self, request: web.Request) -> web.Response:
        asked = await read_body(request, NewAccount)

        def decide(
            change: Change, tenant: TenantRecord
        ) -> tuple[ServiceAccount, tuple[KeyRecord, str] | None]:
            if asked.create_service_account_only:
                return change.create_account(tenant, asked.name, "none"), None
            account = change.create_account(tenant, asked.name, "member")
            return account, self._make_key(change, tenant, account, asked.name, asked)

        account, made = await self._scope.change(request, decide)
        api_key = await self._describe_new_key(*made) if made else None
        return json_page(_describe_account(account) | {"api_key": api_key})

    async def retrieve_account(self, request: web.Request) -> web.Response:
        return json_page(_describe_account(self._account(request, await self._scope.read(request))))

    async def update_account(self, request: web.Request) -> web.Response:
        asked = await read_body(request, AccountUpdate)

        def decide(change: Change, tenant: TenantRecord) -> ServiceAccount:
            old = self._account(request, tenant)
            new = replace(old, name=asked.name or old.name, role=asked.role or old.role)
            return change.update_account(tenant, old, new)

        return json_page(_describe_account(await self._scope.change(request, decide)))

    async def delete_account(self, request: web.Request) -> web.Response:
        await self._scope.change(
            request, lambda change, tenant: change.delete_account(tenant, self._account(request, tenant))
        )
        return _deleted("service_account", request.match_info["account_id"])

    async def create_key(self, request: web.Request) -> web.Response:
        asked = await read_body(request, NewKey)

        def decide(change: Change, tenant: TenantRecord) -> tuple[KeyRecord, str]:
            account = self._account(request, tenant)
            return self._make_key(change, tenant, account, asked.name or account.name, asked)

        return json_page(await self._describe_new_key(*await self._scope.change(request, decide)))

    async def list_keys(self, request: web.Request) -> web.Response:
        tenant = await self._scope.read(request)
        status = query.choice(request, "status", ("active", "inactive", "all"))
        access = query.choice(request, "owner_project_access", ("active", "inactive", "any"), "any")
        now = time.time()

        def is_wanted(key: KeyRecord) -> bool:
            if access not in ("any", self._owner_access(tenant, key)):
                return False
            return status in ("all", _status(tenant, key, now)) if status else key.revoked_at is None

        keys = self._directory.index_of(tenant.id).keys_of(tenant.id)
        ids, has_more = page_of(request, (key.id for key in keys.values() if is_wanted(key)))
        return list_page(await self._describe_keys(tenant, [keys[each] for each in ids]), has_more)

    async def retrieve_key(self, request: web.Request) -> web.Response:
        tenant = await self._scope.read(request)
        key = self._key(request, tenant, even_if_revoked=query.flag(request, "include_disabled"))
        [described] = await self._describe_keys(tenant, [key])
        return json_page(described)

    async def update_key(self, request: web.Request) -> web.Response:
        asked = await read_body(request, KeyTerms)

        def decide(change: Change, tenant: TenantRecord) -> tuple[TenantRecord, KeyRecord]:
            old = self._key(request, tenant)
            expires_at = _expiry(asked, old.expires_at, change.now)
            new = replace(old, limits=self._limits(asked, old.limits), expires_at=expires_at)
            return tenant, change.update_key(tenant, old, new)

        tenant, key = await self._scope.change(request, decide)
        [described] = await self._describe_keys(tenant, [key])
        return json_page(described)

    async def delete_key(self, request: web.Request) -> web.Response:
        await self._scope.change(
            request, lambda change, tenant: change.revoke_key(tenant, self._key(request, tenant))
        )
        return _deleted("api_key", request.match_info["key_id"])

    def _account(self, request: web.Request, tenant: TenantRecord) -> ServiceAccount:
        account_id = request.match_info["account_id"]
        account = self._directory.index_of(tenant.id).accounts_of(tenant.id).get(account_id)
        if account is None or not _exists(tenant, account):
            raise not_found("service_account", account_id)
        return account

    def _key(self, request: web.Request, tenant: TenantRecord, even_if_revoked: bool = False) -> KeyRecord:
        key_id = request.match_info["key_id"]
        key = self._directory.index_of(tenant.id).keys_of(tenant.id).get(key_id)
        if key is None or not (key.revoked_at is None or even_if_revoked):
            raise not_found("api_key", key_id)
        return key

    def _make_key(
        self, change: Change, tenant: TenantRecord, account: ServiceAccount, name: str, terms: KeyTerms
    ) -> tuple[KeyRecord, str]:
        config = self._config.current
        if config.auth_mode != "keys" or config.meter_only:
            message = "This gateway asks for no key, so a key would guard nothing. Set `auth: keys` first."
            raise conflict("keys_not_required", message)
        return change.create_key(
            tenant, account, name, self._limits(terms, ()), _expiry(terms, None, change.now)
        )

    def _limits(self, terms: KeyTerms, limits: tuple[Limit, ...]) -> tuple[Limit, ...]:
        if terms.limits is not UNSET:
            limits = terms.limits or ()
        if terms.spend_limit and not self._keys_have_spend_limit:
            raise query.invalid("A key's `spend_limit` can only be in USD. Put a `spend` in its `limits`.")
        if terms.spend_limit is UNSET or (terms.spend_limit is None and terms.limits):
            return limits
        return self._spend_limits.set_in(limits, terms.spend_limit)

    @property
    def _keys_have_spend_limit(self) -> bool:
        """The SDK's type for a key's spend limit allows no other currency."""
        return self._spend_limits.currency == "USD"

    def _owner(self, key: KeyRecord) -> ServiceAccount | None:
        return self._directory.index_of(key.tenant).accounts_of(key.tenant).get(key.account)

    def _owner_access(self, tenant: TenantRecord, key: KeyRecord) -> str:
        owner = self._owner(key)
        return "active" if owner is None or _exists(tenant, owner) else "inactive"

    async def _describe_new_key(self, key: KeyRecord, secret: str) -> Json:
        kind = "organization.project.service_account.api_key"
        return await self._describe_terms(key) | {"object": kind, "value": secret}

    async def _describe_keys(self, tenant: TenantRecord, keys: Sequence[KeyRecord]) -> list[Json]:
        last_used_at = await self._key_use.last_used_at(tenant.id, [key.id for key in keys])
        described = []
        for key, terms in zip(keys, await asyncio.gather(*map(self._describe_terms, keys)), strict=True):
            owner = self._owner(key)
            state = {
                "object": "organization.project.api_key",
                "redacted_value": f"sk-...{key.last_characters}" if owner else f"sha256:{key.digest[:8]}...",
                "owner": {"type": "service_account", "service_account": _describe_account(owner)}
                if owner
                else {},
                "owner_project_access": self._owner_access(tenant, key),
                "status": _status(tenant, key, time.time()),
                "last_used_at": last_used_at[key.id],
                "deleted_at": key.revoked_at,
            }
            described.append(terms | state)
        return described

    async def _describe_terms(self, key: KeyRecord) -> Json:
        spend_limit = None
        if self._keys_have_spend_limit:
            spend_limit = await self._spend_limits.describe(key.limits, key.tenant, key.id)
        return {
            "id": key.id,
            "name": key.name,
            "created_at": key.created_at,
            "expires_at": key.expires_at,
            "spend_limit": spend_limit,
            "limits": key.limits,
        }


def _exists(tenant: TenantRecord, account: ServiceAccount) -> bool:
    return account.deleted_at is None and tenant.archived_at is None


def _status(tenant: TenantRecord, key: KeyRecord, now: float) -> str:
    return "active" if key.is_active(now) and tenant.archived_at is None else "inactive"


def _expiry(terms: KeyTerms, expires_at: int | None, now: int) -> int | None:
    if terms.expires_in_seconds is UNSET:
        return expires_at
    return None if terms.expires_in_seconds is None else now + terms.expires_in_seconds


def _describe_account(account: ServiceAccount) -> Json:
    return {
        "id": account.id,
        "object": "organization.project.service_account",
        "name": account.name,
        "role": account.role,
        "created_at": account.created_at,
    }


def _deleted(kind: str, its_id: str) -> web.Response:
    return json_page({"id": its_id, "object": f"organization.project.{kind}.deleted", "deleted": True})
