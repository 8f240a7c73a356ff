"""Files, in chunks. To delete one is to let it expire at once; the sweep then frees its space."""

from msgspec.structs import asdict
from sqlalchemy import ColumnElement, Connection, Table, delete, func, insert, select, update

from extproc.domain.batches import File, Page
from extproc.domain.ledger import DAY
from extproc.domain.storage import storable
from extproc.domain.values import Refusal
from extproc.store import rows
from extproc.store.database import Tables, reads, writes
from extproc.store.schema import batch_lines, batches, file_chunks, files
from extproc.store.space import check_space

MAX_FILES = 10_000  # of one tenant
# What an upload leaves behind when its process dies goes after this long.
ABANDONED_SECONDS = 600
BATCH_RECORD_SECONDS = 90 * DAY


class SqlFiles(Tables):
    """The `FileStore` in SQL."""

    @writes
    def append(self, db: Connection, file: File, position: int, data: bytes, quota: int) -> None:
        if position == 0:
            count = select(func.count()).where(files.c.tenant == file.tenant, rows.is_unexpired())
            if db.execute(count).scalar_one() >= MAX_FILES:
                raise Refusal(413, "too_many_files", f"You already have {MAX_FILES} files. Delete some.")
            db.execute(insert(files).values(**asdict(file), visible=False))
        progress = {"size": position + len(data), "expires_at": rows.now() + ABANDONED_SECONDS}
        db.execute(update(files).where(files.c.id == file.id).values(progress))
        rows.check_quota(db, file.tenant, quota)
        db.execute(insert(file_chunks), {"file_id": file.id, "position": position, "data": data})
        check_space(db, self.database.measure_space(db))

    @writes
    def publish(self, db: Connection, file: File) -> None:
        db.execute(update(files).where(files.c.id == file.id).values(**asdict(file), visible=True))

    @reads
    def find(self, db: Connection, tenant: str, file_id: str) -> File | None:
        found = rows.read_page(db, files, File, Page(1), _visible_to(tenant), files.c.id == storable(file_id))
        return found[0] if found else None

    @reads
    def newest(self, db: Connection, tenant: str, purpose: str, page: Page) -> list[File]:
        wanted = [files.c.purpose == storable(purpose)] if purpose else []
        return rows.read_page(db, files, File, page, _visible_to(tenant), *wanted)

    @reads
    def read(self, db: Connection, file: File, cursor: int) -> tuple[bytes, int]:
        if file.batch_id and file.line_state:
            lines = rows.read_lines(db, file.batch_id, file.line_state, "number", cursor)
            return b"".join(line.data for line in lines), lines[-1].number if lines else cursor
        at = (file_chunks.c.file_id == file.id, file_chunks.c.position == cursor)
        data = db.scalar(select(file_chunks.c.data).where(*at)) or b""
        return data, cursor + len(data)

    @writes
    def discard(self, db: Connection, file: File) -> None:
        db.execute(update(files).where(files.c.id == file.id).values(visible=False, expires_at=0))

    @writes
    def sweep(self, db: Connection) -> bool:
        """Frees a little of what has expired, and says whether there may be more."""
        unread = select(batches.c.input_file_id).where(rows.is_unfinished, batches.c.total == 0)
        expired = select(files).where(files.c.expires_at <= rows.now(), files.c.id.not_in(unread))
        file = db.execute(expired.limit(1).with_for_update(skip_locked=True)).first()
        if file is None:
            long_ago = rows.now() - BATCH_RECORD_SECONDS
            ended_at = func.coalesce(*(batches.c[f"{end}_at"] for end in _ENDINGS))
            db.execute(delete(batches).where(~rows.is_unfinished, ended_at < long_ago))
            return False
        # Deleting takes as much room in SQLite's log as it frees.
        if file.batch_id:
            of_batch = (batch_lines.c.batch_id == file.batch_id) & (batch_lines.c.state == file.line_state)
            count = len(rows.read_lines(db, file.batch_id, file.line_state, "sort_key", b""))
            deleted = _delete_some(db, batch_lines, of_batch, "sort_key", max(1, count))
        else:
            deleted = _delete_some(db, file_chunks, file_chunks.c.file_id == file.id, "position", 8)
        if not deleted:
            db.execute(delete(files).where(files.c.id == file.id))
        return True


_ENDINGS = ("completed", "failed", "expired", "cancelled")


def _visible_to(tenant: str) -> ColumnElement[bool]:
    return (files.c.tenant == tenant) & files.c.visible & rows.is_unexpired()


def _delete_some(db: Connection, table: Table, where: ColumnElement[bool], key: str, count: int) -> int:
    first = db.scalars(select(table.c[key]).where(where).order_by(table.c[key]).limit(count)).all()
    return db.execute(delete(table).where(where, table.c[key] <= first[-1])).rowcount if first else 0
