"""Keeps names that clients choose from making unlimited series."""

from extproc.config import LiveConfig
from extproc.config.section import DEFAULT_NAME
from extproc.fleet.catalog import Catalog
from extproc.tenants.directory import TenantDirectory

OTHER = "other"
UNNAMED = "unknown"
MAX_LABEL_LENGTH = 256


class Labels:
    """Gives the metric label for a model, a tenant or an error code.

    Configured models and known tenants always keep their own. Other names get one until the cap is reached,
    and then share `other`.
    """

    def __init__(self, config: LiveConfig, catalog: Catalog, tenants: TenantDirectory) -> None:
        self.unlisted_tenants: set[str] = set()  # that the directory lacks, and that have a label
        self._config = config
        self._catalog = catalog
        self._tenants = tenants
        self._listed_models: set[str] = set()
        self._unlisted_models: set[str] = set()
        self._errors: set[str] = set()

    def model(self, name: str, was_served: bool) -> str:
        """A model's label. Names that no pod lists have their own cap, so they crowd out no real model."""
        if not name:
            return UNNAMED
        if name == OTHER or name in self._listed_models or name in self._unlisted_models:
            return name
        if name in self._config.current.model_names:
            return name
        if self._catalog.knows(name):
            return self._admit(self._listed_models, name)
        return self._admit(self._unlisted_models, name) if was_served else OTHER

    def tenant(self, name: str) -> str:
        if self._tenants.tenant(name) or name in (DEFAULT_NAME, UNNAMED, OTHER):
            return name
        return self._admit(self.unlisted_tenants, name)

    def error(self, code: str) -> str:
        return self._admit(self._errors, code)

    def _admit(self, seen: set[str], value: str) -> str:
        if len(seen) < self._config.current.metrics.max_label_values and len(value) <= MAX_LABEL_LENGTH:
            seen.add(value)
        return value if value in seen else OTHER
