"""A request's body as it arrives."""

from extproc.domain.values import Refusal
from extproc.envoy.body_budget import BodyBudget
from extproc.exchange.large_bodies import LARGE_BODY_BYTES


class RequestBody:
    """Collects chunks within the memory budget.

    A body past a limit is refused. When we may not refuse, it is marked unread instead, and passes by.
    """

    def __init__(self, budget: BodyBudget, declared_size: int | None, *, may_refuse: bool) -> None:
        self.declared_size = declared_size
        self.size = 0
        self.is_unread = False
        # Whether other streams must get their turn between one pass over it and the next.
        self.is_large = (declared_size or 0) > LARGE_BODY_BYTES
        self.reserved_bytes = 0
        self._budget = budget
        self._may_refuse = may_refuse
        self._chunks: list[bytes] = []

    @property
    def has_declared_size(self) -> bool:
        return self.size == self.declared_size

    def expect(self) -> None:
        """Reserves the declared size, so that a body that cannot fit is refused before it is uploaded."""
        if self.declared_size:
            self._make_room(self.declared_size)

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size != self.declared_size:  # or else `expect` has seen to it
            self.is_large |= self.size > LARGE_BODY_BYTES
            self._make_room(self.size)
        self._chunks.append(chunk)

    def take(self) -> bytes:
        """All that has come since the last call."""
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body

    def release(self) -> None:
        if self.reserved_bytes:
            self._budget.release(self.reserved_bytes)
            self.reserved_bytes = 0

    def _make_room(self, size: int) -> None:
        if self.is_unread:
            return
        try:
            self.reserved_bytes = self._budget.reserve(size, self.reserved_bytes)
        except Refusal:
            if self._may_refuse:
                raise
            self.is_unread = True
            self.release()
