"""`resume_from`: a new run's folder gets another run's checkpoint and history, and then resumes like any other."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from surefoot.config.presets import OFFLINE
from surefoot.errors import InputError, log
from surefoot.jobs.resuming.changes import definition_at
from surefoot.jobs.resuming.migration import with_todays_checksums
from surefoot.jobs.setup import JobSetup
from surefoot.redaction import hide_secrets
from surefoot.runs.changes import Change
from surefoot.runs.checkpoints import Checkpoint, CheckpointManager, differences, open_checkpoint
from surefoot.runs.folder import CHANGES, ORIGIN, Run, as_line, copy_evaluated_rows, read_lines, write_atomically
from surefoot.runs.stored import run_folder_of
from surefoot.runs.writer import RunWriter

_POSITIONS = {"data": "position", "pretrain.data": "pretrain_position"}
_MAY_CHANGE = (*_POSITIONS, "rewards", "seed", "batch.shuffle", "loss.preference")


def branch_point(setup: JobSetup, identity: dict[str, Any]) -> Checkpoint:
    """Returns the `resume_from` run's checkpoint, with the new run's identity and starting state. It writes nothing."""
    config = setup.config
    old = open_checkpoint(Path(config.resume_from or "").expanduser(), setup.world)
    found = differences(with_todays_checksums(old, identity, setup), identity)
    _check_same_tensors(old, found, setup)
    definition = setup.world.on_main(lambda: definition_at(old, setup, old.path.parent.parent))
    state: dict[str, Any] = old.state | {"definition": asdict(definition), "ended_at": None}
    state["watch"] = state["watch"] | {"warned": [], "advice": [], "diverged_at": None}
    state["data_changes"] = []
    for name, position in _POSITIONS.items():
        if name in found:
            state[position] = 0
            state["data_changes"].append(asdict(Change(old.step + 1, name, *found[name], affects_scores=False)))
    if "data" in found:
        state["steps_before_data"] = old.step
    steps = setup.with_length_from(state).steps
    if old.step >= steps:
        raise InputError(
            f"resume_from={config.resume_from} has done {old.step} steps, and the new run would end after {steps}. "
            f"Set steps={old.step + 1} or more, as they count from the old run's start, or give an earlier checkpoint."
        )
    return replace(old, identity=identity, state=state)


def _check_same_tensors(old: Checkpoint, found: dict[str, tuple[Any, Any]], setup: JobSetup) -> None:
    config = setup.config
    may_change = list(_MAY_CHANGE)
    had_critic = "critic" in old.state["updates"]
    was_online = old.identity["algorithm"] not in OFFLINE
    if was_online and config.online and had_critic == (config.advantage.baseline == "critic"):
        may_change += ["algorithm", "advantage.baseline"]
    refused = [f"{name} was {was}, and is now {now}" for name, (was, now) in found.items() if name not in may_change]
    if refused:
        raise InputError(
            f"resume_from={config.resume_from} keeps the old run's model, reference and optimizer, but "
            f"{'; '.join(refused)}. Undo that, or start from its weights alone with model={old.path}."
        )


def begin_branch(start: Checkpoint, setup: JobSetup, writer: RunWriter, checkpoints: CheckpointManager) -> None:
    """Copies the `resume_from` run's history and then its checkpoint into the new run. One worker calls this."""
    old = start.path.parent.parent
    log.info(f"Branching from step {start.step} of {old}, which stays as it is.")
    writer.describe(setup.config, 0, [])
    for name in ("metrics.jsonl", "eval.jsonl", CHANGES):
        records = [record for record in read_lines(old / name) if record["step"] <= start.step]
        write_atomically(writer.path / name, map(as_line, hide_secrets(records) if name == CHANGES else records))
    copy_evaluated_rows(old, writer.path, start.step)
    write_atomically(writer.path / ORIGIN, [as_line({"run": str(old), "step": start.step})])
    checkpoints.copy(start.path, replace(start, path=checkpoints.path_of(start.step)))


def check_output(resume_from: str, folder: Path) -> None:
    """Refuses an output folder that is inside the `resume_from` run, or that holds a run not branched from it."""
    old = run_folder_of(resume_from)
    if folder.resolve().is_relative_to(old):
        raise InputError(
            f"resume_from={resume_from} is left as it is, so the new run needs a folder of its own. Set `output`. To "
            "take the old run itself further, leave resume_from out."
        )
    run = Run(folder)
    if not run.checkpoints:
        return
    origin = run.origin
    starts = []
    if origin and Path(origin["run"]) == old:
        starts = [old, old / "final", old / "checkpoints" / f"step-{origin['step']:06d}"]
    if Path(resume_from).expanduser().resolve() not in starts:
        raise InputError(
            f"output={folder} holds a run that did not begin from resume_from={resume_from}. Choose another folder, or "
            "leave resume_from out to resume that run."
        )
