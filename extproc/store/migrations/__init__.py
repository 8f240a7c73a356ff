"""Brings a database to this release's format. Revisions are numbered from 1.

A migration only adds, so that the previous release runs beside the new one. One that cannot must raise
`compatibility.oldest_revision`.
"""

from pathlib import Path

import structlog
from sqlalchemy import Connection, func, inspect, select, text

from extproc.domain.storage import StoreUnavailable
from extproc.store.schema import compatibility

REVISION = 4
_LOCK = int.from_bytes(b"extproc")

log = structlog.get_logger()


def migrate(db: Connection) -> None:
    # Of replicas that start together, one migrates and the others wait. On SQLite, every write locks.
    if db.dialect.name == "postgresql":
        db.execute(select(func.pg_advisory_xact_lock(_LOCK)))
    found = revision_of(db)
    if found < REVISION:
        from alembic import command, config  # slow to import, and rarely needed

        settings = config.Config(attributes={"connection": db})
        settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
        command.upgrade(settings, "head")
        log.info("database migrated", old_revision=found, revision=REVISION)
    elif db.execute(select(compatibility.c.oldest_revision)).scalar_one() > REVISION:
        raise StoreUnavailable(f"its format, revision {found}, needs a newer release of llm-extproc")


def revision_of(db: Connection) -> int:
    if not inspect(db).has_table("alembic_version"):
        return 0
    found = str(db.scalar(text("SELECT version_num FROM alembic_version")) or 0)
    if not (found.isdecimal() and inspect(db).has_table(compatibility.name)):
        raise StoreUnavailable("it holds another program's tables; give llm-extproc a database of its own")
    return int(found)
