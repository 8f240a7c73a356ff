import pytest
import yaml

from extproc.config import parse_config
from extproc.config.chained_aliases import chained_aliases


def alias(name, *targets, **more):
    return {"name": name, "targets": [{"model": each} for each in targets], **more}


@pytest.mark.parametrize(
    ("config", "count"),
    [
        ({"models": [alias("a", "b"), alias("b", "m")]}, 1),
        ({"models": [alias("a", "m", fallbacks=[{"model": "b"}]), alias("b", "m")]}, 1),
        ({"models": [alias("a", "m"), alias("m", "m", "canary")]}, 0),
        (
            {
                "models": [alias("a", "b"), alias("b", "m")],
                "pools": [{"name": "p", "endpoints": [], "models": ["b"]}],
            },
            0,
        ),
    ],
)
def test_an_alias_of_an_alias_is_named_unless_a_served_model_has_that_name(config, count):
    assert len(list(chained_aliases(parse_config(yaml.safe_dump(config).encode())))) == count
