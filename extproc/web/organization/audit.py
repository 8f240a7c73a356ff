"""The audit log of the changes made through this API, newest first."""

from aiohttp import web

from extproc.domain.ledger import MAX_TIME
from extproc.tenants.records import AuditEvent
from extproc.tenants.stored import AuditQuery, TenantStore
from extproc.web import query
from extproc.web.organization.wire import MAX_PAGE, list_page
from extproc.web.replies import Json


class AuditApi:
    def __init__(self, store: TenantStore | None) -> None:
        self._store = store

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/organization/audit_logs", self.list_events)]

    async def list_events(self, request: web.Request) -> web.Response:
        def bound(name: str, default: int) -> int:
            return query.integer(request, f"effective_at[{name}]", default)

        limit = query.integer(request, "limit", 20, 1, MAX_PAGE)
        asked = AuditQuery(
            limit=limit + 1,
            types=query.several(request, "event_types"),
            tenants=query.several(request, "project_ids"),
            resources=query.several(request, "resource_ids"),
            earliest=max(bound("gte", 0), bound("gt", -1) + 1),
            latest=min(bound("lte", MAX_TIME), bound("lt", MAX_TIME) - 1),
            after=request.query.get("after", ""),
            before=request.query.get("before", ""),
        )
        # There is one admin token, and no users or organizations that an event could belong to.
        by_actor = query.several(request, "actor_ids") or query.several(request, "actor_emails")
        if self._store is None or by_actor or query.flag(request, "tenant_only"):
            return list_page([], has_more=False)
        nearest = await self._store.audit_log(asked)
        shown = [_describe(event) for event in nearest[:limit]]
        return list_page(shown[::-1] if asked.before else shown, len(nearest) > limit)


def _describe(event: AuditEvent) -> Json:
    return {
        "id": event.id,
        "type": event.type,
        "effective_at": event.effective_at,
        "actor": {"type": "session", "session": {"ip_address": event.address}},
        "project": {"id": event.tenant, "name": event.tenant_name},
        event.type: {"id": event.resource, **event.details},
    }
