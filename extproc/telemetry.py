"""How every layer reports on itself: JSON logs, metrics read from live state, and counts of faults."""

import atexit
import logging
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec
import structlog
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

MAX_PENDING_LOG_BYTES = 16 * 1024 * 1024
LOG_FLUSH_SECONDS = 0.1

Samples = Iterable[tuple[Sequence[str], float]]


class LiveMetric(Collector):
    """Series computed at each scrape, so those of a pod that is gone vanish with it.

    A name that ends in `_total` is a counter, any other a gauge.
    """

    def __init__(self, name: str, help: str, labels: Sequence[str], read: Callable[[], Samples]) -> None:
        self._name, self._help, self._labels, self._read = name, help, labels, read

    def collect(self) -> Iterator[Metric]:
        kind = CounterMetricFamily if self._name.endswith("_total") else GaugeMetricFamily
        family = kind(self._name, self._help, labels=self._labels)
        for values, number in self._read():
            family.add_metric(values, number)
        yield family


def export(
    registry: CollectorRegistry, name: str, help: str, labels: Sequence[str], read: Callable[[], Samples]
) -> None:
    registry.register(LiveMetric(name, help, labels, read))


def export_value(registry: CollectorRegistry, name: str, help: str, read: Callable[[], float]) -> None:
    export(registry, name, help, (), lambda: [((), read())])


def is_due_for_log(occurrence: int) -> bool:
    """True the 1st, 2nd, 4th, 8th time and so on, so that a lasting problem cannot flood the log."""
    return occurrence.bit_count() == 1


class Faults:
    """Counts what went wrong without failing a request."""

    def __init__(self) -> None:
        self.internal: Counter[str] = Counter()  # our own bugs, by stage
        self.parse_failures: Counter[str] = Counter()  # bodies that we could not read, by reason
        self.engine_controls: Counter[tuple[str, str]] = Counter()  # kept from a server, by name and action

    def report(self, stage: str) -> None:
        """Counts and logs the exception that is being handled."""
        self.internal[stage] += 1
        if is_due_for_log(self.internal[stage]):
            structlog.get_logger().exception("internal fault", stage=stage, count=self.internal[stage])

    def contain(self, watcher: Callable[..., None], *values: Any) -> None:
        """Calls something that only watches a request. Its exception is counted and goes no further."""
        try:
            watcher(*values)
        except Exception:
            self.report("watcher")


class LogWriter:
    """Writes on a thread, so that a stalled reader of the log costs lines and never a request."""

    def __init__(self, stream: BinaryIO) -> None:
        self.dropped = 0
        self._stream = stream
        self._lines: deque[bytes] = deque()
        # Two counts that only grow, so the writing thread and the loop never update the same one.
        self._accepted_bytes = self._written_bytes = 0
        self._flushing = threading.Lock()
        threading.Thread(target=self._run, name="log", daemon=True).start()
        atexit.register(self.flush)

    def msg(self, line: bytes) -> None:
        if self._accepted_bytes - self._written_bytes > MAX_PENDING_LOG_BYTES:
            self.dropped += 1
            return
        self._accepted_bytes += len(line)
        self._lines.append(line)

    debug = info = warning = error = critical = msg

    def flush(self) -> None:
        if not self._lines or not self._flushing.acquire(timeout=2):
            return
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        with suppress(OSError, ValueError):
            self._stream.write(b"".join(line + b"\n" for line in lines))
            self._stream.flush()
        self._written_bytes += sum(map(len, lines))
        self._flushing.release()

    def _run(self) -> None:
        while True:
            time.sleep(LOG_FLUSH_SECONDS)
            self.flush()


def _render(_logger: Any, level: str, event: structlog.typing.EventDict) -> bytes:
    line = {"time": round(time.time(), 3), "level": level, "event": event.pop("event"), **event}
    try:
        return msgspec.json.encode(line, enc_hook=str)
    except UnicodeEncodeError:  # half of a surrogate pair
        return msgspec.json.encode({key: ascii(value) for key, value in line.items()})


class _LibraryLogs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(record.getMessage(), logger=record.name, exc_info=record.exc_info)


def configure_logs(level: str, stream: BinaryIO | None = None) -> LogWriter:
    writer = LogWriter(stream or sys.stdout.buffer)
    structlog.configure(
        processors=[structlog.processors.format_exc_info, _render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: writer,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLogs()], force=True)
    return writer
