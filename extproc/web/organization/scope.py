"""Finds the project that a path names, as the store has it now, and keeps a change within that project."""

from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from msgspec.structs import replace

from extproc.config.tenants import TenantRules
from extproc.domain.values import Refusal
from extproc.tenants.change import Change, conflict
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.records import TenantRecord
from extproc.tenants.stored import StoredTenants
from extproc.web.organization.wire import not_found

T = TypeVar("T")


class ProjectScope:
    """Every route starts here, so that a replica also answers with what another one has just changed."""

    def __init__(self, directory: TenantDirectory, stored: StoredTenants | None) -> None:
        self._directory = directory
        self._stored = stored

    async def catch_up(self) -> None:
        if self._stored:
            await self._stored.refresh()

    async def read(self, request: web.Request) -> TenantRecord:
        await self.catch_up()
        return self._named_by(request)

    async def create(self, request: web.Request, decide: Callable[[Change], T]) -> T:
        if self._stored is None:
            message = "Making a project needs a store: set `dataDir` (--data-dir) or `database` (--database)."
            raise Refusal(404, "stored_tenants_disabled", message)
        return await self._stored.change(request.remote or "", decide)

    async def change(self, request: web.Request, decide: Callable[[Change, TenantRecord], T]) -> T:
        if self._stored is None:
            self._changeable(request)  # it can only be one of the config file's, or none
        return await self.create(request, lambda change: decide(change, self._changeable(request)))

    async def change_rules(
        self, request: web.Request, revise: Callable[[TenantRules], TenantRules]
    ) -> TenantRecord:
        return await self.change(
            request, lambda change, old: change.update_tenant(old, replace(old, rules=revise(old.rules)))
        )

    def _named_by(self, request: web.Request) -> TenantRecord:
        project_id = request.match_info["project_id"]
        tenant = self._directory.tenant(project_id)
        if tenant is None:
            raise not_found("project", project_id)
        return tenant

    def _changeable(self, request: web.Request) -> TenantRecord:
        tenant = self._named_by(request)
        if self._directory.is_in_config(tenant.id):
            raise conflict(
                "project_read_only", f"`{tenant.name}` is set in the config file. Change it there."
            )
        if tenant.archived_at is not None:
            raise conflict("project_archived", f"`{tenant.name}` is archived, and cannot be changed.")
        return tenant
