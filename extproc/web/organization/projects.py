"""Projects and their model permissions. A tenant's keys in the config file are a project's extra members."""

from typing import Any, Literal

from aiohttp import web
from msgspec import to_builtins
from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.config.section import Name
from extproc.config.tenants import NamedTenant, TenantRules
from extproc.tenants.change import Change, members_of, name_taken
from extproc.tenants.directory import TenantDirectory
from extproc.tenants.records import TenantRecord
from extproc.web import query
from extproc.web.organization.scope import ProjectScope
from extproc.web.organization.wire import PROJECT, PROJECTS, Params, checked, list_page, page_of, read_body
from extproc.web.replies import Json, json_page


class ModelPermissions(Params, frozen=True):
    mode: Literal["allow_list", "deny_list"]
    model_ids: tuple[Name, ...]


class ProjectsApi:
    def __init__(self, config: LiveConfig, directory: TenantDirectory, scope: ProjectScope) -> None:
        self._config = config
        self._directory = directory
        self._scope = scope

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(PROJECTS, self.list_projects),
            web.post(PROJECTS, self.create),
            web.get(PROJECT, self.retrieve),
            web.post(PROJECT, self.update),
            web.post(f"{PROJECT}/archive", self.archive),
            web.get(f"{PROJECT}/model_permissions", self.retrieve_permissions),
            web.post(f"{PROJECT}/model_permissions", self.update_permissions),
            web.delete(f"{PROJECT}/model_permissions", self.delete_permissions),
        ]

    async def list_projects(self, request: web.Request) -> web.Response:
        await self._scope.catch_up()
        name = request.query.get("name")
        tenants = {
            tenant.id: tenant
            for tenant in self._directory.tenants(include_archived=query.flag(request, "include_archived"))
            if name in (None, tenant.name)
        }
        ids, has_more = page_of(request, tenants)
        return list_page([self._describe(tenants[each]) for each in ids], has_more)

    async def create(self, request: web.Request) -> web.Response:
        name, rules, labels = self._settings(await read_body(request, dict[str, Any]), None)
        tenant = await self._scope.create(request, lambda change: change.create_tenant(name, rules, labels))
        return json_page(self._describe(tenant))

    async def retrieve(self, request: web.Request) -> web.Response:
        return json_page(self._describe(await self._scope.read(request)))

    async def update(self, request: web.Request) -> web.Response:
        given = await read_body(request, dict[str, Any])

        def decide(change: Change, old: TenantRecord) -> TenantRecord:
            name, rules, labels = self._settings(given, old)
            return change.update_tenant(old, replace(old, name=name, rules=rules, labels=labels))

        return json_page(self._describe(await self._scope.change(request, decide)))

    async def archive(self, request: web.Request) -> web.Response:
        return json_page(self._describe(await self._scope.change(request, Change.archive_tenant)))

    async def retrieve_permissions(self, request: web.Request) -> web.Response:
        return _permissions_of(await self._scope.read(request))

    async def update_permissions(self, request: web.Request) -> web.Response:
        asked = await read_body(request, ModelPermissions)
        allowed, denied = (asked.model_ids, ()) if asked.mode == "allow_list" else (None, asked.model_ids)
        return _permissions_of(await self._set_permissions(request, allowed, denied))

    async def delete_permissions(self, request: web.Request) -> web.Response:
        await self._set_permissions(request, None, ())
        return json_page({"object": "project.model_permissions.deleted", "deleted": True})

    async def _set_permissions(
        self, request: web.Request, allowed: tuple[str, ...] | None, denied: tuple[str, ...]
    ) -> TenantRecord:
        return await self._scope.change_rules(
            request, lambda rules: replace(rules, models=allowed, denied_models=denied)
        )

    def _settings(self, given: Json, old: TenantRecord | None) -> tuple[str, TenantRules, dict[str, str]]:
        """A member that is left out stays. One that is null returns to its default, but for the name."""
        members = given
        if old:
            name = old.name if given.get("name") is None else given["name"]
            members = to_builtins(old.rules) | {"labels": old.labels} | given | {"name": name}
        new = checked({key: value for key, value in members.items() if value is not None}, NamedTenant)
        if self._directory.is_in_config(new.name) and not (old and old.name == new.name):
            raise name_taken(new.name)
        if "providers" in given:
            for provider in new.providers:
                if provider not in self._config.current.providers_by_name:
                    raise query.invalid(f"`{provider}` is not one of the config file's `providers`.")
        return new.name, new.rules, new.labels

    def _describe(self, tenant: TenantRecord) -> Json:
        return {
            "id": tenant.id,
            "object": "organization.project",
            "name": tenant.name,
            "created_at": tenant.created_at,
            "archived_at": tenant.archived_at,
            "status": "active" if tenant.archived_at is None else "archived",
            "read_only": self._directory.is_in_config(tenant.id),
            "labels": tenant.labels,
            **members_of(tenant.rules),
        }


def _permissions_of(tenant: TenantRecord) -> web.Response:
    """A tenant that may use every model has an empty deny list."""
    rules = tenant.rules
    mode, ids = ("deny_list", rules.denied_models) if rules.models is None else ("allow_list", rules.models)
    return json_page({"object": "project.model_permissions", "mode": mode, "model_ids": ids})
