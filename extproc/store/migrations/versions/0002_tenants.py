"""Tenants, their keys and the audit log. It only adds tables, so revision 1's code still runs."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _create_records("tenants", texts="name rules labels", optional_times="archived_at")
    _create_records("service_accounts", texts="tenant name role", optional_times="deleted_at")
    _create_records(
        "api_keys",
        texts="tenant account name digest last_characters limits",
        optional_times="expires_at revoked_at",
    )
    op.create_table(
        "key_use",
        Column("tenant", Text, primary_key=True),
        Column("key_id", Text, primary_key=True),
        Column("used_at", BigInteger, nullable=False),
    )
    op.create_table(
        "audit_log",
        Column("sequence", BigInteger, primary_key=True, autoincrement=False),
        Column("effective_at", BigInteger, nullable=False),
        *_required_texts("id type tenant tenant_name resource address details"),
    )
    op.create_index("audit_log_by_id", "audit_log", ["id"], unique=True)
    op.create_index("audit_log_by_tenant", "audit_log", ["tenant", "sequence"])


def _create_records(table: str, texts: str, optional_times: str) -> None:
    op.create_table(
        table,
        Column("id", Text, primary_key=True),
        Column("sequence", BigInteger, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        *_required_texts(texts),
        *(Column(name, BigInteger) for name in optional_times.split()),
    )
    op.create_index(f"{table}_by_sequence", table, ["sequence"])


def _required_texts(names: str) -> list[Column[Any]]:
    return [Column(name, Text, nullable=False) for name in names.split()]
