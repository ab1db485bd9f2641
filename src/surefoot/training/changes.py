"""What differs between a resumed run and its checkpoint, and what follows from that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from surefoot.config import Config, load_config
from surefoot.config.ignored import inert_settings
from surefoot.config.parse import settings_matching
from surefoot.errors import InputError
from surefoot.reporting.folder import Run
from surefoot.training.checkpoints import Saved
from surefoot.training.definition import Definition, settings_of
from surefoot.training.preparation import Prepared

LENGTH = ("steps", "epochs")
_SCORING = (
    "rewards environment tools turns.* algorithm_class eval.data eval.holdout eval.rows eval.samples eval.temperature "
    "eval.max_tokens columns template chat_template_kwargs date limits.* images.* grading.*"
)
_OBJECTIVE = "rewards environment tools loss.* shaping.* rollout.temperature rollout.max_tokens"
_NOT_SCORING = ("the code of loss.function", "the code of advantage.function", "the data's columns")


@dataclass(frozen=True)
class Change:
    step: int
    """The first step that has it."""
    name: str
    """A setting, or words such as "the code of the reward brief"."""
    old: Any
    new: Any
    affects_scores: bool
    """Whether evaluations before and after it measure different things."""

    @property
    def text(self) -> str:
        if " " in self.name:
            return f"{self.name} has changed"
        return f"{self.name} was {_shown(self.old)}, and is now {_shown(self.new)}"

    @property
    def message(self) -> str:
        message = f"After step {self.step - 1}, from step {self.step} on: {self.text}."
        if self.affects_scores:
            message += " Earlier evaluation scores are not compared with later ones."
        return message

    def as_record(self) -> dict[str, Any]:
        return asdict(self)


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).strip('"')


def changes_since(saved: Saved, definition: Definition, prepared: Prepared, folder: Path) -> list[Change]:
    config = prepared.config
    before = _definition_at(saved, prepared, folder)
    evaluates = bool(prepared.inputs.held_out)
    # Only a class of the user's may read a setting that no algorithm of ours would.
    inert = set(inert_settings(config))
    if config.algorithm_class:
        inert &= {"epochs"}
    changes = []
    for name, new in definition.settings.items():
        old = before.settings.get(name, new)
        if old != new and name not in inert:
            changes.append(Change(saved.step + 1, name, old, new, evaluates and _affects_scores(name, config)))
    for name, digests in definition.contents.items():
        if pair := _differing(before.contents.get(name, {}), digests):
            changes.append(Change(saved.step + 1, name, *pair, evaluates and name not in _NOT_SCORING))
    return changes


def _definition_at(saved: Saved, prepared: Prepared, folder: Path) -> Definition:
    if "definition" in saved.state:
        return Definition(**saved.state["definition"])
    if prepared.stored is None:
        return Definition({})
    # The first release kept only config.yaml. An attempt that saved nothing may have rewritten it since.
    settings = settings_of(load_config(prepared.stored.settings | {"date": prepared.stored.date}))
    for change in Run(folder).changes:
        if change["step"] > saved.step:
            settings[change["name"]] = change["old"]
    return Definition(settings)


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> tuple[str, str] | None:
    for way, digest in new.items():
        if way in old:
            if old[way] == digest:
                return None
            return old[way], digest
    for old_way, old_digest in old.items():
        for way, digest in new.items():
            if old_way.split()[-1] == way.split()[-1]:  # In one Python version, a closure has replaced a file.
                return old_digest, digest
    return None


def _affects_scores(name: str, config: Config) -> bool:
    if name in ("rollout.max_tokens", "rollout.stages"):
        return config.eval.max_tokens is None
    if name == "rollout.temperature":
        return config.eval.temperature is None and config.eval.samples > 1
    return name in settings_matching(_SCORING)


def check_steps_remain(saved: Saved, changes: Sequence[Change], prepared: Prepared, folder: Path) -> None:
    """With no step left to take, the stored model would be passed off as the result of these settings."""
    if saved.step > prepared.steps:
        raise InputError(
            f"output={folder} has already done {saved.step} steps, more than the {prepared.steps} asked for now. Set "
            f"steps={saved.step} or more, or choose another output folder. `surefoot export` writes out a checkpoint."
        )
    if saved.step < prepared.steps:
        return
    untrue = []
    for change in changes:
        if change.name in LENGTH and _length_is_true(saved, prepared, folder):
            continue
        if change.name == "precision" and prepared.given.precision == "auto":
            continue  # The same command, on other hardware.
        untrue.append(change.text)
    if untrue:
        raise InputError(
            f"output={folder} has already done its {saved.step} steps, with other settings: {'; '.join(untrue)}. "
            "Choose another output folder, or raise `steps` to go on with the change. `surefoot eval` scores the "
            "model as it is."
        )


def _length_is_true(saved: Saved, prepared: Prepared, folder: Path) -> bool:
    """Whether the steps so far are those of a run that was meant to end here. A falling learning rate knows its end."""
    if prepared.config.optim.schedule == "constant":
        return True
    if "steps" in saved.state:
        return bool(saved.state["steps"] == saved.step)
    return (folder / "final").is_dir()


def first_step_of_objective(recorded: Sequence[Mapping[str, Any]]) -> int:
    """Losses and rewards before this step were on another scale."""
    first = 0
    for change in recorded:
        if " " in change["name"] or change["name"] in settings_matching(_OBJECTIVE):
            first = max(first, change["step"])
    return first


def first_comparable_step(recorded: Sequence[Mapping[str, Any]]) -> int:
    """Evaluations before this step measured something else."""
    return max((change["step"] for change in recorded if change["affects_scores"]), default=0)
