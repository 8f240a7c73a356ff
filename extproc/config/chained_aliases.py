"""Finds aliases that lead to other aliases, which are never expanded."""

from collections.abc import Iterator

from extproc.config.schema import Config

CHAINED_ALIAS_FIX = "Name the models behind that alias instead."


def chained_aliases(config: Config) -> Iterator[str]:
    """Describes each target that is an alias, unless the file shows it to be a served model's name too."""
    served = {model for pool in config.pools for model in pool.models}
    served |= {
        alias.name for alias in config.models for each in alias.targets if each.full_name == alias.name
    }
    for alias in config.models:
        for target in alias.members:
            if not target.provider and target.model in config.aliases and target.model not in served:
                yield (
                    f"The alias `{alias.name}` leads to `{target.model}`, which is not expanded again: "
                    "its requests fail unless a pod serves a model of that very name."
                )
