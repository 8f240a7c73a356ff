"""OpenAI's Files API. Content is streamed both ways."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError
from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.config.tuning import MIB
from extproc.domain.batches import FILE_LIFETIME_SECONDS, File, FileStore, Page, new_id
from extproc.domain.storage import StoreUnavailable, storable
from extproc.domain.values import Refusal
from extproc.tenants.directory import TenantDirectory
from extproc.web import query
from extproc.web.callers import caller_of
from extproc.web.replies import Json, list_reply

PURPOSES = ("batch", "assistants", "fine-tune", "vision", "user_data", "evals")
MAX_FILE_BYTES = 512 * MIB
MAX_TRANSFERS_OF_A_TENANT = 32
MAX_TRANSFERS = 128
MAX_FORM_FIELDS = 16
MAX_FIELD_BYTES = 1024
CHUNK_BYTES = 256 * 1024
CHUNK_SECONDS = 120


class FilesApi:
    """The routes under `/files`. A tenant sees only its own."""

    def __init__(self, config: LiveConfig, directory: TenantDirectory, store: FileStore) -> None:
        self._config = config
        self._directory = directory
        self._store = store
        self._transfers: list[str] = []  # the tenant of each one that is under way

    def routes(self, prefix: str) -> list[web.RouteDef]:
        return [
            web.post(f"{prefix}/files", self.upload),
            web.get(f"{prefix}/files", self.index),
            web.get(f"{prefix}/files/{{id}}", self.get),
            web.get(f"{prefix}/files/{{id}}/content", self.content, allow_head=False),
            web.delete(f"{prefix}/files/{{id}}", self.delete),
        ]

    async def upload(self, request: web.Request) -> web.Response:
        tenant = caller_of(request, self._directory).tenant
        _check_size((request.content_length or 0) - MIB)  # the form adds a little
        draft = File(id=new_id("file-"), tenant=tenant, created_at=int(time.time()))
        with self._transfer(tenant):
            try:
                file = await self._receive(request, draft)
                await self._store.publish(file)
            except BaseException:
                with suppress(StoreUnavailable):
                    await self._store.discard(draft)
                raise
        return web.json_response(_described(file))

    async def index(self, request: web.Request) -> web.Response:
        tenant = caller_of(request, self._directory).tenant
        limit = query.integer(request, "limit", 10_000, 1, 10_000)
        oldest_first = query.choice(request, "order", ("asc", "desc")) == "asc"
        page = Page(limit + 1, request.query.get("after", ""), oldest_first)
        found = await self._store.newest(tenant, request.query.get("purpose", ""), page)
        return await list_reply(found, limit, _described)

    async def get(self, request: web.Request) -> web.Response:
        return web.json_response(_described(await self._named_in(request)))

    async def content(self, request: web.Request) -> web.StreamResponse:
        file = await self._named_in(request)
        with self._transfer(file.tenant):
            return await self._send(request, file)

    async def delete(self, request: web.Request) -> web.Response:
        file = await self._named_in(request)
        await self._store.discard(file)
        return web.json_response({"id": file.id, "object": "file", "deleted": True})

    async def _named_in(self, request: web.Request) -> File:
        return await find_file(
            self._store, caller_of(request, self._directory).tenant, request.match_info["id"]
        )

    @contextmanager
    def _transfer(self, tenant: str) -> Iterator[None]:
        """Counts an upload or a download while it runs, or refuses it if there are too many."""
        if (
            len(self._transfers) >= MAX_TRANSFERS
            or self._transfers.count(tenant) >= MAX_TRANSFERS_OF_A_TENANT
        ):
            message = "Too many uploads and downloads are under way."
            raise Refusal(429, "too_many_transfers", message, {"retry-after": "2"})
        self._transfers.append(tenant)
        try:
            yield
        finally:
            self._transfers.remove(tenant)

    async def _send(self, request: web.Request, file: File) -> web.StreamResponse:
        piece, cursor = await self._store.read(file, 0)
        headers = {"content-type": "application/octet-stream", "x-content-type-options": "nosniff"}
        response = web.StreamResponse(headers=headers | {"content-length": str(file.size)})
        sent = 0
        with suppress(OSError):  # the client left, or the database did
            await response.prepare(request)
            while piece:
                async with asyncio.timeout(CHUNK_SECONDS):
                    await response.write(piece)
                sent += len(piece)
                piece, cursor = await self._store.read(file, cursor)
        if sent < file.size and request.transport:
            request.transport.abort()  # so that no client takes a part for the whole
        return response

    async def _receive(self, request: web.Request, file: File) -> File:
        form: dict[str, str] = {}
        if request.content_type != "multipart/form-data":
            raise query.invalid("Send multipart/form-data, with the fields `file` and `purpose`.")
        try:
            async with asyncio.timeout(CHUNK_SECONDS) as stall_timeout:
                async for part in await request.multipart():
                    if (
                        not isinstance(part, BodyPartReader)
                        or part.name in form
                        or len(form) >= MAX_FORM_FIELDS
                    ):
                        raise query.invalid("The form repeats a field, nests one, or has too many.")
                    if part.name == "file":
                        form["file"] = storable(part.filename or "upload")
                        file = replace(file, size=await self._store_content(part, file, stall_timeout))
                    else:
                        value = await _read_up_to(part, MAX_FIELD_BYTES)
                        if len(value) >= MAX_FIELD_BYTES:
                            raise query.invalid(f"A field other than `file` is over {MAX_FIELD_BYTES} bytes.")
                        form[part.name or ""] = value.decode(errors="replace")
        except (ValueError, AssertionError, HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise query.invalid("The multipart form is malformed or cut short.") from None
        except TimeoutError:
            raise Refusal(
                408, "upload_too_slow", f"The upload stalled for {CHUNK_SECONDS} seconds."
            ) from None
        if "file" not in form:
            raise query.invalid("The form has no `file`.")
        if form.get("purpose") not in PURPOSES:
            raise query.invalid(f"`purpose` must be one of: {', '.join(PURPOSES)}.")
        return replace(file, filename=form["file"], purpose=form["purpose"], expires_at=_expiry(file, form))

    async def _store_content(self, part: BodyPartReader, file: File, stall_timeout: asyncio.Timeout) -> int:
        size = 0
        while (chunk := await _read_up_to(part, CHUNK_BYTES)) or not size:
            _check_size(size + len(chunk))
            await self._store.append(file, size, chunk, self._config.current.batches.quota_bytes)
            stall_timeout.reschedule(asyncio.get_running_loop().time() + CHUNK_SECONDS)
            size += len(chunk)
            if not chunk:
                break
        return size


async def find_file(store: FileStore, tenant: str, file_id: str) -> File:
    if file := await store.find(tenant, file_id):
        return file
    raise Refusal(404, "file_not_found", f"The file `{storable(file_id[:100])}` does not exist.")


async def _read_up_to(part: BodyPartReader, size: int) -> bytes:
    """Reads a form's part until it ends or at least `size` bytes have come."""
    data = bytearray()
    while len(data) < size and not part.at_eof():
        data += await part.read_chunk(CHUNK_BYTES // 4)
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Refusal(413, "file_too_large", f"A file may have at most {MAX_FILE_BYTES // MIB} MB.")


def _expiry(file: File, form: dict[str, str]) -> int | None:
    seconds = form.get("expires_after[seconds]")
    if seconds is None:
        return file.created_at + FILE_LIFETIME_SECONDS if form["purpose"] == "batch" else None
    if form.get("expires_after[anchor]", "created_at") != "created_at":
        raise query.invalid("`expires_after[anchor]` must be created_at.")
    if not (seconds.isdecimal() and 1 <= int(seconds) <= FILE_LIFETIME_SECONDS):
        raise query.invalid(f"`expires_after[seconds]` must be from 1 to {FILE_LIFETIME_SECONDS}.")
    return file.created_at + int(seconds)


def _described(file: File) -> Json:
    shown = {name: getattr(file, name) for name in ("id", "filename", "purpose", "created_at", "expires_at")}
    return {"object": "file", **shown, "bytes": file.size, "status": "processed"}
