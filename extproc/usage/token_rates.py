"""Learns how many tokens each feature of a prompt costs on each model, from the counts that servers report.

A tenant's requests fit rates of its own. For kinds of text that it has not sent, it borrows from the other
tenants, each of whom has one vote on a rate however much it sends. A hold borrows the median vote. A bill
counts the starting rate as a vote too, so no tenant alone can move another's.
"""

import math
from array import array
from collections.abc import Sequence
from operator import mul
from statistics import median_low
from typing import NamedTuple

from extproc.formats.prompt_size import PROMPT_FEATURES, PromptSize
from extproc.formats.text_features import TEXT_FEATURES


class _Start(NamedTuple):
    """What is believed of a rate before any request."""

    rate: float  # tokens for one of the feature
    spread: float  # the standard deviation among tokenizers
    floor: float = 0.6  # the share of the agreed rate that a tenant pays, whatever its own requests taught


# Near the tokenizers of Llama 3 and Qwen, and lower where tokenizers differ most: a request that is refused
# for its estimate teaches nothing.
_STARTS = {
    "common_letters": _Start(0.18, 0.03),
    "rare_letters": _Start(1.0, 0.35),
    "capitals": _Start(0.6, 0.2),
    "case_changes": _Start(1.4, 0.4),
    "foreign_words": _Start(0.2, 0.25),
    "digits": _Start(0.8, 0.25),
    "punctuation": _Start(0.68, 0.15),
    "spaces": _Start(0.08, 0.05),
    "line_breaks": _Start(0.8, 0.3),
    "accented_letters": _Start(0.6, 1.2),
    "greek_cyrillic": _Start(0.3, 0.4),
    "hebrew_arabic": _Start(0.4, 0.5),
    "indic_thai": _Start(0.5, 1.0),
    "cjk": _Start(0.7, 0.8),
    "hangul": _Start(0.75, 1.0),
    "symbols": _Start(1.0, 0.4),
    "other_scripts": _Start(1.3, 1.2),
    "messages": _Start(5, 2),
    "media_items": _Start(1000, 1000, floor=0.1),
    "chats": _Start(10, 30),
    "tool_lists": _Start(50, 100, floor=0),
}
_CHATS = PROMPT_FEATURES.index("chats")
_START_RATES = [_STARTS[name].rate for name in PROMPT_FEATURES]
_START_VARIANCES = [_STARTS[name].spread ** 2 for name in PROMPT_FEATURES]
_FLOORS = [_STARTS[name].floor for name in PROMPT_FEATURES]
# Media and tools vary as much between requests as between models, so a margin for them would never go.
_SPREADS_FOR_MARGIN = [_STARTS[name].spread * (name in (*TEXT_FEATURES, "chats")) for name in PROMPT_FEATURES]

# Padding that counts for nothing could keep a sample from meeting the text, so every byte counts a little.
MAX_BYTES_PER_TOKEN = 40

MAX_FITS = 4096
MAX_FITS_PER_TENANT = 32
MAX_MODELS = 256
MAX_VOTES = 15

# How far a count lies from the best estimate that these features allow.
_NOISE_SHARE = 0.06
_NOISE_TOKENS = 4
# A count further off than this many standard deviations moves the rates no more than one that is that far.
_OUTLIER_DEVIATIONS = 2.5
# Each lesson restores this share of the starting doubt, so that rates follow a model that was replaced.
_FORGETTING = 0.001
# A lesson costs the CPU of five estimates. A fit earns them by its requests, and keeps some for surprises.
_MAX_CREDIT = 96
_CREDIT_FOR_SURPRISES = 32
_CREDIT_PER_REQUEST = 1 / 64
_SURPRISE_SHARE = 0.15
_SURPRISE_TOKENS = 12
# A tenant votes on a rate once its doubt has fallen to this share of the start.
_VOTING_DOUBT = 0.6
# Shared rates change only by steps of this share of a spread, since each change costs every tenant work.
_SHARED_STEP = 0.1


