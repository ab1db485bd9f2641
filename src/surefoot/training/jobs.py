"""The jobs that workers run: train, evaluate, check and replay."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from surefoot.config import Config
from surefoot.data import write_rows
from surefoot.errors import InputError, RunError, log
from surefoot.groups import Group
from surefoot.models.folders import find
from surefoot.parallel.world import World
from surefoot.reporting.folder import DIAGNOSIS, read_lines, samples_file, write_atomically
from surefoot.reporting.metrics import evaluation_metrics, is_solved
from surefoot.reporting.samples import write_samples
from surefoot.reporting.writer import RunWriter
from surefoot.training import preflight
from surefoot.training.checkpoints import Checkpoints, check_same_run
from surefoot.training.held_out import describe_evaluation, grading_gaps
from surefoot.training.loop import Trainer
from surefoot.training.migration import accept_reencoded_data
from surefoot.training.passes import OutOfMemoryInCollective
from surefoot.training.preflight import Finding, quick_checks
from surefoot.training.preparation import Prepared, prepare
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


def evaluate(
    config: Config, world: World, stop_requested: Callable[[], bool], reference: str | None = None
) -> dict[str, Any]:
    """Scores the held-out rows. `reference` is the model that DPO compares with."""
    with prepare(config, world) as prepared:
        _announce(prepared)
        if reference and "reference" in prepared.algorithm.columns:
            _add_reference(prepared, reference)
        session = Session(prepared, trains=False)
        results = {data.name: session.evaluate(data) for data in session.inputs.held_out}
        session.rollouts.failures.summary()
    groups = [group for _, sampled in results.values() for group in sampled]
    world.on_leader(lambda: _save_evaluation(config, {name: sampled for name, (_, sampled) in results.items()}))
    sets = {name: metrics for name, (metrics, _) in results.items()}
    if groups:
        summary = evaluation_metrics(groups)
        if len(summary.get("rewards", ())) > 1:
            log.info(f"pass@k counts a completion as solved if {summary['pass_reward']} gives it 1 or more.")
        if len(sets) > 1:
            summary["data_sets"] = sets
        return summary
    if len(sets) == 1:
        return next(iter(sets.values()))
    scores, rows = ([metrics[key] for metrics in sets.values()] for key in ("score", "prompts"))
    score = None
    if None not in scores:
        score = fmean(scores, rows)
    return {"score": score, "prompts": sum(rows), "sources": sets, "data_sets": sets}


def _announce(prepared: Prepared) -> None:
    config = prepared.config
    gaps = grading_gaps(prepared)
    if sum(gap.scores_nothing for gap in gaps) == len(prepared.inputs.held_out):
        raise InputError(gaps[0].text)
    for gap in gaps:
        log.warning(gap.text)
    log.info(describe_evaluation(prepared))
    if prepared.stored and Path(prepared.stored.settings["model"]).resolve() == Path(config.model).resolve():
        log.info(f"That is the model that the run began with. For its result, add model={config.output}.")


def _add_reference(prepared: Prepared, reference: str) -> None:
    """Before the policy is loaded, so that the two are never in memory together."""
    folder = find(reference, "the run's model", prepared.config.remote_code)
    session = Session(replace(prepared, inputs=replace(prepared.inputs, folder=folder)), trains=False)
    for data in prepared.inputs.held_out:
        data.groups = session.passes.add_columns(data.groups, {"reference": session.policy})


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
            identity = identity_of(prepared)
            check_same_run(accept_reencoded_data(saved, identity, prepared.inputs, "input" in config.columns), identity)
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
