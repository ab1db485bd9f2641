"""`surefoot.train` and `surefoot.evaluate`: from settings to a launched job."""

import os
from pathlib import Path
from typing import Any

from surefoot.config import Config, load_config
from surefoot.config.parse import merge, read_yaml
from surefoot.errors import InputError
from surefoot.launch import launch
from surefoot.launch.job import Job
from surefoot.models.folders import find
from surefoot.reporting.folder import Run
from surefoot.rewards import is_function

__all__ = ["Run", "evaluate", "train"]

_EXAMPLES = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": "train.jsonl", "rewards": "math"}


def train(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> Run:
    """Trains, or resumes the run in `output`. `config` is a YAML file, which `settings` override.

    Raises InputError if the input is wrong, and RunError if the run could not go on.
    """
    checked = training_config(_settings(config, settings))
    launch(Job("train", checked))
    return Run(Path(checked.output or "").expanduser().absolute())


def training_config(settings: dict[str, Any]) -> Config:
    checked = load_config(settings)
    _require(checked, "model", "data")
    _check_rewards(checked)
    if checked.online and checked.rollout.samples == 1 and checked.advantage.baseline in ("mean", "others"):
        raise InputError(
            f"rollout.samples=1 gives {checked.algorithm} nothing to compare a completion with, so nothing would be "
            "learned. Set rollout.samples=8, or use algorithm=ppo or reinforce_pp."
        )
    return checked


def evaluate(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> dict[str, Any]:
    """Scores `model` on `data`, and returns the figures, with `score`."""
    settings = merge({"output": "runs/eval"}, _settings(config, settings))
    given = load_config(settings)
    _require(given, "model", *([] if given.eval.data else ["data"]))
    if (
        "algorithm" not in settings
        and not given.rewards
        and find(given.model, remote_code=given.remote_code).is_classifier
    ):
        given = load_config(settings | {"algorithm": "reward"})
    _check_rewards(given)
    # With no training, `rollout.samples` and `rollout.temperature` can only be meant for the evaluation.
    meant = {"samples", "temperature"} & set(settings.get("rollout", ())) - set(settings.get("eval", ()))
    scoring = {name: getattr(given.rollout, name) for name in meant} | {"data": given.data or given.eval.data}
    scored = given.eval.model_copy(update=scoring | {"holdout": 0})
    if scored.filter_to and (scored.samples == 1 or not given.online):
        raise InputError("eval.filter_to needs several sampled tries at each row. Set eval.samples=16.")
    changes = {
        "data": [],
        "eval": scored,
        "lora": type(given.lora)(),
        "pretrain": type(given.pretrain)(),
        "loss": given.loss.model_copy(update={"preference": "simpo"}),  # There is no reference to compare with.
    }
    return launch(Job("evaluate", given.model_copy(update=changes)))


def _settings(config: str | os.PathLike[str] | None, settings: dict[str, Any]) -> dict[str, Any]:
    return merge({} if config is None else read_yaml(Path(config)), settings)


def _require(config: Config, *names: str) -> None:
    for name in names:
        if not getattr(config, name):
            raise InputError(f"The setting {name} is missing. Give it, as in {name}={_EXAMPLES[name]}.")


def _check_rewards(config: Config) -> None:
    if config.online and not config.environment:
        _require(config, "rewards")
    elif config.rewards and not config.online:
        raise InputError(
            f"algorithm={config.algorithm} learns from the replies in its data and would ignore `rewards`. Remove that "
            "setting, or use algorithm=grpo or ppo."
        )
    for spec in config.rewards:
        is_function(spec)  # Refuses an unknown name before anything heavy starts.
