"""The ledger, files and batches. A released migration never changes."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "usage",
        *_columns(BigInteger, "minute", primary_key=True),
        *_columns(Text, "tenant key_name operation requested_model model source", primary_key=True),
        *_columns(Boolean, "batch", primary_key=True),
        *_columns(BigInteger, "requests errors input_tokens cached_input_tokens output_tokens"),
        *_columns(BigInteger, "reasoning_tokens cost first_token_micros first_tokens"),
    )
    op.create_table(
        "usage_writers", *_columns(Text, "id", primary_key=True), *_columns(BigInteger, "sequence written_at")
    )
    op.create_table(
        "files",
        *_columns(Text, "id", primary_key=True),
        *_columns(Text, "tenant filename purpose"),
        *_columns(BigInteger, "size created_at"),
        *_columns(BigInteger, "expires_at", nullable=True),
        *_columns(Boolean, "visible"),
        *_columns(Text, "batch_id line_state", nullable=True),
    )
    op.create_index("files_by_tenant", "files", ["tenant", "id"])
    op.create_index("files_by_expiry", "files", ["expires_at"])
    op.create_table(
        "file_chunks",
        *_columns(Text, "file_id", primary_key=True),
        *_columns(BigInteger, "position", primary_key=True),
        *_columns(LargeBinary, "data"),
    )
    op.create_table(
        "batches",
        *_columns(Text, "id", primary_key=True),
        *_columns(Text, "tenant key_name endpoint status input_file_id"),
        *_columns(Boolean, "deferred"),
        *_columns(Text, "metadata errors output_file_id error_file_id owner", nullable=True),
        *_columns(BigInteger, "input_size output_size error_size output_lifetime created_at leased_until"),
        *_columns(BigInteger, "total completed failed cancelled"),
        *_columns(BigInteger, "input_tokens cached_input_tokens output_tokens reasoning_tokens"),
        *_columns(BigInteger, "expires_at in_progress_at finalizing_at completed_at", nullable=True),
        *_columns(BigInteger, "failed_at expired_at cancelling_at cancelled_at", nullable=True),
    )
    op.create_index("batches_by_tenant", "batches", ["tenant", "id"])
    op.create_index("batches_by_status", "batches", ["status"])
    op.create_table(
        "batch_lines",
        *_columns(Text, "batch_id", primary_key=True),
        *_columns(Integer, "number", primary_key=True),
        *_columns(Text, "state"),
        *_columns(LargeBinary, "sort_key custom_id"),
        *_columns(Integer, "size"),
        *_columns(LargeBinary, "data"),
    )
    op.create_index("batch_lines_in_order", "batch_lines", ["batch_id", "state", "sort_key"])
    op.create_table("compatibility", *_columns(Integer, "oldest_revision"))
    op.execute("INSERT INTO compatibility VALUES (1)")


def _columns(kind: Any, names: str, primary_key: bool = False, nullable: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=primary_key, nullable=nullable) for name in names.split()]
