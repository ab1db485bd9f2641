"""`surefoot train` and `surefoot replay`, as each worker runs them."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from surefoot.config import Config
from surefoot.errors import RunError, log
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.checks.held_out import check_metric
from surefoot.jobs.checks.quick import quick_checks
from surefoot.jobs.resuming.identity import identity_of
from surefoot.jobs.resuming.migration import with_todays_checksums
from surefoot.jobs.resuming.resume import open_run
from surefoot.jobs.setup import JobSetup, prepare
from surefoot.learner.learner import Learner
from surefoot.learner.microbatches import OutOfMemoryInCollective
from surefoot.parallel.world import World
from surefoot.reporting.publishing import publishing
from surefoot.runs.checkpoints import CheckpointManager, check_same_run
from surefoot.runs.folder import DIAGNOSIS, read_lines, write_atomically
from surefoot.runs.writer import RunWriter
from surefoot.training.recorder import RunRecorder
from surefoot.training.stops import StopGuard
from surefoot.training.supervisor import Callback, Supervisor


def train(
    config: Config,
    world: World,
    stop_requested: Callable[[], bool],
    callbacks: Sequence[Callback] = (),
    pause_share: float = 1.0,
    evaluated_like: Path | None = None,
) -> None:
    """Trains or resumes a run. A sweep pauses it after a share of its steps, and lends it a first evaluation."""
    folder = Path(config.output or "").expanduser()
    # How a worker that ran out of memory tells its restarted successors.
    budget_file = folder / f".halved-from-{config.batch.tokens or 'default'}"
    writer = RunWriter(config, world)
    with closing(writer), publishing(writer) as publisher, prepare(config, world) as prepared:
        check_metric(prepared)
        setup, recorder = open_run(prepared, writer, publisher)
        for finding in quick_checks(setup, folder):
            if finding.verdict != "ok":
                log.warning(f"{finding.name}: {finding.text}")
        log.info(f"Loading {config.model}.")
        components = build_components(setup)
        budget = world.on_main(lambda: budget_file.exists() and int(budget_file.read_text()))
        if budget:
            components.learner.runner.budget = budget
            log.warning(f"Going on with batch.tokens={budget}, since a larger budget ran out of memory.")
        workers = f"{world.size} {world.device.type} worker{'s' if world.size > 1 else ''}"
        log.info(f"{config.algorithm}: {setup.steps} steps on {workers} in {setup.config.precision}, into {folder}")
        loop = build_training_loop(setup, components)
        guard = StopGuard(recorder, stop_requested, loop.tensors, loop.tensors_version)
        pause_at = math.ceil(pause_share * setup.steps)
        try:
            has_ended = Supervisor(loop, recorder, guard, callbacks, pause_at, evaluated_like).run()
        except OutOfMemoryInCollective as error:
            own_file = folder / f"{budget_file.name}.{world.rank}"
            write_atomically(own_file, [str(error.budget)])
            own_file.replace(budget_file)
            raise
        components.rollouts.failures.summary()
        if not has_ended:
            return
        _save_final_models(setup, components.learner, recorder)
        world.on_main(lambda: budget_file.unlink(missing_ok=True))
        recorder.log_summary(loop.health.state["advice"])


def _save_final_models(setup: JobSetup, learner: Learner, recorder: RunRecorder) -> None:
    for name, weights in {"final-ema": learner.ema, "final": learner.policy_weights}.items():
        if weights:
            recorder.publish(name, partial(setup.inputs.save_model, learner.models["policy"], weights))


def replay(config: Config, world: World) -> dict[str, Any]:
    """Runs the step that stopped a run again, after any since the last checkpoint. It writes nothing."""
    folder = Path(config.output or "")
    (stop,) = read_lines(folder / DIAGNOSIS)
    checkpoints = CheckpointManager(folder / "checkpoints", world)
    with prepare(config, world) as setup:
        saved = checkpoints.newest()
        if saved:
            setup = setup.with_length_from(saved.state)
        loop = build_training_loop(setup, build_components(setup))
        first_step = 1
        if saved:
            identity = identity_of(setup)
            check_same_run(with_todays_checksums(saved, identity, setup), identity)
            state = saved.state
            if saved.step == stop["step"]:  # The data goes back to where it stood before that step.
                state = state | {name: stop[name] for name in ("position", "pretrain_position")}
            loop.load(checkpoints, replace(saved, state=state))
            first_step = min(saved.step + 1, stop["step"])
        with closing(loop.source):
            for step in range(first_step, stop["step"] + 1):
                log.info(f"Running step {step} again.")
                metrics, _ = loop.step(step)
    diagnosis = loop.health.diagnosis(metrics, last=True)
    if diagnosis:
        raise RunError(diagnosis)
    return metrics
