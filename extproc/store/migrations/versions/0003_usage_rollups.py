"""Sums of usage by day and by month, and the triggers that keep them exact whoever writes `usage`.

It reads no row of `usage`, so it takes no longer on a large ledger: `store/rollups.py` fills the sums later.
"""

from collections.abc import Iterator

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Numeric, Text

revision = "3"
down_revision = "2"

_NAMES = ["tenant", "key_name", "operation", "requested_model", "model", "source"]
_DIMENSIONS = [*_NAMES, "batch"]
COUNTS = ["requests", "errors", "input_tokens", "cached_input_tokens", "output_tokens", "reasoning_tokens"]
COUNTS += ["cost", "first_token_micros", "first_tokens"]

_MONTH_ON_SQLITE = "CAST(strftime('%s', {row}.minute, 'unixepoch', 'start of month') AS INTEGER)"
_MONTH_ON_POSTGRES = (
    "CAST(extract(epoch FROM date_trunc('month', to_timestamp({row}.minute) AT TIME ZONE 'UTC')) AS bigint)"
)
_SLICE_LOCK = int.from_bytes(b"rollup")
_LATE_LOCK = _SLICE_LOCK + 1


def upgrade() -> None:
    wide = BigInteger().with_variant(Numeric(), "postgresql")
    op.create_table(
        "usage_rollups",
        Column("period", Text, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in _NAMES),
        Column("batch", Boolean, primary_key=True),
        Column("minutes", BigInteger, nullable=False),
        *(Column(name, wide if name == "cost" else BigInteger, nullable=False) for name in COUNTS),
        sqlite_with_rowid=False,
    )
    mark = op.create_table("usage_rollup_mark", Column("until", BigInteger, nullable=False))
    op.bulk_insert(mark, [{"until": 0}])
    count_in_triggers(COUNTS)
    if op.get_bind().dialect.name == "postgresql":
        for statement in _postgres_triggers():
            op.execute(statement)


def count_in_triggers(counts: list[str]) -> None:
    """Makes or replaces the code that names the counts. A later migration that adds one calls this again."""
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    for statement in _sqlite_triggers(counts) if is_sqlite else [_postgres_function(counts)]:
        op.execute(statement)


def _sqlite_triggers(counts: list[str]) -> Iterator[str]:
    for event, row in (("insert", "new"), ("update", "old"), ("update", "new"), ("delete", "old")):
        yield f"DROP TRIGGER IF EXISTS usage_{event}_{row}"
        yield f"""CREATE TRIGGER usage_{event}_{row} AFTER {event} ON usage
        WHEN {row}.minute < (SELECT until FROM usage_rollup_mark)
        BEGIN {_count(row, _MONTH_ON_SQLITE, counts)} END"""


def _postgres_function(counts: list[str]) -> str:
    # The trigger runs at commit, when the writer needs no further row of `usage`, so it cannot deadlock.
    # The shared lock orders that commit and a slice: either the slice sees the row, or we see its new mark.
    # At a stricter isolation the mark could be stale, and locking its row turns that into an error.
    return f"""CREATE OR REPLACE FUNCTION correct_usage_rollups() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE mark bigint;
    BEGIN
        IF current_setting('transaction_isolation') = 'read committed' THEN
            PERFORM pg_advisory_xact_lock_shared({_SLICE_LOCK});
            SELECT until INTO mark FROM usage_rollup_mark;
        ELSE
            SELECT until INTO mark FROM usage_rollup_mark FOR SHARE;
        END IF;
        IF least(old.minute, new.minute) < mark THEN
            PERFORM pg_advisory_xact_lock({_LATE_LOCK});
            IF new.minute < mark THEN {_count("new", _MONTH_ON_POSTGRES, counts)} END IF;
            IF old.minute < mark THEN {_count("old", _MONTH_ON_POSTGRES, counts)} END IF;
        END IF;
        RETURN NULL;
    END $$"""


def _postgres_triggers() -> list[str]:
    clear = """CREATE FUNCTION clear_usage_rollups() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        DELETE FROM usage_rollups;
        RETURN NULL;
    END $$"""
    return [
        clear,
        """CREATE CONSTRAINT TRIGGER usage_changed AFTER INSERT OR UPDATE OR DELETE ON usage
        DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION correct_usage_rollups()""",
        "CREATE TRIGGER usage_truncated AFTER TRUNCATE ON usage EXECUTE FUNCTION clear_usage_rollups()",
    ]


def _count(row: str, month: str, counts: list[str]) -> str:
    """Statements that add the `new` row to its day and its month, or take the `old` one out of them."""
    sign = "-" if row == "old" else ""
    key = ", ".join(["period", "start", *_DIMENSIONS])
    sums = ", ".join(f"{name} = usage_rollups.{name} + excluded.{name}" for name in ["minutes", *counts])
    dimensions = ", ".join(f"{row}.{name}" for name in _DIMENSIONS)
    values = ", ".join([f"{sign}1", *(f"{sign}{row}.{name}" for name in counts)])
    statements = ""
    for period, start in (("day", f"{row}.minute / 86400 * 86400"), ("month", month.format(row=row))):
        its_key = f"'{period}', {start}, {dimensions}"
        statements += f"""
            INSERT INTO usage_rollups ({key}, minutes, {", ".join(counts)}) VALUES ({its_key}, {values})
            ON CONFLICT ({key}) DO UPDATE SET {sums};"""
        if row == "old":
            statements += f"""
            DELETE FROM usage_rollups WHERE ({key}) = ({its_key}) AND minutes = 0;"""
    return statements
