"""What a request may cost before it runs, and what it is billed when no server says."""

from extproc.config import LiveConfig
from extproc.domain.values import Usage
from extproc.fleet.catalog import Catalog
from extproc.formats.apis import Api
from extproc.formats.request import ParsedRequest
from extproc.usage.prices import cost_of


class Billing:
    def __init__(self, config: LiveConfig, catalog: Catalog) -> None:
        self._config = config
        self._catalog = catalog

    def usage_to_reserve(self, api: Api, parsed: ParsedRequest) -> Usage:
        """The prompt's estimate, and all the output that the request allows."""
        max_tokens = parsed.max_tokens or self._config.current.requests.default_max_tokens
        input_tokens = parsed.prompt_tokens if api.billed else 0
        output_tokens = max_tokens * parsed.choices if api.generates_text else 0
        return Usage(input_tokens, output_tokens, source="estimated")

    def cost_to_reserve(self, usage: Usage, model: str) -> int:
        """A request that names no model is billed for the one that answers, which may be the dearest."""
        models = [model] if model else self._config.current.prices_by_model
        return max((self.cost(usage, each) for each in models), default=0)

    def usage_without_response(self, api: Api, parsed: ParsedRequest) -> Usage | None:
        """For a request that a server had, and that its client or our deadline ended before any response."""
        return Usage(parsed.prompt_tokens, source="estimated") if api.kind == "inference" else None

    def cost(self, usage: Usage | None, model: str) -> int:
        """In nanos."""
        return cost_of(usage, model, self._config.current, self._catalog) if usage else 0
