"""The settings of aliases and prices."""

from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from extproc.config.section import Count, Name, PoolName, Section, require_amounts

ANY_MODEL = "*"  # as a price's model: every model without a price of its own


class Fallback(Section, frozen=True):
    """A model that an alias may lead to: one that the pools serve, or a provider's."""

    model: Name
    provider: PoolName | None = None

    @property
    def full_name(self) -> str:
        """The name in prices, limits and records: a provider's model is PROVIDER/MODEL."""
        return f"{self.provider}/{self.model}" if self.provider else self.model


class Target(Fallback, frozen=True):
    weight: Count = 1


class Alias(Section, frozen=True):
    name: Name
    targets: tuple[Target, ...]
    fallbacks: tuple[Fallback, ...] = ()
    fallback_after_seconds: Annotated[float, Meta(ge=0, le=3000)] | None = None

    def __post_init__(self) -> None:
        if not any(target.weight for target in self.targets):
            raise ValueError("an alias needs a target with a weight above 0")
        if self.fallback_after_seconds is not None and not self.fallbacks:
            raise ValueError("`fallbackAfterSeconds` needs `fallbacks`")

    @property
    def members(self) -> tuple[Fallback, ...]:
        """Every model that it may lead to: its targets, and then its fallbacks."""
        return (*self.targets, *self.fallbacks)

    @property
    def providers(self) -> tuple[str, ...]:
        return tuple(each.provider for each in self.members if each.provider)


class Price(Section, frozen=True):
    """Currency units for a million tokens, and for one second of audio."""

    model: Name
    input: Decimal = Decimal(0)
    output: Decimal = Decimal(0)
    cached_input: Decimal | None = None
    audio_second: Decimal | None = None

    def __post_init__(self) -> None:
        require_amounts(self.input, self.output, self.cached_input, self.audio_second)
