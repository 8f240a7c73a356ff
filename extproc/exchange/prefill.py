"""A request's prefill on another pod, from its lease until the request settles."""

import asyncio
import math
from collections.abc import Callable, Collection

from msgspec.structs import replace

from extproc.domain.values import PrefillResult, Refusal, Usage
from extproc.routing.lease import Lease
from extproc.routing.verdict import Verdict


class RemotePrefill:
    """Holds the prefiller's lease, and writes how the prefill went into the decoder's pick."""

    def __init__(self, lease: Lease, decode: Lease, clock: Callable[[], float]) -> None:
        self.lease = lease
        self.has_ended = False
        self.has_failed = False
        self.call: asyncio.Task[None] | None = None  # one that runs beside the decoder's
        self._decode = decode
        self._clock = clock
        self._began_at = clock()
        self._usage: Usage | None = None  # the prefiller's, once its handle is in use
        self._handle_good_until = math.inf
        self._record("abandoned", None)  # unless it ends before the request does

    def end(self, result: PrefillResult, verdict: Verdict) -> None:
        """Frees the prefiller. Only the first call counts."""
        if self.has_ended:
            return
        self.has_ended = True
        self.has_failed = verdict is not Verdict.SUCCEEDED
        if not self.has_failed:
            self.lease.first_token()
        is_counted = self._usage and self._usage.source == "reported" and self._usage.input
        self.lease.end(verdict, usage=self._usage if is_counted else None)
        self._record(result, self._clock() - self._began_at)

    def use_handle(self, usage: Usage, lease_seconds: float) -> None:
        """The prefiller's lease on the blocks began at some time after our call, so we count from that."""
        self._usage = usage
        self._handle_good_until = self._began_at + lease_seconds
        self.succeed()

    def succeed(self) -> None:
        """Takes any sign that the prompt has been read, such as the decoder's first token."""
        self.end("ok", Verdict.SUCCEEDED)

    def note_response(
        self, is_stream: bool, served_by: str, attempts: int | None, retry_on: Collection[int]
    ) -> None:
        """Takes a decoder's good status. Raises Refusal if the blocks may have been freed before it asked.

        A decoder that turns a request away has them freed, so Envoy's retry carries a spent handle. A
        stream's headers come as the decoder takes the request; other replies do not show when that was.
        """
        was_retried = attempts > 1 if attempts else served_by not in ("", self._decode.pick.endpoint)
        if self._usage and (
            (was_retried and retry_on) or (is_stream and self._clock() > self._handle_good_until)
        ):
            message = "The prefill may have expired before a server took the request. Send it again."
            raise Refusal(503, "prefill_expired", message, {"retry-after": "1"})
        if not is_stream:
            self.succeed()

    def correct(self, usage: Usage) -> Usage:
        """Takes the prefiller's cached count, since a decoder may call all that it was handed cached."""
        if self._usage is None:
            return usage
        cached = self._usage.cached_input
        return replace(usage, cached_input=cached and min(cached, usage.input))

    def close(self) -> None:
        """The request has ended. Dropping the connection makes the prefiller abort."""
        self.end("abandoned", Verdict.UNKNOWN)
        if self.call:
            self.call.cancel()

    def _record(self, result: PrefillResult, seconds: float | None) -> None:
        pick = self._decode.pick
        assert pick.split is not None
        self._decode.pick = replace(pick, split=replace(pick.split, result=result, seconds=seconds))
