"""When each key was last used: noted in memory by a request, and written to the store later."""

from collections.abc import Collection
from contextlib import suppress

from extproc.domain.storage import StoreUnavailable
from extproc.tenants.records import KeyRecord
from extproc.tenants.stored import TenantStore

SAVE_SECONDS = 10


class KeyUse:
    """Holds at most one time for each key. Without a store, it knows only of this process's requests."""

    def __init__(self, store: TenantStore | None = None) -> None:
        self._store = store
        self._unsaved: dict[tuple[str, str], int] = {}

    def note(self, key: KeyRecord, now: float) -> None:
        self._unsaved[key.tenant, key.id] = int(now)

    async def last_used_at(self, tenant_id: str, key_ids: Collection[str]) -> dict[str, int | None]:
        unsaved = {key_id: self._unsaved.get((tenant_id, key_id), 0) for key_id in key_ids}
        saved = await self._store.last_use(tenant_id, key_ids) if self._store else {}
        return {key_id: max(unsaved[key_id], saved.get(key_id, 0)) or None for key_id in key_ids}

    async def save(self) -> None:
        if not (self._store and self._unsaved):
            return
        saving = dict(self._unsaved)
        with suppress(StoreUnavailable):
            await self._store.note_use(saving)
            self._unsaved = dict(self._unsaved.items() - saving.items())
