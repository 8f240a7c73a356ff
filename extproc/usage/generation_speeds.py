"""How fast each model generates for one request, learned from finished replies."""

from statistics import median_high, median_low

from extproc.domain.values import Usage

# Until a reply has been timed. Slow for a GPU, so that a guess errs in the tenant's favour.
START_TOKENS_PER_SECOND = 30.0
MIN_TOKENS_TO_TIME = 16
MAX_MODELS = 256
MAX_TENANTS_PER_MODEL = 31
# A reply's time includes its prefill, which says nothing of this speed.
_MAX_UNCACHED_PER_OUTPUT_TOKEN = 20
_WEIGHT_OF_LATEST = 0.2
# A tenant that makes its own replies slow does not make its hang-ups cheaper than this share of what most
# other tenants have seen. Beside a single other, the starting speed counts as one.
_FLOOR = 0.8


class GenerationSpeeds:
    """A moving average for each tenant. No tenant alone can move another's."""

    def __init__(self) -> None:
        self._speeds: dict[str, dict[str, float]] = {}  # by model, then tenant; the latest comes last

    def tokens_per_second(self, tenant: str, model: str) -> float:
        speeds = self._speeds.get(model, {})
        others = [speed for name, speed in speeds.items() if name != tenant]
        if tenant in speeds:
            witnesses = [START_TOKENS_PER_SECOND, *others] if len(others) == 1 else others
            return max(speeds[tenant], _FLOOR * median_low(witnesses or [0]))
        # The starting speed is left only as far as most tenants, and so at least two, agree.
        votes = [START_TOKENS_PER_SECOND, *others]
        return min(max(START_TOKENS_PER_SECOND, median_low(votes)), median_high(votes))

    def learn(self, tenant: str, model: str, usage: Usage, seconds: float) -> None:
        """Takes a finished reply of one choice, timed from when its request was sent.

        Timed from its first text, a reply that hides or buffers tokens would seem faster than any pod is.
        """
        steps = usage.output
        uncached = usage.input - (usage.cached_input or 0)
        if steps < MIN_TOKENS_TO_TIME or uncached > _MAX_UNCACHED_PER_OUTPUT_TOKEN * steps or seconds <= 0:
            return
        latest = seconds / steps
        speeds = self._speeds[model] = self._speeds.pop(model, {})
        # Averaging the time of a token, not its inverse, keeps one burst from counting for much.
        earlier = 1 / speeds.pop(tenant, 1 / latest)
        speeds[tenant] = 1 / (earlier + _WEIGHT_OF_LATEST * (latest - earlier))
        if len(speeds) > MAX_TENANTS_PER_MODEL:
            del speeds[next(iter(speeds))]
        if len(self._speeds) > MAX_MODELS:
            del self._speeds[next(iter(self._speeds))]
