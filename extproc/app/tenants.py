"""Wires the tenants in the store, the admin API that changes them, and what a tenant can read of itself."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import structlog
from prometheus_client import CollectorRegistry

from extproc.app.context import AppContext
from extproc.app.lifecycle import Lifecycle
from extproc.config import LiveConfig
from extproc.domain.ledger import Ledger
from extproc.telemetry import export_value
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.key_use import SAVE_SECONDS, KeyUse
from extproc.tenants.stored import POLL_SECONDS, StoredTenants, TenantStore
from extproc.usage.limits import Limiter
from extproc.web.availability import while_available
from extproc.web.me import MeApi
from extproc.web.organization.audit import AuditApi
from extproc.web.organization.keys import KeysApi
from extproc.web.organization.limits import ProjectLimitsApi
from extproc.web.organization.projects import ProjectsApi
from extproc.web.organization.scope import ProjectScope
from extproc.web.organization.spend import SpendLimits
from extproc.web.usage import UsageApi

if TYPE_CHECKING:
    from extproc.store.database import Database

log = structlog.get_logger()


@dataclass(frozen=True)
class TenantSources:
    """The directory, and what stands behind it. Only the admin API needs more than the directory."""

    directory: TenantDirectory
    key_use: KeyUse
    stored: StoredTenants | None = None
    store: TenantStore | None = None


def build_tenant_sources(
    config: LiveConfig, lifecycle: Lifecycle, metrics: CollectorRegistry, database: "Database | None"
) -> TenantSources:
    if database is None:
        key_use = KeyUse()
        return TenantSources(TenantDirectory(config, key_use=key_use), key_use)
    from extproc.store.tenants import SqlTenants

    store = SqlTenants(database)
    stored = StoredTenants(store)
    key_use = KeyUse(store)
    directory = TenantDirectory(config, stored, key_use)
    directory.subscribe(partial(_warn_of_unasked_keys, config, stored))
    lifecycle.at_start(stored.poll)
    lifecycle.spawn(partial(_repeat, stored.poll, POLL_SECONDS))
    lifecycle.at_stop(key_use.save)
    lifecycle.spawn(partial(_repeat, key_use.save, SAVE_SECONDS))
    lifecycle.add_readiness_check(
        lambda: "reading the tenants from the database" if directory.awaits_store else ""
    )
    help = "Time since this replica last saw the store's tenants. A revocation may be this late."
    export_value(metrics, "extproc_stored_tenants_age_seconds", help, lambda: stored.age_seconds)
    return TenantSources(directory, key_use, stored, store)


def add_tenant_routes(
    context: AppContext, sources: TenantSources, limiter: Limiter, ledger: Ledger | None
) -> None:
    config = context.config
    directory = sources.directory
    scope = ProjectScope(directory, sources.stored)
    spend_limits = SpendLimits(config, limiter)
    for api in (
        ProjectsApi(config, directory, scope),
        KeysApi(config, directory, scope, spend_limits, sources.key_use),
        ProjectLimitsApi(scope, context.catalog, spend_limits, limiter),
        AuditApi(sources.store),
    ):
        context.admin.add_routes(while_available(api.routes()))
    usage = UsageApi(config, ledger, directory) if ledger else None
    context.api.add_routes(
        while_available(MeApi(config, directory, context.catalog, limiter, usage).routes())
    )


def _warn_of_unasked_keys(config: LiveConfig, stored: StoredTenants, changed_tenant: str | None) -> None:
    """Looks only when the config or the whole store has been read."""
    if changed_tenant is None and config.current.auth_mode == "none" and stored.index.keys_by_digest:
        log.warning("the store has keys, but the gateway is open to everyone; set `auth: keys`")


async def _repeat(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        await step()
