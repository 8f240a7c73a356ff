"""The caller of one request."""

from msgspec import Struct

from extproc.config.schema import TenantRules
from extproc.domain.values import Refusal


class Principal(Struct, frozen=True):
    """Who is calling, with their rules as they stood on arrival. A change affects only later requests."""

    tenant: str
    key_name: str = ""  # empty if the caller was not known by a key
    rules: TenantRules = TenantRules()

    def may_use(self, model: str) -> bool:
        """`model` is the name that a client asks for, which may be an alias."""
        return self.rules.models is None or model in self.rules.models

    def check_not_suspended(self) -> None:
        if self.rules.suspended:
            raise Refusal(403, "tenant_suspended", "This tenant is suspended.")


# Stands in until a request is identified, and for good if it cannot be while we only meter.
UNIDENTIFIED = Principal("unknown")