class _SharedRates:
    """The tenants' votes on one model's rates. A list of rates is replaced, never changed."""

    def __init__(self) -> None:
        self.seen = _START_RATES  # the median vote
        self.agreed = _START_RATES  # what most votes, and so at least two tenants, bear out
        self.floors = list(map(mul, _START_RATES, _FLOORS))
        self.unknown_spreads = list(_SPREADS_FOR_MARGIN)  # 0 once a rate has a vote
        self._votes: list[dict[str, float]] = [{} for _ in PROMPT_FEATURES]

    def vote(self, tenant: str, feature: int, rate: float) -> None:
        start = _START_RATES[feature]
        votes = self._votes[feature]
        self.unknown_spreads[feature] = 0
        votes.pop(tenant, None)
        votes[tenant] = max(rate, start / 4)
        if len(votes) > MAX_VOTES:
            del votes[next(iter(votes))]
        self.seen = _with_rate(self.seen, feature, median_low(votes.values()))
        ranked = sorted([start, *votes.values()])
        low, high = ranked[(len(ranked) - 1) // 2], ranked[len(ranked) // 2]
        agreed = _with_rate(self.agreed, feature, min(max(start, low), high))
        if agreed is not self.agreed:
            self.agreed = agreed
            self.floors = list(map(mul, agreed, _FLOORS))


def _with_rate(rates: list[float], feature: int, rate: float) -> list[float]:
    if (rate - rates[feature]) ** 2 < _SHARED_STEP**2 * _START_VARIANCES[feature]:
        return rates
    return [*rates[:feature], rate, *rates[feature + 1 :]]


class _Fit:
    """One tenant's rates on one model: a Bayesian linear regression, updated as a Kalman filter."""

    def __init__(self) -> None:
        self.rates = _START_RATES
        self._credit: float = _MAX_CREDIT
        self._covariance = [array("d", bytes(8 * len(PROMPT_FEATURES))) for _ in PROMPT_FEATURES]
        for feature, row in enumerate(self._covariance):
            row[feature] = _START_VARIANCES[feature]
        self._rebased: tuple[list[float], list[float]] | None = None

    def doubt(self, feature: int) -> float:
        return self._covariance[feature][feature] / _START_VARIANCES[feature]

    def rebased(self, shared: list[float]) -> list[float]:
        """The rates that the same lessons would have given, had they started from `shared`."""
        if self._rebased is None or self._rebased[0] is not shared:
            pulls = [
                (new - old) / variance
                for new, old, variance in zip(shared, _START_RATES, _START_VARIANCES, strict=True)
            ]
            rates = [rate + _dot(row, pulls) for rate, row in zip(self.rates, self._covariance, strict=True)]
            self._rebased = (shared, rates)
        return self._rebased[1]

    def takes_lesson(self, is_surprise: bool) -> bool:
        self._credit = min(_MAX_CREDIT, self._credit + _CREDIT_PER_REQUEST)
        return self._credit >= (1 if is_surprise else _CREDIT_FOR_SURPRISES)

    def learn(self, counts: Sequence[float], tokens: int) -> None:
        gains = [_dot(row, counts) for row in self._covariance]
        error = tokens - _dot(self.rates, counts)
        variance = _dot(gains, counts) + (_NOISE_SHARE * tokens) ** 2 + _NOISE_TOKENS**2
        variance *= max(1, abs(error) / variance**0.5 / _OUTLIER_DEVIATIONS)
        self.rates = [rate + gain * error / variance for rate, gain in zip(self.rates, gains, strict=True)]
        for feature, gain in enumerate(gains):
            if gain:
                step = gain / variance
                row = array(
                    "d",
                    [old - step * other for old, other in zip(self._covariance[feature], gains, strict=True)],
                )
                row[feature] += _FORGETTING * (_START_VARIANCES[feature] - row[feature])
                self._covariance[feature] = row
        self._credit -= 1
        self._rebased = None


class TokenRates:
    """Turns a prompt's size into tokens. A model here is a tokenizer: an adapter goes by its parent."""

    def __init__(self) -> None:
        self._fits: dict[str, dict[str, _Fit]] = {}  # by tenant, then model; the latest to learn comes last
        self._fit_count = 0
        self._shared: dict[str, _SharedRates] = {}
        self._unlearned = _SharedRates()

    def tokens_to_hold(self, tenant: str, model: str, size: PromptSize) -> int:
        shared = self._shared.get(model, self._unlearned)
        return self._estimate(tenant, model, size, shared.seen, shared.floors)

    def tokens_to_bill(self, tenant: str, model: str, size: PromptSize) -> int:
        shared = self._shared.get(model, self._unlearned)
        return self._estimate(tenant, model, size, shared.agreed, shared.floors)

    def doubt_in_tokens(self, model: str, size: PromptSize) -> float:
        """The standard deviation from a template and kinds of text that the model has not counted."""
        return math.hypot(*map(mul, self._shared.get(model, self._unlearned).unknown_spreads, size.counts))

    def knows_template(self, model: str) -> bool:
        return not self._shared.get(model, self._unlearned).unknown_spreads[_CHATS]

    def learn(self, tenant: str, model: str, size: PromptSize, held: int, reported: int) -> None:
        """Takes a prompt, what `tokens_to_hold` gave for it, and what the server counted."""
        fit = self._find(tenant, model)
        is_surprise = abs(reported - held) > _SURPRISE_SHARE * reported + _SURPRISE_TOKENS
        if fit and not fit.takes_lesson(is_surprise):
            return
        tokens = reported - size.token_ids
        # Far too few tokens mean that the server cut the prompt short, or ignored a part of it.
        if tokens <= 0 or tokens < _dot(self._unlearned.floors, size.counts) * 0.75:
            return
        fit = fit or _Fit()
        fit.learn(size.counts, tokens)
        self._keep(tenant, model, fit)
        shared = self._shared.pop(model) if model in self._shared else _SharedRates()
        self._shared[model] = shared
        if len(self._shared) > MAX_MODELS:
            del self._shared[next(iter(self._shared))]
        for feature, count in enumerate(size.counts):
            if count and fit.doubt(feature) < _VOTING_DOUBT:
                shared.vote(tenant, feature, fit.rates[feature])

    def _estimate(
        self, tenant: str, model: str, size: PromptSize, shared: list[float], floors: list[float]
    ) -> int:
        fit = self._find(tenant, model)
        rates = fit.rebased(shared) if fit else shared
        by_size = size.text_bytes / MAX_BYTES_PER_TOKEN
        return size.token_ids + round(max(_dot(rates, size.counts), _dot(floors, size.counts), by_size))

    def _find(self, tenant: str, model: str) -> _Fit | None:
        fits = self._fits.get(tenant)
        return fits.get(model) if fits else None

    def _keep(self, tenant: str, model: str, fit: _Fit) -> None:
        fits = self._fits[tenant] = self._fits.pop(tenant, {})
        self._fit_count -= len(fits)
        fits.pop(model, None)
        fits[model] = fit
        if len(fits) > MAX_FITS_PER_TENANT:
            del fits[next(iter(fits))]
        self._fit_count += len(fits)
        while self._fit_count > MAX_FITS:
            self._fit_count -= len(self._fits.pop(next(iter(self._fits))))


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    total: float = sum(map(mul, left, right))
    return total
