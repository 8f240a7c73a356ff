"""Bounds the memory that request bodies take while they arrive or wait."""

from extproc.config import LiveConfig
from extproc.config.schema import Config
from extproc.domain.values import Refusal

# Bodies up to this size are not counted against the budget, and never refused for it.
SMALL_BODY_BYTES = 256 * 1024


class BodyBudget:
    """Enforces `requests.maxBodyBytes` on each body, and `requests.maxBufferedBytes` on all together."""

    def __init__(self, config: LiveConfig) -> None:
        self.reserved_bytes = 0
        self._config = config

    def reserve(self, size: int, already: int) -> int:
        """Grows a body's reservation from `already` to hold `size` bytes, and gives it. Raises Refusal."""
        config = self._config.current
        limits = config.requests
        if size > limits.max_body_bytes:
            raise too_large(config)
        if size <= max(already, SMALL_BODY_BYTES):
            return already
        others = self.reserved_bytes - already
        if others and others + size > limits.max_buffered_bytes:
            message = "The gateway is holding too many large requests. Try again shortly."
            raise Refusal(503, "overloaded", message, {"retry-after": "1"})
        self.reserved_bytes = others + size
        return size

    def release(self, reserved: int) -> None:
        self.reserved_bytes -= reserved


def too_large(config: Config) -> Refusal:
    limit = config.requests.max_body_bytes
    return Refusal(413, "request_too_large", f"The request body is over the limit of {limit} bytes.")
