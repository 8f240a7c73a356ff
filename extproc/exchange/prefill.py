"""A request's prefill on another pod, from its lease until the request settles."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from extproc.domain.values import PrefillResult, Usage
from extproc.exchange.handle_watch import HandleWatch, expired
from extproc.routing.lease import Lease
from extproc.routing.verdict import Verdict


class RemotePrefill:
    """Holds the prefiller's lease, and writes how the prefill went into the decoder's pick."""

    def __init__(self, lease: Lease, decode: Lease, clock: Callable[[], float]) -> None:
        self.lease = lease
        self.has_ended = False
        self.has_failed = False
        self.call: asyncio.Task[None] | None = None  # one that runs beside the decoder's
        self.handle: HandleWatch | None = None  # once the decoder is to get one
        self._decode = decode
        self._clock = clock
        self._began_at = clock()
        self._usage: Usage | None = None  # the prefiller's, once its handle is in use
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
        self._usage = usage
        self.end("ok", Verdict.SUCCEEDED)
        self.handle = HandleWatch(
            self.lease.endpoint, self._decode.endpoint, self._began_at, lease_seconds, self._clock
        )

    def note_output(self) -> None:
        """The decoder has begun to write, so the prompt has been read."""
        self.end("ok", Verdict.SUCCEEDED)
        if self.handle:
            self.handle.note_output()

    def note_response(
        self, is_stream: bool, served_by: str, attempts: int | None, trusts_retries: bool
    ) -> None:
        """Takes a decoder's good status. A stream's comes before its engine has seen the request.

        `trusts_retries` is the operator's word that Envoy retries only what it could not send. Without it,
        this raises Refusal after several retries, since we follow only the first decoder that was tried.
        """
        attempts = attempts or 1 + (served_by not in ("", self._decode.pick.endpoint))
        if self.handle and attempts > 1 and not trusts_retries:
            if attempts > 2:
                raise expired()
            self.handle.note_retry()
        if not is_stream:
            self.note_output()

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
