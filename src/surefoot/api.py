"""`surefoot.train` and `surefoot.evaluate`: from settings to a launched job."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from surefoot.config import Config, load_config
from surefoot.config.distillation import check_distillation
from surefoot.config.parse import merge
from surefoot.errors import InputError
from surefoot.jobs.requests.branching import with_inherited_settings
from surefoot.jobs.requests.evaluation import evaluation_config, reference_of, with_run_date
from surefoot.jobs.requests.refusals import refuse_ignored
from surefoot.jobs.requests.request import Request
from surefoot.launch.job import Job
from surefoot.launch.launcher import launch
from surefoot.rewards.names import is_function
from surefoot.runs.folder import Run
from surefoot.runs.stored import stored_run

__all__ = ["Run", "evaluate", "train"]

_EXAMPLES = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": "train.jsonl", "rewards": "math"}


def train(
    config: str | os.PathLike[str] | None = None,
    /,
    *,
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = (),
    **settings: Any,
) -> Run:
    """Trains a model, or resumes the run that is in `output`.

    Args:
        config: A YAML file of settings.
        callbacks: Each gets the metrics after each step, on the main worker. If one returns False, the run saves and
            ends as finished.
        **settings: They override the file's. A section is a dict, as in `rollout={"samples": 4}`.

    Raises:
        InputError: The input is wrong.
        RunError: The run could not go on.
    """
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions, each of which takes a step's metrics.")
    return run_training(Request.of(config, settings), callbacks)


def run_training(request: Request, callbacks: Sequence[Callable[..., Any]] = ()) -> Run:
    config = training_config(request)
    launch(Job("train", config, {"callbacks": callbacks}))
    return Run(Path(config.output or "").expanduser().absolute())


def training_config(request: Request) -> Config:
    request = with_inherited_settings(request)
    config = load_config(request.settings)
    _require(config, "model", "data")
    check_distillation(config)
    _check_rewards(config)
    compares_siblings = config.online and config.advantage.baseline in ("mean", "others")
    if compares_siblings and config.rollout.samples == 1 and (config.has_rewards or not config.teacher):
        raise InputError(
            f"rollout.samples=1 gives {config.algorithm} nothing to compare a completion with, so nothing would be "
            "learned. Set rollout.samples=8, or use algorithm=ppo or reinforce_pp."
        )
    if config.optim.lr == "auto" and not config.online:
        raise InputError(
            f"optim.lr=auto is steered by a policy's own samples, and algorithm={config.algorithm} has none. Give a "
            "number, or find one with `surefoot sweep --over optim.lr=1e-5,1e-4,1e-3`."
        )
    if config.algorithm == "reward" and config.pretrain.data and not stored_run(config.output):
        raise InputError("pretrain.data needs a language-model head, which a reward model does not have. Remove it.")
    refuse_ignored(config, request)
    return config


def evaluate(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> dict[str, Any]:
    """Scores `model` on `data`.

    Args:
        config: A YAML file of settings. That of a run with held-out rows repeats its evaluation, unless `data` is
            given beside it.
        **settings: They override the file's.

    Returns:
        The figures that `surefoot eval` prints. `score` is the mean reward, the accuracy on pairs, or SFT's token
        accuracy.
    """
    return run_evaluation(Request.of(config, settings))


def run_evaluation(request: Request) -> dict[str, Any]:
    request = with_run_date(request)
    settings = merge({"output": "runs/eval"}, request.settings)
    given = load_config(settings)
    _require(given, "model")
    if not given.eval.data:
        _require(given, "data")
    is_algorithm_open = "algorithm" not in settings and not given.rewards and not given.agent
    if is_algorithm_open and _is_reward_model(given):
        given = load_config(settings | {"algorithm": "reward"})
    check_distillation(given)
    _check_rewards(given)
    reference = reference_of(given, request)
    eval_config = evaluation_config(given, request, has_reference=reference is not None)
    if eval_config.eval.filter_to and (eval_config.eval.samples == 1 or not given.online):
        raise InputError("eval.filter_to needs several sampled tries at each row. Set eval.samples=16.")
    if reference and Path(reference).expanduser().exists():
        reference = str(Path(reference).expanduser().absolute())  # Workers may have another working directory.
    return launch(Job("evaluate", eval_config, {"reference": reference}))


def run_sampling(request: Request) -> list[dict[str, Any]]:
    """Launches a job that samples completions for a data set's rows as an evaluation would, but needs no rewards."""
    request = with_run_date(request)
    given = load_config(request.settings)
    _require(given, "model")
    if not given.eval.data:
        _require(given, "data")
    if given.teacher or not given.online:  # A run's config.yaml still names its rows and its template.
        given = given.updated({"algorithm": "grpo", "algorithm_class": None, "teacher": None})
    return launch(Job("sample", evaluation_config(given, request, has_reference=False)))


def _is_reward_model(config: Config) -> bool:
    from surefoot.jobs.checkpoint_models import model_folder
    from surefoot.models.spec import resolve_model

    folder = model_folder(config.model)
    return resolve_model(folder, remote_code=config.remote_code, revisions=config.revisions).is_classifier


def _require(config: Config, *names: str) -> None:
    for name in names:
        if not getattr(config, name):
            raise InputError(f"The setting {name} is missing. Give it, as in {name}={_EXAMPLES[name]}.")


def _check_rewards(config: Config) -> None:
    if config.online and not (config.environment or config.agent or config.teacher):
        _require(config, "rewards")
    elif config.rewards and not config.online:
        raise InputError(
            f"algorithm={config.algorithm} learns from the replies in its data and would ignore `rewards`. Remove that "
            "setting, or use algorithm=grpo or ppo."
        )
    for spec in config.rewards:
        is_function(spec)  # Refuses an unknown name before anything heavy starts.
