"""What differs between a resumed run and its checkpoint, and what follows from that."""

import math
from collections.abc import Sequence
from pathlib import Path

from surefoot.config import Config, load_config
from surefoot.config.ignored import inert_settings
from surefoot.config.parse import settings_matching
from surefoot.errors import InputError
from surefoot.jobs.resuming.definition import Definition, settings_of
from surefoot.jobs.setup import JobSetup
from surefoot.redaction import hide_secrets
from surefoot.runs.changes import LENGTH, Change, differing_digests
from surefoot.runs.checkpoints import Checkpoint
from surefoot.runs.folder import Run
from surefoot.training.evaluation import evaluation_temperature

_SCORING = (
    "rewards environment agent tools turns.* algorithm_class eval.data eval.holdout eval.rows eval.samples "
    "eval.temperature eval.max_tokens columns prompt system template chat_template_kwargs date limits.* images.* "
    "grading.* rollout.stop distill.divergence distill.hint loss.tokens model_config"
)
_NOT_SCORING = ("the code of loss.function", "the code of advantage.function", "the data's columns")


def changes_since(saved: Checkpoint, definition: Definition, setup: JobSetup, folder: Path) -> list[Change]:
    config = setup.config
    before = definition_at(saved, setup, folder)
    evaluates = bool(setup.inputs.held_out)
    # Only a class of the user's may read a setting that no algorithm of ours would.
    inert = set(inert_settings(config))
    if config.algorithm_class:
        inert &= {"epochs"}
    changes = [Change(**record) for record in saved.state.get("data_changes", ())]
    for name, new in definition.settings.items():
        old = before.settings.get(name, new)
        is_rounding = isinstance(old, float) and isinstance(new, float) and math.isclose(old, new, rel_tol=1e-12)
        if old != new and not is_rounding and name not in inert:
            changes.append(Change(saved.step + 1, name, old, new, evaluates and _affects_scores(name, config)))
    for name, digests in definition.contents.items():
        if pair := differing_digests(before.contents.get(name, {}), digests):
            changes.append(Change(saved.step + 1, name, *pair, evaluates and name not in _NOT_SCORING))
    return changes


def definition_at(saved: Checkpoint, setup: JobSetup, folder: Path) -> Definition:
    if "definition" in saved.state:
        stored = saved.state["definition"]
        return Definition(hide_secrets(stored["settings"]), stored["contents"])  # Older checkpoints hold secrets.
    if setup.stored is None:
        return Definition({})
    # The first release kept only config.yaml. An attempt that saved nothing may have rewritten it since.
    settings = settings_of(load_config(setup.stored.settings | {"date": setup.stored.date}))
    for change in Run(folder).changes:
        if change["step"] > saved.step:
            settings[change["name"]] = change["old"]
    return Definition(settings)


def _affects_scores(name: str, config: Config) -> bool:
    if name in ("rollout.max_tokens", "rollout.stages"):
        return config.eval.max_tokens is None
    if name == "rollout.temperature":
        return config.eval.temperature is None and config.eval.samples > 1
    if name in ("rollout.top_p", "rollout.top_k"):
        return evaluation_temperature(config) > 0
    return name in settings_matching(_SCORING)


def check_steps_remain(saved: Checkpoint, changes: Sequence[Change], setup: JobSetup, folder: Path) -> None:
    """Refuses to resume a run with changed settings if no step is left, or for fewer steps than it has done."""
    if saved.step > setup.steps:
        raise InputError(
            f"output={folder} has already done {saved.step} steps, more than the {setup.steps} asked for now. Set "
            f"steps={saved.step} or more, or choose another output folder. `surefoot export` writes out a checkpoint."
        )
    if saved.step < setup.steps and not saved.state.get("ended_at"):
        return
    is_unevaluated = saved.state.get("owes_evaluation") and Run(folder).final_step != saved.step
    untrue = []
    for change in changes:
        if change.name in LENGTH and _length_is_true(saved, setup, folder):
            continue
        if change.name == "precision" and setup.given.precision == "auto":
            continue  # The same command, on other hardware.
        if is_unevaluated and change.name.startswith("the code of"):
            continue  # The repair of what has failed in the last evaluation.
        untrue.append(change.text)
    if untrue:
        raise InputError(
            f"output={folder} has already done its {saved.step} steps, with other settings: {'; '.join(untrue)}. "
            "Choose another output folder, or raise `steps` to go on with the change. `surefoot eval` scores the "
            "model as it is."
        )


def _length_is_true(saved: Checkpoint, setup: JobSetup, folder: Path) -> bool:
    """Returns whether a checkpoint's learning rate schedule so far was that of a run meant to end at its step."""
    optim = setup.config.optim
    is_steered_alike = optim.target_for(saved.state.get("steps", setup.steps)) == optim.target_for(setup.steps)
    if optim.schedule == "constant" and not 0 < optim.warmup < 1 and (optim.lr != "auto" or is_steered_alike):
        return True
    if "steps" in saved.state:
        return bool(saved.state["steps"] == saved.step)
    return (folder / "final").is_dir()
