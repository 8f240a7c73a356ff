"""Files, batches and their lines, and the stores that keep them. Times are Unix seconds.

    validating ─► in_progress ─► finalizing ─► completed, or expired if `expired_at` is set
        └► failed      └► cancelling ─► cancelled

One that is cancelled or expires while validating still has its input read, so that each line gets a result.
"""

import os
import time
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from extproc.domain.ledger import DAY, LedgerEntry

# Where the Files and Batch API is served.
API_PREFIXES = ("/v1/files", "/v1/batches", "/files", "/batches")
COMPLETION_WINDOW_SECONDS = DAY
FILE_LIFETIME_SECONDS = 30 * DAY
RUNNABLE = ("validating", "in_progress")
STOPPING = ("finalizing", "cancelling")


def new_id(prefix: str) -> str:
    """A new id. Ids sort by age, so one serves as a list's cursor even after its object is deleted."""
    return f"{prefix}{time.time_ns():016x}{os.urandom(8).hex()}"


class File(Struct, frozen=True, kw_only=True):
    """An uploaded file, or a batch's results."""

    id: str
    tenant: str
    filename: str = ""
    purpose: str = ""
    size: int = 0
    created_at: int
    expires_at: int | None = None
    batch_id: str | None = None  # for results: the content is this batch's lines in `line_state`
    line_state: str | None = None


class Batch(Struct, frozen=True, kw_only=True):
    """A batch's settings, progress and times."""

    id: str
    tenant: str
    key_name: str
    endpoint: str
    input_file_id: str
    input_size: int
    model: str | None = None  # if its valid lines all name the same one
    status: str = "validating"
    deferred: bool = False
    metadata: str | None = None  # JSON, like `errors`
    errors: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    output_size: int = 0
    error_size: int = 0
    output_lifetime: int = FILE_LIFETIME_SECONDS

    total: int = 0  # 0 until the input has been read
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    created_at: int
    expires_at: int | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None


class Line(NamedTuple):
    """One request of a batch, and later its result."""

    number: int  # in the input file, from 1
    state: Literal["pending", "output", "error"]
    sort_key: bytes  # lines run in this order
    custom_id: bytes  # as JSON
    data: bytes  # the request's body while it is pending, then its line of the output or error file


class LineResult(NamedTuple):
    """How a line ended, with the usage to store beside it."""

    number: int
    verdict: Literal["completed", "failed", "cancelled"]
    data: bytes
    entry: LedgerEntry | None = None


class Page(NamedTuple):
    """Which part of a list is wanted. `after` is an id."""

    limit: int
    after: str = ""
    oldest_first: bool = False


class FileStore(Protocol):
    """Keeps files. Every method raises StoreUnavailable if the database is down."""

    async def append(self, file: File, position: int, data: bytes, quota: int) -> None:
        """Position 0 begins an upload, which nobody sees yet. Raises Refusal past the tenant's quota."""

    async def publish(self, file: File) -> None: ...

    async def find(self, tenant: str, file_id: str) -> File | None: ...

    async def newest(self, tenant: str, purpose: str, page: Page) -> list[File]: ...

    async def read(self, file: File, cursor: int) -> tuple[bytes, int]:
        """The next piece, which is empty at the end, and the cursor after it. The first cursor is 0."""

    async def discard(self, file: File) -> None: ...


class BatchStore(Protocol):
    """Keeps batches and their lines, and leases each to one replica. Fails as FileStore does."""

    async def create(self, batch: Batch, quota: int) -> None: ...

    async def find(self, tenant: str, batch_id: str) -> Batch | None: ...

    async def newest(self, tenant: str | None, page: Page, has_ended: bool | None = None) -> list[Batch]:
        """None stands for every tenant, and for ended and unfinished batches alike."""

    async def start(self, batch_id: str) -> Batch: ...

    async def cancel(self, batch_id: str) -> Batch: ...

    async def renew(self, owner: str, batch_ids: Collection[str]) -> list[Batch]:
        """Extends the owner's leases, and gives the batches that are still its own."""

    async def claim(self, owner: str, held: Collection[str], busy: Collection[str] | None) -> Batch | None:
        """Stops the batches that have expired, then leases one. Of the `busy` tenants (None is all of them),
        it takes only a batch that is stopping.
        """

    async def release(self, owner: str, batch_id: str, pause_seconds: int = 0) -> None:
        """Ends a lease. For the pause, the batch is leased only if it stops. Afterwards it comes last."""

    async def add_lines(self, batch_id: str, lines: Sequence[Line]) -> None:
        """Adds lines, leaving alone those that are there already."""

    async def accept(self, batch_id: str, model: str | None = None) -> Batch:
        """Ends validation, once all lines have been added."""

    async def reject(self, batch_id: str, errors: str) -> None: ...

    async def pending(self, batch_id: str, after: bytes) -> list[Line]:
        """The next few lines without a result, by sort key."""

    async def record(self, batch_id: str, results: Sequence[LineResult]) -> None:
        """Stores results and their usage together. A line keeps its first result, so it is safe to repeat."""

    async def close(self, batch_id: str) -> None:
        """Ends a batch whose lines all have a result, and makes its files."""
