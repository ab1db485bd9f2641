"""Defines the settings, and parses and checks them into a `Config`."""

from surefoot.config.parse import load_config, read_settings
from surefoot.config.schema import Config
from surefoot.config.specs import DataSpec, RewardSpec

__all__ = ["Config", "DataSpec", "RewardSpec", "load_config", "read_settings"]
