"""Opens a run's folder, and refuses another run's, before any weight is loaded."""

from dataclasses import asdict
from pathlib import Path
from uuid import uuid4

from surefoot.errors import InputError
from surefoot.jobs.changes import changes_since, check_steps_remain
from surefoot.jobs.definition import definition_of
from surefoot.jobs.identity import identity_of
from surefoot.jobs.migration import accept_reencoded_data
from surefoot.jobs.setup import JobSetup
from surefoot.parallel.world import World
from surefoot.reporting.writer import RunWriter
from surefoot.training.checkpoints import Checkpoint, CheckpointManager, check_same_run
from surefoot.training.recorder import RunRecorder


def open_run(setup: JobSetup, writer: RunWriter) -> RunRecorder:
    world = setup.world
    folder = writer.path
    world.on_main(writer.claim)
    _check_shared_storage(world, folder)
    identity = identity_of(setup)
    checkpoints = CheckpointManager(folder / "checkpoints", world, setup.config.checkpoint.keep)
    saved = checkpoints.newest()
    definition = world.on_main(lambda: definition_of(setup))
    changes = []
    if saved:
        check_identity(saved, identity, setup)
        changes = world.on_main(lambda: changes_since(saved, definition, setup, folder))
        world.on_main(lambda: check_steps_remain(saved, changes, setup, folder))
    elif (folder / "final").exists():
        raise InputError(f"output={folder} holds a finished run with no checkpoint. Choose another folder.")
    fixed_state = {"dialogue": setup.inputs.dialogue, "definition": asdict(definition), "steps": setup.steps}
    return RunRecorder(setup.config, world, writer, checkpoints, identity, fixed_state, saved, changes)


def check_identity(saved: Checkpoint, identity: dict[str, object], setup: JobSetup) -> None:
    maps_input = "input" in setup.config.columns
    check_same_run(accept_reencoded_data(saved, identity, setup.inputs, maps_input), identity)


def _check_shared_storage(world: World, folder: Path) -> None:
    mark = folder / f".shared-{world.on_main(uuid4).hex}"
    world.on_main(mark.touch)
    blind = [str(rank) for rank, sees in enumerate(world.all_gather_object(mark.exists())) if not sees]
    world.on_main(mark.unlink)
    if blind:
        raise InputError(
            f"output={folder} is not shared storage: workers {', '.join(blind)} do not see what worker 0 "
            "writes there. Choose a folder that every machine mounts at the same path."
        )
