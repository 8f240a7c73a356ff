"""The caller of one request."""

from msgspec import Struct

from extproc.config.tenants import Limit, TenantRules
from extproc.domain.values import Refusal


class Principal(Struct, frozen=True):
    """Who is calling, with their rules as they stood on arrival. A change affects only later requests."""

    tenant: str  # the tenant's id
    key_name: str = ""  # the key's id, which the ledger calls its name; empty without a key
    rules: TenantRules = TenantRules()
    key_limits: tuple[Limit, ...] = ()
    tenant_name: str = ""  # for people to read; nothing is keyed by it

    @property
    def is_confined(self) -> bool:
        """Whether there is any model that it may not use."""
        return self.rules.models is not None or bool(self.rules.denied_models)

    def may_use(self, model: str) -> bool:
        """`model` is the name that a client asks for, which may be an alias."""
        allowed = self.rules.models
        return model not in self.rules.denied_models if allowed is None else model in allowed

    def check_not_suspended(self) -> None:
        if self.rules.suspended:
            raise Refusal(403, "tenant_suspended", "This tenant is suspended.")


# Stands in until a request is identified, and for good if it cannot be while we only meter.
UNIDENTIFIED = Principal("unknown")
