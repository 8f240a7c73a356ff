"""The state of one request and its response, from arrival until it settles.

    RECEIVING ─► WAITING ─► FORWARDED ─► RESPONDING ─► ENDED ─► SETTLED

The phase only moves forward, and may skip. `RequestPipeline` takes an exchange as far as FORWARDED. Whoever
opened it then hands it the response, or a refusal, and settles it on every path.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from enum import Enum, IntEnum, auto

import msgspec
from msgspec.structs import replace

from extproc.config.schema import Config
from extproc.domain.values import Body, OpenState, Outcome, Refusal, Usage
from extproc.exchange import headers as names
from extproc.exchange.billing import Billing
from extproc.exchange.conclusion import (
    open_state,
)
from extproc.exchange.ending import DEADLINE_EXCEEDED, FIRST_TOKEN_TIMEOUT, Deadline
from extproc.exchange.estimate import Estimate
from extproc.exchange.handle_watch import PREFILL_EXPIRED
from extproc.exchange.head import RequestHead
from extproc.exchange.outcomes import OutcomeBus
from extproc.exchange.placement import Placement
from extproc.exchange.providers import check_provider_status, without_key
from extproc.exchange.response_tracker import ResponseTracker
from extproc.exchange.screening import Screening
from extproc.exchange.settler import Settler
from extproc.fleet.engines import engine_named
from extproc.fleet.progress import StepReading
from extproc.formats.body_decoder import ResponseEdits
from extproc.formats.errors import error_for_any_sdk
from extproc.formats.request import ParsedRequest
from extproc.routing.stored_responses import ResponseOwner
from extproc.telemetry import Faults
from extproc.tenants.principal import UNIDENTIFIED, Principal
from extproc.usage.limits import LimitReservation


class Mode(Enum):
    """How much say we have in a request."""

    OBSERVE = auto()  # Envoy shows us copies, and applies nothing that we say
    METER = auto()  # we count, and edit only to get counts; nothing is refused or picked
    STEER = auto()  # we also refuse, limit and pick


class Phase(IntEnum):
    RECEIVING = auto()  # its headers or body are arriving
    WAITING = auto()  # for limits, or for an endpoint with room
    FORWARDED = auto()  # a server has it, and has not answered
    RESPONDING = auto()  # the response is passing through
    ENDED = auto()  # how it ended is known, though bytes may still pass
    SETTLED = auto()  # what it held is released, and its outcome is published


RESPONDING = Phase.RESPONDING  # for code that runs for every token: an enum's member is slow to look up

_NOTHING_PARSED = ParsedRequest()
_NOT_SCREENED = Screening()
_NO_EDITS = ResponseEdits()
# A wait that has a deadline can be cut short, even one that never comes.
_FAR_DEADLINE = Deadline(math.inf, DEADLINE_EXCEEDED)


class Exchange:
    """One request and its response. It reads one version of the config throughout."""

    # Past 30 attributes, CPython gives each instance a whole dict, which is large and slow.
    __slots__ = (
        "_billing", "_body_to_announce", "_estimate", "_faults", "_is_announced", "_is_storing", "_outcome",
        "_outcomes", "_settler", "api", "arrived_at", "clock", "config", "deadline", "edits", "first_token",
        "forwarded_at", "head", "logged_prompt", "mode", "parsed", "phase", "placement", "principal",
        "refusal", "request", "reservation", "response", "screening", "steps_at_first_token", "stopped_by",
        "stored_response",
    )  # fmt: skip

    def __init__(
        self,
        head: RequestHead,
        *,
        mode: Mode,
        batch: bool,
        config: Config,
        clock: Callable[[], float],
        placement: Placement,
        billing: Billing,
        settler: Settler,
        outcomes: OutcomeBus,
        faults: Faults,
    ) -> None:
        self.mode = mode
        self.config = config
        self.clock = clock
        self.phase = Phase.RECEIVING
        self._billing = billing
        self._settler = settler
        self._outcomes = outcomes
        self._faults = faults

        # What is known on arrival.
        self.head = head
        self.api = head.api
        self.request = head.describe(batch=batch)
        self.arrived_at = clock()
        self.stopped_by: Deadline | None = None
        self.deadline = self._deadline_for_all()

        # What the pipeline's steps add.
        self.principal = UNIDENTIFIED
        self.parsed = _NOTHING_PARSED
        self.screening = _NOT_SCREENED
        self.reservation: LimitReservation | None = None
        self.placement = placement
        self.edits = _NO_EDITS
        self.stored_response: ResponseOwner | None = None  # of the response that it reads or continues
        self._estimate: Estimate | None = None
        self.forwarded_at: float | None = None

        # What the response adds.
        self.response: ResponseTracker | None = None
        self.first_token: float | None = None  # seconds after arrival
        self.steps_at_first_token: StepReading | None = None
        self._is_storing = False  # the server will keep the response, whose id is still to come
        self.refusal: Refusal | None = None
        self._outcome: Outcome | asyncio.Future[Outcome] | None = None

        # For the recorder and the log.
        self._is_announced = False
        self._body_to_announce: bytes | None = None
        self.logged_prompt: Body | None = None
        outcomes.expect(self.request.id, self._open_state)

    @property
    def model(self) -> str:
        """The served model, or else the one that the response names, or that the server has by default."""
        if self.request.served_model:
            return self.request.served_model
        named = self.response.parser.model if self.response else ""
        return self.placement.model_that_ran(named) if named or self.api.runs_model else ""

    @property
    def estimate(self) -> Estimate:
        """For the model that the request is now aimed at."""
        if self._estimate is None:
            continued = self.stored_response if self.parsed.previous_response_id else None
            history_tokens = continued.tokens if continued else 0
            self._estimate = Estimate(self._billing, self.api, self.request, self.parsed, history_tokens)
        return self._estimate

    @property
    def has_json_body(self) -> bool:
        return self.parsed is not _NOTHING_PARSED and not self.parsed.form_parts

    @property
    def credentials_are_ours(self) -> bool:
        """Whether the client's credentials were meant for the gateway, and so must not reach a server."""
        names_tenant = self.config.tenant_header is not None and self.mode is Mode.STEER
        return bool(self.principal.key_name) or names_tenant or self.request.batch

    @property
    def was_sent(self) -> bool:
        """Whether it went to a server, or was answered without our having seen it go."""
        return self.forwarded_at is not None or self.response is not None

    @property
    def is_cut_off(self) -> bool:
        """Whether we ended the stream ourselves, so that what the server still sends must be dropped."""
        return self.response is not None and self.response.is_cut_off

    @property
    def can_be_stopped(self) -> bool:
        """Whether a server may have more to generate for it, and it has not been told to stop."""
        if self.stopped_by or self.phase >= Phase.ENDED:
            return False
        if self.response is None:
            return self.forwarded_at is None or self.estimate.may_run_long
        return self.parsed.stream and not self.response.has_all_choices

    # The request.

    def act_for(self, principal: Principal) -> None:
        self.principal = principal
        self.request = replace(self.request, tenant=principal.tenant, key_name=principal.key_name)
        if self.credentials_are_ours:
            self.head.authorization = ""

    def note_body(self, body: bytes, size: int) -> None:
        """`body` is what to show of it, which for a form is its fields."""
        self.request = replace(self.request, body_bytes=size)
        if self.config.record_bodies and not self._is_announced:
            self._body_to_announce = body
        if self.config.log.text:
            self.logged_prompt = Body(body[: self.config.recorder.max_body_bytes], len(body))

    def note_parsed(self, parsed: ParsedRequest) -> None:
        self.parsed = parsed
        self._estimate = None
        self.request = replace(
            self.request,
            model=parsed.model,
            served_model=parsed.model,
            stream=parsed.stream,
            parameters=parsed.parameters,
        )

    def begin_waiting(self) -> None:
        self._advance(Phase.WAITING)

    def aim_at(self, served_model: str, fallback_reason: str = "") -> None:
        """Sets the model that is to serve the request, and so the one that it is billed for."""
        if served_model != self.request.served_model or fallback_reason:
            self.request = replace(self.request, served_model=served_model, fallback_reason=fallback_reason)
            self._estimate = None

    def announce(self) -> None:
        """Tells the readers of arrivals, such as the recorder, the first time that it is called."""
        if not self._is_announced:
            self._is_announced = True
            self._outcomes.announce(self.request, self._body_to_announce)
            self._body_to_announce = None

    def allow_stopping(self) -> None:
        """Lets `stop` answer the client even before the server has. That costs one write more to Envoy."""
        self.deadline = self.deadline or _FAR_DEADLINE

    def mark_forwarded(self) -> None:
        self._advance(Phase.FORWARDED)
        self.forwarded_at = self.clock()
        progress = self.placement.progress
        progress.note_sent(self.forwarded_at)
        if self.config.enforcing:
            lease = self.placement.lease
            may_heed_priority = lease and engine_named(lease.endpoint.engine).priority_header
            priority = (self.screening.priority or 0) if may_heed_priority else 0
            self.placement.turn = progress.queue.enter(
                priority, self.parsed.choices, self.forwarded_at, not self.parsed.stream
            )
        seconds = self.config.requests.first_token_seconds
        if seconds and self.mode is Mode.STEER and self.parsed.stream and self.api.generates_text:
            first_token = Deadline(self.forwarded_at + seconds, FIRST_TOKEN_TIMEOUT)
            if self.deadline is None or first_token.at < self.deadline.at:
                self.deadline = first_token
        self.head.query = ""
        self.forget_prompt()

    def forget_prompt(self) -> None:
        """Drops our views of the body, which would keep all of it in memory for as long as the stream."""
        self.parsed.prompt = ()
        if media := self.parsed.size.media:
            self.parsed.size = replace(self.parsed.size, media=None)
            if self.config.enforcing and self.api.billed and (lease := self.placement.lease):
                self.estimate.count.keep_media(media, lease.endpoint)

    # The response.

    def answer(self, body: bytes) -> None:
        """Takes a response of our own making, in place of a server's."""
        self.begin_response(200, {})
        self.feed(body, end=True)

    def begin_response(
        self, status: int, headers: Mapping[str, str], served_by: str = "", attempts: int | None = None
    ) -> None:
        """Takes the response's head. Raises Refusal if it is from a server that should not have answered.

        `served_by` is that server's address and `attempts` is how many Envoy tried, where it says.
        """
        self.announce()
        if self.deadline is _FAR_DEADLINE:
            self.deadline = None
        if self.placement.provider:
            check_provider_status(self.placement.provider, status)
        if served_by:
            self.placement.note_served_by(served_by, attempts)
            if self.principal.is_confined and self.request.served_model and status < 500:
                self.placement.check_served_by(served_by, self.request.served_model)
        config = self.config
        self.head.authorization = ""
        if self.placement.prefill and status < 400:
            trusts_retries = config.routing.retry_on == ()
            self.placement.prefill.note_response(self.parsed.stream, served_by, attempts, trusts_retries)
        keep_bytes = config.recorder.max_body_bytes if config.record_bodies or config.log.text else 0
        if self.api.kind == "stored_response" and self.stored_response:
            self.edits = ResponseEdits(self.stored_response.alias)
        edits = None if self.mode is Mode.OBSERVE else self.edits
        if self.parsed.echoes_prompt and (lease := self.placement.lease):
            self.parsed.echoes_prompt = not engine_named(lease.endpoint.engine).ignores_echo
        self.response = ResponseTracker(
            self.api, self.parsed, status, headers, edits, keep_bytes, self.estimate, self.clock
        )
        self.placement.progress.note_response(self.clock(), is_work=False)
        if turn := self.placement.turn:
            turn.is_unanswered = False
        self._is_storing = self._is_stored
        self._advance(Phase.RESPONDING)

    def response_headers(self) -> dict[str, str]:
        """Those that we add to whatever the client gets."""
        headers = {names.REQUEST_ID: self.request.id}
        if self.head.is_from_anthropic_sdk:
            headers[names.ANTHROPIC_REQUEST_ID] = self.request.id
        if self.request.served_model:
            headers[names.MODEL] = names.header_text(self.request.served_model)
        if self.request.fallback_reason:
            headers[names.FALLBACK] = self.request.fallback_reason
        if self.reservation:
            headers |= self.reservation.headers
        if self.config.debug_headers:
            headers[names.WENT_INTO_RESPONSE_HEADERS] = "true"
            if address := self.placement.address:
                headers[names.ENDPOINT] = address
        return headers

    def feed_token(self, chunk: bytes) -> bytes | None:
        """A short way through `feed` for most tokens. None unless the chunk only adds text to a stream."""
        if self.phase is not RESPONDING or self.response is None or self.deadline:
            return None
        try:
            return self.response.feed_token(chunk)
        except Exception:
            self._faults.report("stream")
            return None

    def feed(self, chunk: bytes, end: bool) -> bytes:
        """Takes a chunk of the response, and gives what to send on: the very same object if unchanged."""
        response = self.response
        if response is None or self.phase is not RESPONDING:
            return b"" if self.is_cut_off else chunk
        if self.placement.provider and response.is_error:
            chunk = without_key(self.placement.provider, chunk)
        try:
            out = response.feed(chunk, end)
        except Exception:  # a fault of ours must not cost the client its bytes
            self._faults.report("stream")
            self.end_response()
            return chunk
        if self.first_token is None and response.first_text_at is not None:
            self._note_first_token()
        if self._is_storing and response.parser.response_id:
            self._is_storing = False
            self.remember_response()
        if response.has_ended:
            self._advance(Phase.ENDED)
        elif (
            self.deadline
            and response.last_chunk_at > self.deadline.at
            and not response.parser.saw_finish_reason
        ):
            out += self.cut_off(self.deadline.error) or b""
        return out

    def cut_off(self, reason: Refusal) -> bytes | None:
        """Ends a stream with an error event, and gives that. None if the response is not one that can."""
        if self.response is None or self.phase is not Phase.RESPONDING:
            return None
        ending = self.response.cut_off(reason)
        if ending is not None:
            self._advance(Phase.ENDED)
        return ending

    def end_response(self) -> None:
        """The response has no body, or no more of it that we will be shown."""
        if self.response and self.phase is Phase.RESPONDING:
            self.response.end_unseen()
            self._advance(Phase.ENDED)

    def remember_response(self) -> None:
        """If its server keeps the response, notes where and for whom, so that follow-ups go there."""
        if self.response and self._is_stored:
            usage = self.response.usage()
            tokens = usage.total if usage else 0
            response_id = self.response.parser.response_id
            self.placement.remember_response(response_id, self.principal.tenant, tokens, self.edits.alias)

    def usage(self) -> Usage | None:
        """What the response has used so far."""
        return self.placement.with_true_cached_count(self.response.usage() if self.response else None)

    @property
    def usage_reports(self) -> int:
        """How many times the server has reported usage."""
        return self.response.parser.usage_reports if self.response else 0

    # The end.

    def stop(self, reason: Refusal) -> None:
        """Brings the deadline forward to now. Whatever waits for the response must then be interrupted."""
        self.deadline = self.stopped_by = Deadline(self.clock(), reason)

    def recount_prompt(self) -> list[asyncio.Task[None]]:
        """Has a pod count the prompt's sample and media, once. Gives the recounts that are yet to end."""
        if self.placement.provider or self.parsed.audio_seconds or not self.api.billed:
            return []
        lease = self.placement.lease
        self.estimate.count.count_text(lease.endpoint if lease else None, self.api.dialect.name)
        if lease:
            self.estimate.count.count_media(lease.endpoint)
        return self.estimate.count.pending()

    def refuse(self, refusal: Refusal) -> bytes:
        """Ends the exchange with an error of ours or of Envoy's, and gives that error's body."""
        # Its traceback leads back here through frames that hold the body, a cycle that would keep both.
        refusal.__traceback__ = refusal.__context__ = None
        if refusal.code == PREFILL_EXPIRED:  # the client gets none of the response, and pays for none
            self.response = None
        self.refusal = refusal
        self.phase = max(self.phase, Phase.ENDED)
        return self.error_body(refusal)

    def error_body(self, refusal: Refusal) -> bytes:
        shape = self.api.dialect.error_object if self.request.method else error_for_any_sdk
        return msgspec.json.encode(shape(refusal))

    def abandon(self, reason: Refusal) -> None:
        """Settles without billing any part of a response. Does nothing to an exchange that has settled."""
        self.response = None
        self.refuse(reason)
        self.settle()

    def settle(self) -> None:
        """Releases what the request holds and publishes its outcome. Only the first call counts."""
        if self.phase is not Phase.SETTLED:
            self._advance(Phase.SETTLED)
            self.announce()
            self._outcome = self._settler.settle(self)

    async def final_outcome(self) -> Outcome:
        """Settles, and gives the outcome as it is published."""
        self.settle()
        assert self._outcome is not None
        return self._outcome if isinstance(self._outcome, Outcome) else await asyncio.shield(self._outcome)

    def _open_state(self) -> OpenState:
        return open_state(self)

    def _advance(self, phase: Phase) -> None:
        assert phase > self.phase, f"an exchange cannot go from {self.phase.name} to {phase.name}"
        self.phase = phase

    def _deadline_for_all(self) -> Deadline | None:
        seconds = self.config.requests.deadline_seconds
        if not seconds or self.mode is not Mode.STEER or self.request.batch:
            return None
        return Deadline(self.arrived_at + seconds, DEADLINE_EXCEEDED)

    def _note_first_token(self) -> None:
        self.deadline = self.stopped_by or self._deadline_for_all()
        self.first_token = self.clock() - self.arrived_at
        self.placement.progress.note_response(self.clock(), is_work=True)
        if self.parsed.size.media_items and self.response and self.response.has_input_count:
            self.estimate.count.drop_media()
        if lease := self.placement.lease:
            self._faults.contain(lease.first_token)
        if prefill := self.placement.prefill:
            self._faults.contain(prefill.note_output)
        self.steps_at_first_token = self.placement.progress.latest_steps
        if turn := self.placement.turn:
            turn.has_begun = True
            turn.is_waiting = False

    @property
    def _is_stored(self) -> bool:
        return self.api.operation == "responses" and self.parsed.is_stored
