"""The ways in which an exchange ends."""

from typing import NamedTuple

from msgspec import Struct

from extproc.domain.values import LIMIT_OVERRUN, Refusal, Result
from extproc.formats.errors import error_type

DEADLINE_EXCEEDED = Refusal(504, "deadline_exceeded", "The request ran past the gateway's deadline.")
FIRST_TOKEN_TIMEOUT = Refusal(504, "first_token_timeout", "The model server did not begin to answer in time.")
_TIMEOUT_CODES = (DEADLINE_EXCEEDED.code, FIRST_TOKEN_TIMEOUT.code, "upstream_timeout")


class Deadline(NamedTuple):
    """When an exchange is to be ended, on its clock, and with which error."""

    at: float
    error: Refusal


class Ending(Struct, frozen=True):
    """The part of an outcome that says how things went."""

    result: Result
    status: int
    error_type: str = ""
    error_code: str = ""

    @property
    def is_broken_off(self) -> bool:
        """Whether its client, a limit or a timeout ended it, while a server may have been at work."""
        return self.result == "aborted" or self.error_code in _TIMEOUT_CODES

    @classmethod
    def of_refusal(cls, refusal: Refusal, *, was_forwarded: bool) -> "Ending":
        """An error of ours or of Envoy's is the server's only if the request was on its way to one."""
        result: Result = "server_error" if was_forwarded and refusal.status >= 500 else "rejected"
        if was_forwarded and refusal.code == LIMIT_OVERRUN:
            result = "aborted"
        return cls(result, refusal.status, error_type(refusal.status), refusal.code)

    @classmethod
    def of_hang_up(cls, status: int) -> "Ending":
        """Envoy shows a client that leaves and a server that resets its stream alike."""
        return cls("aborted", status, "aborted", "connection_closed")


CLIENT_LEFT = Ending.of_hang_up(408)  # before any response
