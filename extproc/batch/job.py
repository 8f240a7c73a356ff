"""One batch's life on the replica that leases it: read the input, run the lines, fail the rest, close.

The database holds all progress, so a job may be dropped at any point and begun again elsewhere.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from msgspec.json import encode

from extproc.batch import results
from extproc.batch.reader import MAX_INPUT_BYTES, BadInput, InputReader
from extproc.batch.sending import AdmittedLine, Attempt, Sender
from extproc.config.tuning import MIB
from extproc.domain.batches import STOPPING, Batch, BatchStore, File, FileStore, Line, LineResult
from extproc.domain.storage import StoreUnavailable

ATTEMPTS = 6
FIRST_BACKOFF_SECONDS = 0.5
MAX_WAIT_SECONDS = 30
# A job whose lines have been turned away for this long may have to give its place to another.
BLOCKED_SECONDS = 1
# Past these, no new line starts: the servers are failing, or the database is behind.
MAX_RETRYING_LINES = 64
MAX_UNSAVED_BYTES = 8 * MIB
ROWS_PER_WRITE = 500
SAVE_SECONDS = 0.05
STORE_RETRY_SECONDS = 0.5

T = TypeVar("T")
P = ParamSpec("P")


class Job:
    """Runs one leased batch to its end, or until it is told to leave."""

    def __init__(self, batch: Batch, files: FileStore, store: BatchStore, sender: Sender) -> None:
        self.batch = batch
        self._files = files
        self._store = store
        self._sender = sender
        self._turn = asyncio.Lock()  # lines are placed one at a time, so one that must wait holds the rest
        self._line_ended = asyncio.Event()
        self._waiting: set[asyncio.Task[None]] = set()
        self._sent: set[asyncio.Task[None]] = set()
        self._retrying: set[int] = set()
        self._unsaved: list[LineResult] = []
        self._unsaved_bytes = 0
        self._leaving = False
        self._turned_away_since: float | None = None  # since the last line that got a result

    @property
    def is_blocked(self) -> bool:
        """Whether it only waits: for a limit's next window, for a pod, or for servers that are too busy."""
        since = self._turned_away_since
        return since is not None and not self._sent and time.monotonic() - since >= BLOCKED_SECONDS

    async def run(self, max_line_bytes: int) -> None:
        if not self.batch.total and not await self._read_input(max_line_bytes):
            return
        if self.batch.status == "in_progress" and not self._leaving:
            async with asyncio.TaskGroup() as tasks:
                self._waiting.add(tasks.create_task(self._start_lines(tasks)))
                await self._save_results()
        if self.batch.status in STOPPING:
            unfinished = results.cancelled if self.batch.status == "cancelling" else results.expired
            async for lines in self._pending():
                await _retry_while_store_down(self._store.record, self.batch.id, list(map(unfinished, lines)))
        await _retry_while_store_down(self._store.close, self.batch.id)

    def update(self, batch: Batch) -> None:
        """Takes the batch's stored state, and stops its lines if it was cancelled or has expired."""
        if batch.status in STOPPING:
            self.batch = batch
            self.leave(at_once=True)

    def leave(self, *, at_once: bool) -> None:
        """Starts no more lines. Results already in hand are still stored."""
        self._leaving = True
        for task in self._waiting | (self._sent if at_once else set()):
            task.cancel()

    async def _read_input(self, max_line_bytes: int) -> bool:
        """Stores the input file's lines, and says whether the batch was accepted."""
        batch = self.batch
        reader = InputReader(batch.endpoint, max_line_bytes)
        file = File(id=batch.input_file_id, tenant=batch.tenant, created_at=0)
        position = 0
        try:
            if batch.input_size > MAX_INPUT_BYTES:
                raise BadInput("file_too_large", f"The input file is over {MAX_INPUT_BYTES // MIB} MB.")
            while True:
                piece, position = await _retry_while_store_down(self._files.read, file, position)
                if not piece and position < batch.input_size:
                    raise BadInput("file_deleted", "The input file was deleted as the batch was made.")
                lines = await asyncio.to_thread(reader.feed, piece)
                for at in range(0, len(lines), ROWS_PER_WRITE):
                    await _retry_while_store_down(
                        self._store.add_lines, batch.id, lines[at : at + ROWS_PER_WRITE]
                    )
                if not piece:
                    break
        except BadInput as bad:
            errors = [{"code": bad.code, "message": bad.message, "line": None}, *reader.errors]
            await _retry_while_store_down(self._store.reject, batch.id, encode(errors).decode())
            return False
        self.batch = await _retry_while_store_down(self._store.accept, batch.id, reader.model)
        return True

    async def _pending(self) -> AsyncIterator[list[Line]]:
        after = b""
        while lines := await _retry_while_store_down(self._store.pending, self.batch.id, after):
            yield lines
            after = lines[-1].sort_key

    async def _start_lines(self, tasks: asyncio.TaskGroup) -> None:
        async for lines in self._pending():
            for line in lines:
                while len(self._retrying) >= MAX_RETRYING_LINES or self._unsaved_bytes > MAX_UNSAVED_BYTES:
                    await asyncio.sleep(SAVE_SECONDS)
                async with self._turn:
                    task = tasks.create_task(self._run_line(line))
                    self._waiting.add(task)
                    task.add_done_callback(self._waiting.discard)
                await asyncio.sleep(0)  # the new line takes the turn

    async def _run_line(self, line: Line) -> None:
        attempt = Attempt(None)
        tries = 0
        failures = 0
        while True:
            attempt = await self._attempt(line, avoid=attempt.endpoint)
            self._note_progress(attempt)
            failures += attempt.result is not None
            if attempt.result and (not attempt.retryable or failures == ATTEMPTS):
                self._retrying.discard(line.number)
                self._unsaved.append(attempt.result)
                self._unsaved_bytes += len(attempt.result.data)
                return
            if self._leaving:
                return
            self._retrying.add(line.number)
            backoff = FIRST_BACKOFF_SECONDS * 2 ** min(tries, ATTEMPTS) * random.uniform(0.5, 1)
            tries += 1
            await asyncio.sleep(min(max(backoff, attempt.retry_after), MAX_WAIT_SECONDS))

    async def _attempt(self, line: Line, avoid: str) -> Attempt:
        """Waits for the line's turn, places it, and sends it once."""
        async with self._turn:
            while not isinstance(placed := await self._sender.place(self.batch, line, avoid), AdmittedLine):
                if not placed.retryable:
                    return placed
                self._note_progress(placed)
                self._line_ended.clear()  # a line that ends gives back what it reserved
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(placed.retry_after, MAX_WAIT_SECONDS)):
                        await self._line_ended.wait()
        task = asyncio.current_task()
        assert task is not None
        self._waiting.remove(task)
        self._sent.add(task)
        try:
            return await self._sender.send(line, placed, lambda: self.batch.status == "cancelling")
        finally:
            self._sent.remove(task)
            self._waiting.add(task)
            self._line_ended.set()

    def _note_progress(self, attempt: Attempt) -> None:
        if attempt.result:
            self._turned_away_since = None
        elif self._turned_away_since is None:
            self._turned_away_since = time.monotonic()

    async def _save_results(self) -> None:
        """Stores results until no line is left to give one. Those that end together share a write."""
        while self._unsaved or self._sent or not all(task.done() for task in self._waiting):
            if some := self._unsaved[:ROWS_PER_WRITE]:
                await _retry_while_store_down(self._store.record, self.batch.id, some)
                del self._unsaved[: len(some)]
                self._unsaved_bytes -= sum(len(result.data) for result in some)
            await asyncio.sleep(SAVE_SECONDS)


async def _retry_while_store_down(
    transaction: Callable[P, Awaitable[T]], *args: P.args, **named: P.kwargs
) -> T:
    """Repeats a transaction until the store answers. Every transaction of a job is safe to repeat."""
    while True:
        with suppress(StoreUnavailable):
            return await transaction(*args, **named)
        await asyncio.sleep(STORE_RETRY_SECONDS)
