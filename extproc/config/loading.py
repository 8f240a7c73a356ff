"""Turns a YAML file into a Config, or into an error that names the key and its line."""

import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

from extproc.config.schema import Config
from extproc.config.tuning import MIB

MAX_FILE_BYTES = 8 * MIB
MAX_VALUES = 500_000
MAX_DEPTH = 20

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STRAYS = {b"\t": "a tab", "\N{NO-BREAK SPACE}".encode(): "a no-break space", b"```": "a Markdown fence"}
_MERGE = "tag:yaml.org,2002:merge"


class ConfigError(Exception):
    """A setting is wrong. The message says which, and never holds a secret."""


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: the file is over {MAX_FILE_BYTES // MIB} MiB")
    return text


def load_config(path: Path | None, overrides: Mapping[str, Any] | None = None) -> Config:
    """The config for this process to run on: the file's, with its variables and files found."""
    config = parse_config(read_file(path) if path else b"", overrides, str(path or "settings"))
    check_environment(config)
    return config


def check_environment(config: Config) -> None:
    """Checks the variables and files that the config names. Not in parsing, which doctor does from afar."""
    for kind, upstreams in (("pool", config.pools), ("provider", config.providers)):
        for upstream in upstreams:
            if upstream.api_key_env and not re.fullmatch(r"[ -~]+", upstream.api_key or ""):
                state = "holds more than printable ASCII" if upstream.api_key else "is unset or empty"
                raise ConfigError(
                    f"the {kind} `{upstream.name}` takes its key from {upstream.api_key_env}, which {state}"
                )
    for provider in config.providers:
        if provider.ca_file:
            try:
                ssl.create_default_context(cafile=provider.ca_file)
            except OSError as error:
                cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
                raise ConfigError(f"the `caFile` of the provider `{provider.name}`: {cause}") from None


def parse_config(text: bytes, overrides: Mapping[str, Any] | None = None, source: str = "config") -> Config:
    """Parses and checks a file's text. `overrides` has top-level keys from flags, which beat the file."""
    overrides = overrides or {}
    lines: dict[str, int] = {}
    try:
        _check_depth(text)
        document = _read_document(text, lines)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(source + _explain(error, text)) from None
    except yaml.YAMLError:
        raise ConfigError(f"{source}: the file is not text in UTF-8, or in UTF-16 with a BOM") from None
    try:
        return msgspec.convert({**document, **overrides}, Config, strict=False)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$")
        place = place.rstrip("`")
        if unknown := re.match(r"Object contains unknown field `(.*)`", cause):
            cause, place = "unknown key", f"{place}.{unknown[1]}"
        overridden = re.split(r"[.\[]", place.lstrip("."))[0] in overrides
        where = "flag or variable" if overridden else source
        if not overridden and place and place in lines:
            where += f", line {lines[place]}"
        raise ConfigError(": ".join(filter(None, (where, place.lstrip("."), cause)))) from None


def _explain(error: yaml.MarkedYAMLError, text: bytes) -> str:
    """Describes a YAML error. Unlike str(error), it never quotes the line, which may hold a secret."""
    number = error.problem_mark.line if error.problem_mark else 0
    near = b"\n".join(text.split(b"\n")[max(0, number - 1) : number + 1])
    hints = "".join(
        f"; there is {name} on or before this line" for mark, name in _STRAYS.items() if mark in near
    )
    return f", line {number + 1}: {error.context or 'invalid YAML'}: {error.problem}{hints}"


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError("invalid config", None, message, mark)


def _check_depth(text: bytes) -> None:
    """Refuses deep nesting before the tree is built, because libyaml's builder overflows the C stack."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} deep", event.start_mark)


def _check_has_colon(key: yaml.ScalarNode, value: yaml.Node) -> None:
    """In braces YAML takes a word with no colon for a key with no value, so `{spend: 1,250}` would be 1."""
    if value.value != "" or not value.tag.endswith(":null"):
        return
    if key.value[:1].isdecimal():
        raise _problem("a comma ends a number; write 1250.5, not 1,250.5 or 1250,5", key.start_mark)
    if key.end_mark.index == value.start_mark.index:
        raise _problem("a key has no colon and no value; write it like `reportOnly: true`", key.start_mark)


def _check_count(key: yaml.ScalarNode, value: yaml.Node) -> None:
    """Whoever writes `tokens: 200.000` does not mean 200."""
    is_count = key.value in ("tokens", "requests") and isinstance(value, yaml.ScalarNode)
    if is_count and re.fullmatch(r"\d{1,3}\.000", value.value):
        raise _problem(f"`{key.value}` is a whole number; write it without a point", value.start_mark)


def _read_document(text: bytes, lines: dict[str, int]) -> dict[str, Any]:
    """Plain values, with each place's line noted in `lines`.

    Scalars stay strings until the schema types them, so `name: no` or `model: 3.10` mean what they say.
    A key with no value counts as absent.
    """
    remaining = MAX_VALUES

    def read(node: yaml.Node, place: str, depth: int) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0 or depth > MAX_DEPTH:
            raise _problem(f"more than {MAX_VALUES} values, or an anchor that holds itself", node.start_mark)
        lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [read(item, f"{place}[{index}]", depth + 1) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            if re.fullmatch(r"\d{1,3}(_\d{3})+", node.value) and node.tag.endswith(":int"):
                return node.value.replace("_", "")
            return None if node.tag.endswith(":null") else node.value
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be a name", key.start_mark)
            if key.tag == _MERGE:
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise _problem("`<<` takes a mapping", key.start_mark)
                    merged = read(base, place, depth + 1) | merged
                continue
            if node.flow_style:
                _check_has_colon(key, value)
            _check_count(key, value)
            if key.value in own:
                raise _problem(f"the key `{key.value}` appears twice", key.start_mark)
            lines[f"{place}.{key.value}"] = key.start_mark.line + 1
            own[key.value] = read(value, f"{place}.{key.value}", depth + 1)
        return {key: value for key, value in (merged | own).items() if value is not None}

    roots = [root for root in yaml.compose_all(text, _Loader) if not root.tag.endswith(":null")]
    if not roots:
        return {}
    if len(roots) > 1 or not isinstance(roots[0], yaml.MappingNode):
        raise _problem("the file must be one mapping, with keys such as `pools`", roots[-1].start_mark)
    document: dict[str, Any] = read(roots[0], "", 0)
    return document
