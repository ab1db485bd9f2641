"""The environment variables that workers on other machines get from the shell that starts the run."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from surefoot.config import Config

_ALWAYS = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE")
_BY_LOGGER = {"wandb": "WANDB_*", "mlflow": "MLFLOW_*", "swanlab": "SWANLAB_*"}


def variables_for_workers(config: Config, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment variables to forward to workers: only those of services that the run uses."""
    patterns = [*_ALWAYS, *config.turns.env]
    patterns += [_BY_LOGGER[name] for name in config.loggers if name in _BY_LOGGER]
    if config.rollout.engine == "vllm" or config.is_teacher_served:
        patterns.append("VLLM_API_KEY")
    for reward in config.rewards:
        if "key_env" in reward.options:
            patterns.append(str(reward.options["key_env"]))
        elif reward.name == "judge":
            patterns.append("JUDGE_API_KEY")
    variables = {}
    for name, value in environment.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            variables[name] = value
    return variables
