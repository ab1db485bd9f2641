from surefoot.config.parse import dump_config, load_config, read_settings
from surefoot.config.schema import Config
from surefoot.config.specs import DataSpec, RewardSpec

__all__ = ["Config", "DataSpec", "RewardSpec", "dump_config", "load_config", "read_settings"]
