"""What usage costs, and what estimates have learned of each model."""

from extproc.config import LiveConfig
from extproc.domain.values import Usage
from extproc.exchange.recount import CountTokens, Recounter
from extproc.fleet.catalog import Catalog
from extproc.usage.generation_speeds import GenerationSpeeds
from extproc.usage.prices import cost_of, price_of
from extproc.usage.reply_sizes import ReplySizes
from extproc.usage.token_rates import TokenRates


class Billing:
    """Shared by all exchanges. Each has an `Estimate` of its own, which draws on this."""

    def __init__(self, config: LiveConfig, catalog: Catalog, count_tokens: CountTokens) -> None:
        self.recounter = Recounter(catalog, count_tokens)
        self.reply_sizes = ReplySizes()
        self.rates = TokenRates()
        self.speeds = GenerationSpeeds()
        self._config = config
        self._catalog = catalog

    @property
    def default_max_tokens(self) -> int:
        return self._config.current.requests.default_max_tokens

    def base_model(self, model: str) -> str:
        """An adapter has its parent's tokenizer, and about its speed."""
        return self._catalog.parent_of(model) or model

    def is_priced_by_second(self, model: str) -> bool:
        price = price_of(model, self._catalog.parent_of(model), self._config.current)
        return price is not None and price.audio_second is not None

    def cost_to_reserve(self, usage: Usage, model: str) -> int:
        """A request that names no model is billed for the one that answers, which may be the dearest."""
        models = [model] if model else self._config.current.prices_by_model
        return max((self.cost(usage, each) for each in models), default=0)

    def cost_of_input(self, tokens: int, model: str) -> int:
        return self.cost_to_reserve(Usage(tokens), model) if self._config.current.prices else 0

    def cost(self, usage: Usage | None, model: str) -> int:
        """In nanos."""
        return cost_of(usage, model, self._config.current, self._catalog) if usage else 0
