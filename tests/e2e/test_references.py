"""The manual's references say what the code has, no more and no less."""

import ast
import re
from decimal import Decimal

import msgspec
import pytest
import typer
import yaml

from extproc.cli import app
from extproc.config import Config, parse_config
from extproc.config.restart import RESTART_SETTINGS
from extproc.config.tuning import MIB
from testkit.programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their keys are those of another setting.
DOCUMENTED_WHOLE = ("tenantDefaults", "tenants[].keys[].limits")


def table(page):
    """The second cell of each row that starts with a name in backticks."""
    return dict(re.findall(r"^\| `([^`]+)` \| *(.*?) *\|", (ROOT / "docs" / page).read_text(), re.MULTILINE))


def settings(shape, path=""):
    """Each key's path and default."""
    if isinstance(shape, msgspec.inspect.Metadata):
        yield from settings(shape.type, path)
    elif isinstance(shape, msgspec.inspect.UnionType):
        for option in shape.types:
            yield from settings(option, path)
    elif isinstance(shape, msgspec.inspect.VarTupleType):
        yield from settings(shape.item_type, f"{path}[]")
    elif isinstance(shape, msgspec.inspect.StructType):
        for field in shape.fields:
            name = f"{path}.{field.encode_name}".lstrip(".")
            inner = list(settings(field.type, name)) if name not in DOCUMENTED_WHOLE else []
            yield from inner or [
                (name, field.default if field.default_factory is msgspec.NODEFAULT else None)
            ]


def spell(default):
    if default is msgspec.NODEFAULT:
        return "required"
    if isinstance(default, bool):
        return str(default).lower()
    if isinstance(default, int) and default and default % MIB == 0:
        return f"{default // MIB} MiB"
    if isinstance(default, tuple):
        return str(list(default)) if default else ""
    return str(default) if isinstance(default, str | int | float | Decimal) else ""


def test_every_setting_is_documented_with_its_default():
    documented = {name: default for name, default in table("configuration.md").items() if name[0] != "-"}
    assert documented == {
        name: spell(default) for name, default in settings(msgspec.inspect.type_info(Config))
    }


def test_the_settings_that_need_a_restart_are_documented():
    sentence = re.search(
        r"needs a restart:(.*?)\.\n", (ROOT / "docs/configuration.md").read_text(), re.DOTALL
    )
    assert set(re.findall(r"`(.*?)`", sentence[1])) == RESTART_SETTINGS.keys()


def test_every_flag_of_serve_and_up_is_documented():
    commands = typer.main.get_command(app).commands
    flags = {option.opts[0] for name in ("serve", "up") for option in commands[name].params}
    assert {name for name in table("configuration.md") if name[0] == "-"} == flags


def test_every_metric_is_documented():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "extproc").rglob("*.py"))
    strings = {str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    names = {text for text in strings if re.fullmatch(r"(extproc|gen_ai_client|gen_ai_server)_[a-z_]+", text)}
    assert table("metrics.md").keys() == names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_config_examples_load(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
    keys = {field.encode_name for field in msgspec.structs.fields(Config)}
    for example in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        document = next(yaml.safe_load_all(example))
        if isinstance(document, dict) and document.keys() <= keys and page.name != "kubernetes.md":
            parse_config(
                re.sub(r"sha256:[^\"\s,}\]]+", lambda key: f"sha256:{key.start():064}", example).encode()
            )
