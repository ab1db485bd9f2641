"""The folder that `Trainer.save` writes: a model, with a checkpoint inside it."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.errors import InputError, RunError, first_line
from surefoot.jobs.checkpoint_models import keep_start
from surefoot.jobs.model_sources import MODEL
from surefoot.jobs.resuming.identity import identity_of
from surefoot.jobs.resuming.migration import load_trainer_tensors
from surefoot.jobs.setup import JobSetup
from surefoot.learner.learner import Learner
from surefoot.models.quantized import scheme_of
from surefoot.models.saving.kept import KEPT, keep, point_at
from surefoot.models.spec import ModelSpec
from surefoot.runs.checkpoints import Checkpoint, CheckpointManager
from surefoot.runs.folder import replace_folder
from surefoot.version import __version__

STATE = "trainer_state"


def save_trainer(setup: JobSetup, learner: Learner, folder: Path, step: int, state: dict[str, Any]) -> None:
    """Saves a trainer's model and state, replacing the folder only once the new one is whole."""
    world = setup.world
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        world.on_main(lambda: _check_replaceable(folder, setup))
        world.on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
        if setup.config.lora.rank:
            setup.inputs.kept_spec = world.on_main(lambda: _keep_base(setup, staging / KEPT))
        setup.inputs.save_model(learner.models["policy"], learner.policy_weights, staging)
        kept = setup.inputs.kept_spec
        if kept and Path(kept.base).is_relative_to(staging):
            base = folder / Path(kept.base).relative_to(staging)
            world.on_main(lambda: point_at(staging, base))
            setup.inputs.kept_spec = replace(kept, base=str(base), adapter=setup.inputs.spec.adapter)
        checkpoints = CheckpointManager(staging / STATE, world)
        state = state | {"updates": learner.state_dict(), "version": __version__}
        checkpoints.save(Checkpoint(checkpoints.path_of(step), step, None, _identity(setup), state), learner.tensors())
        world.on_main(lambda: replace_folder(staging, folder))
    except OSError as error:
        raise RunError(f"Could not write {folder} ({first_line(error)}). What it held is intact.") from None


def _keep_base(setup: JobSetup, folder: Path) -> ModelSpec:
    """Keeps a copy of the LoRA base in `folder`, reusing an earlier save's, since the original may have changed."""
    spec = setup.inputs.spec
    earlier = setup.inputs.kept_spec
    if earlier and Path(earlier.base).is_dir():
        spec = earlier
    base = replace(spec, adapter=None, is_classifier=spec.is_classifier and not spec.adapter)
    if setup.config.lora.base_bits and not scheme_of(spec.config):
        base = keep_start(base, setup.config, folder, setup.world.device)
        shutil.rmtree(folder / MODEL, ignore_errors=True)
    else:
        base = keep(base, folder, MODEL)
    return replace(base, adapter=spec.adapter, is_classifier=spec.is_classifier)


def load_trainer(setup: JobSetup, learner: Learner, folder: Path) -> Checkpoint:
    checkpoints = CheckpointManager(folder / STATE, setup.world)
    saved = checkpoints.newest()
    if saved is None:
        raise InputError(f"{folder} was not written by Trainer.save. To start from a model, give it as model=.")
    now = _identity(setup)
    changes = [f"{name} was {old}, and is now {now[name]}" for name, old in saved.identity.items() if now[name] != old]
    if changes:
        raise InputError(f"{folder} is of another trainer: {'; '.join(changes)}. Use the settings that it began with.")
    load_trainer_tensors(checkpoints, saved, learner)
    learner.load_state_dict(saved.state["updates"])
    return saved


def _identity(setup: JobSetup) -> dict[str, Any]:
    kept = ("model", "images.train_tower", "optim.name", "lora.", "add_tokens")
    return {name: value for name, value in identity_of(setup).items() if name.startswith(kept)}


def _check_replaceable(folder: Path, setup: JobSetup) -> None:
    if folder.exists() and not (folder / STATE).is_dir() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} holds files that Trainer.save did not write. Give a new folder.")
    if Path(setup.inputs.spec.base).resolve() == folder:
        raise InputError(f"{folder} is the model that this trainer began with, which `load` needs. Give a new folder.")
