"""The jobs that workers run: train, evaluate, check and replay."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from surefoot.config import Config
from surefoot.data import write_rows
from surefoot.errors import RunError, log
from surefoot.groups import Group
from surefoot.parallel.world import World
from surefoot.reporting.folder import DIAGNOSIS, read_lines, samples_file, write_atomically
from surefoot.reporting.metrics import evaluation_metrics, is_solved
from surefoot.reporting.samples import write_samples
from surefoot.reporting.writer import RunWriter
from surefoot.training import preflight
from surefoot.training.checkpoints import Checkpoints, check_same_run
from surefoot.training.loop import Trainer
from surefoot.training.passes import OutOfMemoryInCollective
from surefoot.training.preflight import Finding, quick_checks
from surefoot.training.preparation import prepare
from surefoot.training.record import Record, identity_of
from surefoot.training.session import Session


def train(config: Config, world: World, stop_requested: Callable[[], bool]) -> None:
    folder = Path(config.output or "").expanduser()
    # How a worker that ran out of memory tells its restarted successors.
    smaller = folder / f".halved-from-{config.batch.tokens or 'default'}"
    with closing(RunWriter(config, world.leads)) as writer, prepare(config, world) as prepared:
        record = Record(prepared, writer)
        for finding in quick_checks(prepared, folder):
            if finding.verdict != "ok":
                log.warning(f"{finding.name}: {finding.text}")
        session = Session(prepared)
        if budget := world.on_leader(lambda: smaller.exists() and int(smaller.read_text())):
            session.passes.budget = budget
            log.warning(f"Going on with batch.tokens={budget}, since a larger budget ran out of memory.")
        trainer = Trainer(session)
        place = f"{world.size} {world.device.type} worker{'s' * (world.size > 1)}"
        log.info(f"{config.algorithm}: {trainer.steps} steps on {place} in {prepared.config.precision}, into {folder}")
        try:
            trainer.run(record, stop_requested)
        except OutOfMemoryInCollective as error:
            write_atomically(folder / f"{smaller.name}.{world.rank}", [str(error.budget)])
            (folder / f"{smaller.name}.{world.rank}").replace(smaller)
            raise
        world.on_leader(lambda: smaller.unlink(missing_ok=True))


def evaluate(config: Config, world: World, stop_requested: Callable[[], bool]) -> dict[str, Any]:
    """Scores `config.eval.data`."""
    with prepare(config, world) as prepared:
        session = Session(prepared, trains=False)
        results = {data.name: session.evaluate(data) for data in session.inputs.held_out}
        session.rollouts.failures.summary()
    groups = [group for _, sampled in results.values() for group in sampled]
    world.on_leader(lambda: _save_evaluation(config, {name: sampled for name, (_, sampled) in results.items()}))
    if groups:
        return evaluation_metrics(groups)
    sets = {name: metrics for name, (metrics, _) in results.items()}
    if len(sets) == 1:
        return next(iter(sets.values()))
    scores, rows = ([metrics[key] for metrics in sets.values()] for key in ("score", "prompts"))
    return {"score": fmean(scores, rows), "prompts": sum(rows), "sources": sets}


def check(config: Config, world: World, stop_requested: Callable[[], bool]) -> list[Finding]:
    return preflight.check(config, world)


def replay(config: Config, world: World, stop_requested: Callable[[], bool]) -> dict[str, Any]:
    """Runs the step that stopped a run again, after any since the last checkpoint. It writes nothing."""
    folder = Path(config.output or "")
    (stop,) = read_lines(folder / DIAGNOSIS)
    checkpoints = Checkpoints(folder / "checkpoints", world)
    with prepare(config, world) as prepared:
        trainer, saved = Trainer(Session(prepared)), checkpoints.newest()
        if saved:
            check_same_run(saved, identity_of(prepared))
            checkpoints.load(saved, trainer.tensors())
            rewound = {name: stop[name] for name in saved.state if name in stop and saved.step == stop["step"]}
            trainer.load_state(saved.state | rewound)
        with closing(trainer.source):
            for step in range(min(saved.step + 1 if saved else 1, stop["step"]), stop["step"] + 1):
                log.info(f"Running step {step} again.")
                metrics, _ = trainer.step(step)
    if diagnosis := trainer.watch.diagnosis(metrics, last=True):
        raise RunError(diagnosis)
    return metrics


def _save_evaluation(config: Config, sampled: dict[str, list[Group]]) -> None:
    for name, groups in sampled.items():
        if groups:
            path = samples_file(Path(config.output or "").expanduser(), None, name)
            write_samples(path, 0, groups, config.images)
            log.info(f"Samples: {path}")
    if config.eval.filter_to:
        groups = [group for own in sampled.values() for group in own]
        mixed = [
            group
            for group in groups
            if len({is_solved(each) for each in group.completions if each.reward is not None}) == 2
        ]
        write_rows(Path(config.eval.filter_to), [group.example.row for group in mixed])
        log.info(f"{len(mixed)} of {len(groups)} rows were solved sometimes but not always: {config.eval.filter_to}")
