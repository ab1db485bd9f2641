"""The jobs that workers run: train and evaluate."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from surefoot.config import Config
from surefoot.data import write_rows
from surefoot.errors import log
from surefoot.groups import Group
from surefoot.parallel.world import World
from surefoot.reporting.folder import RunWriter, samples_file, write_atomically, write_samples
from surefoot.reporting.metrics import evaluation_metrics, is_solved
from surefoot.training.loop import Trainer
from surefoot.training.passes import OutOfMemoryInCollective
from surefoot.training.record import Record
from surefoot.training.session import Session, prepare


def train(config: Config, world: World, stop_requested: Callable[[], bool]) -> None:
    folder = Path(config.output or "").expanduser()
    # How a worker that ran out of memory tells its restarted successors.
    smaller = folder / f".halved-from-{config.batch.tokens or 'default'}"
    with prepare(config, world) as prepared, closing(RunWriter(folder, world.leads)) as writer:
        record = Record(prepared, writer)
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


def _save_evaluation(config: Config, sampled: dict[str, list[Group]]) -> None:
    for name, groups in sampled.items():
        if groups:
            path = samples_file(Path(config.output or "").expanduser(), None, name)
            write_samples(path, 0, groups)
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
