"""What is known of a request: how it arrived, where it went and how it ended."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

Result = Literal["ok", "client_error", "server_error", "rejected", "aborted"]
# The error code of a request that we ended, because its limit was passed while it ran.
LIMIT_OVERRUN = "limit_overrun"

# Money is an integer count of billionths of the currency's unit.
NANOS_PER_UNIT = 10**9


class Usage(Struct, frozen=True, gc=False):
    """`input` includes `cached_input` and `output` includes `reasoning`. None means not reported."""

    input: int = 0
    output: int = 0
    cached_input: int | None = None
    reasoning: int | None = None
    source: Literal["reported", "estimated"] = "reported"
    audio_seconds: int | UnsetType = UNSET  # of an uploaded recording; left out of JSON for other requests

    @property
    def total(self) -> int:
        return self.input + self.output


class Candidate(Struct, frozen=True):
    """One endpoint that a pick weighed. The terms add up to the cost."""

    endpoint: str
    cost: float
    matched_tokens: int = 0
    terms: Mapping[str, float] = {}
    rank: int | None = None


SplitReason = Literal[
    "cheaper", "always", "required", "costlier", "too_slow", "may_retry", "no_prefiller", "unsupported"
]
PrefillResult = Literal["", "ok", "refused", "failed", "timed_out", "no_handle", "abandoned"]


class Split(Struct, frozen=True):
    """Why another pod was or was not asked to read the prompt, and how that went."""

    reason: SplitReason
    whole_cost: int | None = None  # of reading it on the decoder, in tokens of prefill
    split_cost: int | None = None
    prefiller: str = ""  # empty unless it was split
    matched_tokens: int = 0  # that the prefiller was thought to have
    result: PrefillResult = ""
    seconds: float | None = None


class Pick(Struct, frozen=True):
    """Where a request was sent, and why. Endpoints are HOST:PORT."""

    pool: str
    endpoint: str
    reason: str
    fallbacks: tuple[str, ...] = ()  # in the same pool, in the order Envoy should try them
    prompt_tokens: int = 0
    matched_tokens: int = 0
    considered: int = 1
    candidates: tuple[Candidate, ...] = ()  # the cheapest few, the winner first
    was_ignored: bool = False  # Envoy says that it never tried the endpoint
    rank: int | None = None  # the data-parallel engine, if the endpoint has several
    split: Split | None = None  # only in a pool with prefillers


class Request(Struct, frozen=True, kw_only=True):
    """What is known before the reply. Holds no prompt text and no credentials."""

    id: str  # ours; a client's x-request-id is not unique
    received_at: float  # Unix time
    method: str
    path: str  # without the query, which may hold a key
    operation: str  # chat, text_completion, embeddings and so on, as `formats/apis.py` names them
    dialect: str  # the name of its wire format
    tenant: str
    key_name: str = ""
    model: str = ""  # as the client asked; empty if it named none
    served_model: str = ""  # after aliases and fallbacks
    fallback_reason: str = ""  # why it left its alias's own targets, if it did
    stream: bool = False
    batch: bool = False
    parameters: Mapping[str, Any] = {}  # sampling parameters: numbers and flags only
    body_bytes: int = 0
    user_agent: str = ""
    client_request_id: str = ""
    traceparent: str = ""
    tracestate: str = ""


class Body(Struct, frozen=True):
    """The start of a body, and its true size."""

    data: bytes
    size: int
    is_event_stream: bool = False


class OpenState(Struct, frozen=True, kw_only=True):
    """Where a request stands that has not settled. The fields are as in `Outcome`."""

    request: Request
    pick: Pick | None
    pool: str
    endpoint: str
    pod_names: Mapping[str, str]
    wait_reason: str


class Outcome(Struct, frozen=True, kw_only=True):
    """A settled request. Every request yields exactly one; metrics, ledger, recorder and log only read it."""

    request: Request
    result: Result
    status: int  # 408 if the client left before any reply
    model: str  # the served model, which is what is billed
    was_sent: bool = True  # False if it ended before we let it go to a server
    counts_as_request: bool = True  # whether it uses up one of a limit on requests
    input_estimate: int = 0  # what was held for the prompt, if anything is billed
    usage: Usage | None = None  # None if there is nothing to count
    cost: int = 0  # nanos
    pick: Pick | None = None
    pool: str = ""
    endpoint: str = ""  # the one that answered, which after a retry is not the pick
    pod_names: Mapping[str, str] = {}  # by address, of the whole fleet
    wait_reason: str = ""  # why it was queued, if it was
    response_id: str = ""
    finish_reasons: tuple[str, ...] = ()
    error_type: str = ""
    error_code: str = ""
    duration: float = 0  # seconds since arrival, like the two below
    queued: float = 0
    first_token: float | None = None  # streams only
    prompt: Body | None = None  # only with `log.text`
    reply: Body | None = None  # as the client got it; only with `recordBodies` or `log.text`

    def decoding(self) -> tuple[float, float]:
        """The seconds that a successful request spent generating, and its tokens for each choice.

        Choices are generated side by side. An unstreamed request's time has its prefill in it.
        """
        if self.result != "ok" or self.usage is None:
            return 0, 0
        began = self.queued if self.first_token is None else self.first_token
        return self.duration - began, self.usage.output / max(1, len(self.finish_reasons))


class Refusal(Exception):
    """An error of our own making. It reaches the client as JSON in the shape of the API it called."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Mapping[str, str] | None = None,
        openai_type: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.headers = dict(headers or {})
        self.openai_type = openai_type  # in place of the one that follows from the status
