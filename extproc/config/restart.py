"""Which settings are read only at start-up, from their marks in the schema."""

from collections.abc import Iterator
from operator import attrgetter
from typing import get_args, get_type_hints

from msgspec.structs import fields

from extproc.config.schema import Config
from extproc.config.section import NEEDS_RESTART, Section


def _marked(section: type[Section]) -> Iterator[tuple[str, str]]:
    """The dotted key and the dotted attribute of each marked setting."""
    hints = get_type_hints(section, include_extras=True)
    for field in fields(section):
        hint = hints[field.name]
        if NEEDS_RESTART in get_args(hint):
            yield field.encode_name, field.name
        elif isinstance(field.default, Section):
            for key, attribute in _marked(type(field.default)):
                yield f"{field.encode_name}.{key}", f"{field.name}.{attribute}"


# By the key as the file spells it, such as `log.level`: how to read the setting from a Config.
RESTART_SETTINGS = {key: attrgetter(attribute) for key, attribute in _marked(Config)}


def awaiting_restart(started_with: Config, wanted: Config) -> list[str]:
    """The keys whose new values a running process cannot take up."""
    return [key for key, read in RESTART_SETTINGS.items() if read(started_with) != read(wanted)]
