"""Release 1's commands, settings and names are all still there. tests/e2e checks a running gateway's."""

import ast
import sys
from importlib.metadata import entry_points

import pytest
import yaml

from testkit.interfaces import (
    HELP_COLUMNS,
    RELEASE_1_DATA,
    assert_none_gone,
    command_line,
    helm_values,
    of_release_1,
)
from testkit.programs import ROOT


@pytest.fixture
def extproc(monkeypatch, capsys):
    """Runs the installed command in process, which must succeed, and gives its output."""
    [script] = entry_points(group="console_scripts", name="extproc")
    monkeypatch.setenv("COLUMNS", HELP_COLUMNS)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["extproc", *arguments])
        with pytest.raises(SystemExit) as ended:
            script.load()()
        output = capsys.readouterr()
        assert ended.value.code == 0, output.err
        return output.out

    return run


def test_commands_flags_and_their_variables_remain(extproc):
    released = of_release_1("command", "flag", "variable")
    assert_none_gone(released, command_line(extproc))


def test_helm_values_remain():
    released = of_release_1("value")
    assert_none_gone(released, helm_values(ROOT))


@pytest.mark.parametrize("name", ["config-with-keys.yaml", "config-with-header.yaml"])
def test_config_keys_remain(extproc, name):
    assert extproc("check", str(RELEASE_1_DATA / name))


def test_error_codes_and_other_names_remain():
    trees = [ast.parse(file.read_text()) for file in (ROOT / "extproc").rglob("*.py")]
    spelled = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    groups = yaml.safe_load((RELEASE_1_DATA / "names.yaml").read_text())
    released = {name for names in groups.values() for name in names}
    assert_none_gone(released, spelled)
