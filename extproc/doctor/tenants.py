"""Checks that anyone can call a gateway that asks for keys."""

from collections.abc import Iterator

from extproc.doctor.findings import Finding, problem
from extproc.doctor.objects import Installation, dig, title

_STORE_FLAGS = ("--data-dir", "--database")
_STORE_VARIABLES = ("EXTPROC_DATA_DIR", "EXTPROC_DATABASE")


def check_keys_can_exist(installation: Installation) -> Iterator[Finding]:
    config = installation.config
    if (
        config.auth == "keys"
        and not any(each.keys for each in config.tenants)
        and not _has_store(installation)
    ):
        text = "Every request gets 401: no tenant has a key, and without a store the admin API can make none."
        fix = "Set `database` or `persistence.enabled`, or give a tenant `keys`."
        yield problem(title(installation.deployment), text, fix)


def _has_store(installation: Installation) -> bool:
    """True also if a container takes variables that we cannot see."""
    return bool(installation.config.data_dir or installation.config.database) or any(
        container.get("envFrom")
        or any(variable["name"] in _STORE_VARIABLES for variable in dig(container, "env", ()))
        or any(argument.startswith(_STORE_FLAGS) for argument in dig(container, "args", ()))
        for container in dig(installation.deployment, "spec.template.spec.containers", ())
    )
