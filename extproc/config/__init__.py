"""Typed settings, read from a file, flags and the environment."""

from extproc.config.live import LiveConfig
from extproc.config.loading import ConfigError, load_config, parse_config
from extproc.config.schema import Config

__all__ = ["Config", "ConfigError", "LiveConfig", "load_config", "parse_config"]
