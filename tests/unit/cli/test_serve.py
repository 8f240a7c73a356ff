import pytest
import typer
from typer.testing import CliRunner

from extproc.cli import app


def test_serve_takes_every_variable_that_up_hands_to_its_replicas():
    commands = typer.main.get_command(app).commands
    of_up, of_serve = ({option.envvar for option in commands[name].params} for name in ("up", "serve"))
    assert of_up - of_serve == {"EXTPROC_LISTEN"}  # Envoy's address


@pytest.mark.parametrize("command", [["check"], ["serve", "--config"], ["up", "--config"]])
def test_a_missing_key_stops_a_command_with_its_variables_name(command, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_KEY", raising=False)
    file = tmp_path / "config.yaml"
    file.write_text("pools: [{name: llama, endpoints: [], apiKeyEnv: LLAMA_KEY}]")
    result = CliRunner().invoke(app, [*command, str(file)])
    assert result.exit_code == 1
    assert result.stderr == "error: the pool `llama` takes its key from LLAMA_KEY, which is unset or empty\n"
