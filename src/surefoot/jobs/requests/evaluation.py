"""What `surefoot eval` scores, given settings that may have been written for training."""

from typing import Any

from surefoot.config.schema import Config
from surefoot.config.sections import Lora, Pretrain
from surefoot.errors import InputError
from surefoot.jobs.requests.request import Request
from surefoot.runs.stored import StoredRun, is_run_config, read_run_config, run_folder_of, stored_run


def repeats_a_run(config: Config, request: Request) -> bool:
    """Returns whether `surefoot eval` scores a training config's held-out rows, and not `data` that overrides it."""
    if not config.data or not (config.eval.data or config.eval.holdout):
        return False
    if "data" not in request.beside:
        return True
    beside = request.beside.get("eval") or {}
    return bool(beside.get("data") or beside.get("holdout"))


def evaluation_config(config: Config, request: Request, has_reference: bool) -> Config:
    settings = request.settings
    changes: dict[str, Any] = {"lora": Lora(), "pretrain": Pretrain(), "resume_from": None, "loss.router": 0.0}
    if repeats_a_run(config, request):
        # The rollout settings that came with the training data are the training's.
        settings = {}
        if "data" not in request.beside:
            settings = request.beside
        if "model" not in request.beside and config.rollout.engine != "vllm":
            changes["lora"] = config.lora  # The model that the run began with is held as it was then.
        if not config.date:
            run = _run_of_model(config)
            if run:
                changes["date"] = run.date
    else:
        changes["data"] = []
        as_for_training = [spec.updated({"default_splits": ("train",)}) for spec in config.data]
        changes |= {"eval.data": as_for_training or config.eval.data, "eval.holdout": 0}
    # With no training, `rollout.samples` and `rollout.temperature` can only be meant for the evaluation.
    for name in ("samples", "temperature"):
        if name in settings.get("rollout", ()) and name not in settings.get("eval", ()):
            changes[f"eval.{name}"] = getattr(config.rollout, name)
    if not has_reference and config.algorithm == "kto":
        raise InputError(
            "KTO's accuracy compares a model with the one that its run began with. Give the run's config.yaml, with "
            "model=RUN, or score the wanted replies with algorithm=sft."
        )
    if not has_reference and config.loss.preference != "orpo":
        changes["loss.preference"] = "simpo"
    return config.updated(changes)


def reference_of(config: Config, request: Request) -> str | None:
    """Returns the model that a DPO or KTO run began with, which its evaluations compare the policy with."""
    if not config.method.compares_with_start or not repeats_a_run(config, request):
        return None
    if request.in_file.get("model"):
        return str(request.in_file["model"])
    run = _run_of_model(config)
    if run:
        return run.settings.get("model")
    return None


def _run_of_model(config: Config) -> StoredRun | None:
    """Returns the run that produced `model`, if it used the same algorithm."""
    run = stored_run(run_folder_of(config.model))
    if run and run.settings.get("algorithm") == config.algorithm:
        return run
    return None


def with_run_date(request: Request) -> Request:
    """Sets the chat template's `date` to the day on which a run began, if the settings come from its config.yaml."""
    if request.file is None or not is_run_config(request.file):
        return request
    return Request(request.beside, request.file, request.in_file | {"date": read_run_config(request.file).date})
