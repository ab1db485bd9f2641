"""Opens a run's folder, and refuses another run's, before any weight is loaded."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from surefoot.errors import InputError, RunError, first_line
from surefoot.jobs.checkpoint_models import keep_start
from surefoot.jobs.model_sources import KeptModels
from surefoot.jobs.resuming.branch import begin_branch, branch_point, check_output
from surefoot.jobs.resuming.changes import changes_since, check_steps_remain
from surefoot.jobs.resuming.definition import Definition, definition_of
from surefoot.jobs.resuming.identity import identity_of
from surefoot.jobs.resuming.migration import with_todays_checksums
from surefoot.jobs.setup import JobSetup
from surefoot.models.saving.kept import KEPT, keep
from surefoot.models.spec import ModelSpec
from surefoot.parallel.world import World
from surefoot.reporting.publishing import Publisher
from surefoot.runs.changes import Change
from surefoot.runs.checkpoints import Checkpoint, CheckpointManager, check_same_run
from surefoot.runs.folder import Run
from surefoot.runs.shared_storage import leave_marker, refuse_unshared
from surefoot.runs.writer import RunWriter
from surefoot.training.recorder import RunRecorder
from surefoot.version import __version__

ENDING = ("eval.metric", "eval.patience")


def open_run(setup: JobSetup, writer: RunWriter, publisher: Publisher) -> tuple[JobSetup, RunRecorder]:
    """Opens the run folder, and returns its recorder and the setup with the run's length, which a branch may move."""
    world = setup.world
    folder = writer.path
    identity = identity_of(setup)
    start = find_branch_point(setup, identity, folder)
    world.on_main(writer.claim)
    _check_shared_storage(world, folder)
    checkpoints = CheckpointManager(folder / "checkpoints", world, setup.config.checkpoint.keep)
    if (folder / "final").exists() and not checkpoints.steps():
        raise InputError(f"output={folder} holds a finished run with no checkpoint. Choose another folder.")
    is_new = not checkpoints.steps()
    if is_new:
        world.on_main(lambda: setup.inputs.record_prompts(setup.config, folder))
        _keep_models(setup, folder.resolve() / KEPT, is_new)
    if start:
        world.on_main(lambda: begin_branch(start, setup, writer, checkpoints))
    saved = checkpoints.newest()
    definition = world.on_main(lambda: definition_of(setup))
    changes: list[Change] = []
    if saved:
        check_same_run(with_todays_checksums(saved, identity, setup), identity)
        setup = setup.with_length_from(saved.state)
        saved, changes = _with_changes(saved, definition, setup, folder)
        kept = KeptModels.of(setup.stored)
        if saved.step >= setup.steps and world.on_main(lambda: kept.has_changed(setup.config.model)):
            raise InputError(
                f"output={folder} has already done its {saved.step} steps, from an earlier state of "
                f"{setup.inputs.spec.given}. Choose another output folder, or raise `steps` to go on from that state."
            )
    if not is_new:  # Only now is it known to be the same run.
        _keep_models(setup, folder.resolve() / KEPT, is_new)
    fixed_state = {
        "version": __version__,
        "dialogue": setup.inputs.dialogue,
        "teacher_stops": sorted(setup.inputs.encoder.template.teacher_stops),
        "definition": asdict(definition),
        "steps": setup.steps,
        "steps_before_data": setup.steps_before_data,
    }
    return setup, RunRecorder(
        setup.config, world, writer, publisher, checkpoints, identity, fixed_state, saved, changes
    )


def _keep_models(setup: JobSetup, folder: Path, is_new: bool) -> None:
    """Gives the run its own copies of the models that it needs again when it resumes or is exported."""
    others = {f"reward-{name}": spec for name, spec in setup.reward_models.items()}
    if isinstance(setup.teacher, ModelSpec) and setup.teacher is not setup.inputs.spec:
        others["teacher"] = setup.teacher

    def keep_all() -> ModelSpec:
        if is_new:  # An attempt that saved nothing may have had other models.
            shutil.rmtree(folder, ignore_errors=True)
        for name, spec in others.items():
            if not Path(spec.adapter or spec.base).is_relative_to(folder):  # It may have been changed in place.
                for part in (name, f"{name}-base"):
                    shutil.rmtree(folder / part, ignore_errors=True)
                keep(spec, folder, name)
        return keep_start(setup.inputs.spec, setup.config, folder, setup.world.device)

    try:
        setup.inputs.kept_spec = setup.world.on_main(keep_all)
    except OSError as error:
        raise RunError(
            f"Could not copy the run's models into {folder} ({first_line(error)}). Is the disk full?"
        ) from None


def find_branch_point(setup: JobSetup, identity: dict[str, Any], folder: Path) -> Checkpoint | None:
    """Returns the checkpoint to branch from, or None without `resume_from` or once the run has its own."""
    resume_from = setup.config.resume_from
    if not resume_from:
        return None
    setup.world.on_main(lambda: check_output(resume_from, folder))
    if setup.world.on_main(lambda: Run(folder).checkpoints):
        return None
    return branch_point(setup, identity)


def _with_changes(
    saved: Checkpoint, definition: Definition, setup: JobSetup, folder: Path
) -> tuple[Checkpoint, list[Change]]:
    changes = setup.world.on_main(lambda: changes_since(saved, definition, setup, folder))
    # A run that has ended early goes on with another length, or with another rule for ending.
    if saved.state.get("steps") != setup.steps or any(change.name in ENDING for change in changes):
        saved = replace(saved, state=saved.state | {"ended_at": None})
    setup.world.on_main(lambda: check_steps_remain(saved, changes, setup, folder))
    return saved, changes


def _check_shared_storage(world: World, folder: Path) -> None:
    marker = world.on_main(lambda: leave_marker(folder))
    is_seen = world.all_gather_object(marker.exists())
    world.on_main(marker.unlink)
    refuse_unshared(folder, [f"worker {rank}" for rank, sees in enumerate(is_seen) if not sees])
