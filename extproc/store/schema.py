"""The tables as the newest migration leaves them."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Numeric,
    Table,
    Text,
)

from extproc.domain.ledger import DIMENSIONS, Counts

metadata = MetaData()

usage = Table(
    "usage",
    metadata,
    Column("minute", BigInteger, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("key_name", Text, primary_key=True),
    Column("operation", Text, primary_key=True),
    Column("requested_model", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("source", Text, primary_key=True),
    Column("batch", Boolean, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in Counts._fields),
)

# A month's cost in a small unit of currency can pass 2^63 nanos.
_WIDE = BigInteger().with_variant(Numeric(), "postgresql")

usage_rollups = Table(
    "usage_rollups",
    metadata,
    Column("period", Text, primary_key=True),  # day or month
    Column("start", BigInteger, primary_key=True),
    *(Column(name, usage.c[name].type, primary_key=True) for name in DIMENSIONS),
    Column("minutes", BigInteger, nullable=False),  # how many rows of `usage` it sums
    *(Column(name, _WIDE if name == "cost" else BigInteger, nullable=False) for name in Counts._fields),
    sqlite_with_rowid=False,
)

# One row: the minutes before this time are in `usage_rollups`.
usage_rollup_mark = Table("usage_rollup_mark", metadata, Column("until", BigInteger, nullable=False))

# The last write of each process, by which a repeated write is known.
usage_writers = Table(
    "usage_writers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("written_at", BigInteger, nullable=False),
)

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("filename", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("visible", Boolean, nullable=False),  # not while it is uploaded, nor once it is deleted
    Column("batch_id", Text),  # set if the content is that batch's lines, and not chunks
    Column("line_state", Text),
    Index("files_by_tenant", "tenant", "id"),
    Index("files_by_expiry", "expires_at"),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file_id", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("tenant", "key_name", "endpoint", "status")),
    Column("input_file_id", Text, nullable=False),
    Column("deferred", Boolean, nullable=False),
    *(Column(name, Text) for name in ("metadata", "errors", "output_file_id", "error_file_id", "owner")),
    Column("model", Text),
    *(
        Column(name, BigInteger, nullable=False)
        for name in (
            *("input_size", "output_size", "error_size", "output_lifetime", "created_at", "leased_until"),
            *("total", "completed", "failed", "cancelled"),
            *("input_tokens", "cached_input_tokens", "output_tokens", "reasoning_tokens"),
        )
    ),
    *(
        Column(f"{event}_at", BigInteger)
        for event in (
            *("expires", "in_progress", "finalizing", "completed"),
            *("failed", "expired", "cancelling", "cancelled"),
        )
    ),
    Index("batches_by_tenant", "tenant", "id"),
    Index("batches_by_status", "status"),
)

batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("state", Text, nullable=False),  # pending, output or error
    Column("sort_key", LargeBinary, nullable=False),
    Column("custom_id", LargeBinary, nullable=False),  # as JSON
    Column("size", Integer, nullable=False),
    Column("data", LargeBinary, nullable=False),  # the request's body, until its result replaces it
    Index("batch_lines_in_order", "batch_id", "state", "sort_key"),
)


def _records(name: str, texts: tuple[str, ...], optional_times: tuple[str, ...]) -> Table:
    """A table that each replica copies. `sequence` is the audit log's number for a row's last change."""
    return Table(
        name,
        metadata,
        Column("id", Text, primary_key=True),
        Column("sequence", BigInteger, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        *(Column(text, Text, nullable=False) for text in texts),
        *(Column(time, BigInteger) for time in optional_times),
        Index(f"{name}_by_sequence", "sequence"),
    )


# `rules`, `labels`, `limits` and `details` are JSON.
tenants = _records("tenants", ("name", "rules", "labels"), ("archived_at",))
service_accounts = _records("service_accounts", ("tenant", "name", "role"), ("deleted_at",))
api_keys = _records(
    "api_keys",
    ("tenant", "account", "name", "digest", "last_characters", "limits"),
    ("expires_at", "revoked_at"),
)

# Apart from `api_keys`, since a use is no change, and the config file's keys are used too.
key_use = Table(
    "key_use",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("key_id", Text, primary_key=True),
    Column("used_at", BigInteger, nullable=False),
)

audit_log = Table(
    "audit_log",
    metadata,
    Column("sequence", BigInteger, primary_key=True, autoincrement=False),
    Column("effective_at", BigInteger, nullable=False),
    *(
        Column(name, Text, nullable=False)
        for name in ("id", "type", "tenant", "tenant_name", "resource", "address", "details")
    ),
    Index("audit_log_by_id", "id", unique=True),
    Index("audit_log_by_tenant", "tenant", "sequence"),
)

# One row: the oldest revision whose code still works on these tables.
compatibility = Table("compatibility", metadata, Column("oldest_revision", Integer, nullable=False))
