"""How long a tenant's replies run when its requests set no limit on them."""

MAX_PAIRS = 4096
_WEIGHT_OF_LATEST = 0.2


class ReplySizes:
    """A moving average for each tenant and model, kept only while it is above the default hold."""

    def __init__(self) -> None:
        self._tokens: dict[tuple[str, str], float] = {}  # the latest comes last

    def tokens_to_hold(self, tenant: str, model: str, default: int) -> int:
        return max(default, round(self._tokens.get((tenant, model), 0))) if self._tokens else default

    def learn(self, tenant: str, model: str, tokens: int, default: int) -> None:
        earlier = self._tokens.pop((tenant, model), default)
        average = earlier + _WEIGHT_OF_LATEST * (tokens - earlier)
        if average > default:
            self._tokens[tenant, model] = average
            if len(self._tokens) > MAX_PAIRS:
                del self._tokens[next(iter(self._tokens))]
