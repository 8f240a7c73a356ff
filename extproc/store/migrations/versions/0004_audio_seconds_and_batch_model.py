"""Seconds of audio in the ledger, and a batch's model.

Earlier releases name the columns that they write, so their rows get the defaults. No row is rewritten.
"""

from alembic import context, op
from sqlalchemy import BigInteger, Column, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("batches", Column("model", Text))
    for table in ("usage", "usage_rollups"):
        op.add_column(table, Column("audio_seconds", BigInteger, nullable=False, server_default="0"))
    rollups = context.script.get_revision(down_revision).module
    rollups.count_in_triggers([*rollups.COUNTS, "audio_seconds"])
