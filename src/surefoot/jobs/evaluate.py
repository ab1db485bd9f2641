"""`surefoot eval`, as each worker runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from surefoot.config import Config
from surefoot.data import write_rows
from surefoot.errors import InputError, log
from surefoot.groups import Group
from surefoot.jobs.build import build_components, build_evaluator
from surefoot.jobs.held_out import describe_evaluation, grading_gaps
from surefoot.jobs.setup import JobSetup, prepare
from surefoot.models.spec import resolve_model
from surefoot.parallel.world import World
from surefoot.reporting.folder import samples_file
from surefoot.reporting.metrics import evaluation_metrics, is_solved
from surefoot.reporting.samples import write_samples
from surefoot.training.evaluation import divergence_metrics


def evaluate(config: Config, world: World, reference: str | None = None) -> dict[str, Any]:
    """Scores the held-out rows. `reference` is the model that DPO compares with."""
    with prepare(config, world, trains=False) as setup:
        _announce(setup)
        if reference and "reference" in setup.algorithm.columns:
            _add_reference(setup, reference)
        components = build_components(setup, trains=False)
        evaluations = build_evaluator(setup, components).run()
        components.rollouts.failures.summary()
    groups = []
    metrics_by_set = {}
    for name, (metrics, sampled) in evaluations.items():
        metrics_by_set[name] = metrics
        groups += sampled
        if sampled:
            path = samples_file(Path(config.output or "").expanduser(), None, name)
            write_samples(path, 0, sampled, config.images, world)
            log.info(f"Samples: {path}")
    if config.eval.filter_to:
        target = Path(config.eval.filter_to)
        world.on_main(lambda: _write_mixed_rows(target, groups))
    if groups:
        return _summary_of_samples(groups, metrics_by_set) | _mean_divergence(metrics_by_set, config)
    return _summary_of_replies(metrics_by_set)


def _announce(setup: JobSetup) -> None:
    config = setup.config
    gaps = grading_gaps(setup)
    if sum(gap.scores_nothing for gap in gaps) == len(setup.inputs.held_out):
        raise InputError(gaps[0].text)
    for gap in gaps:
        log.warning(gap.text)
    log.info(describe_evaluation(setup))
    if setup.stored and Path(setup.stored.settings["model"]).resolve() == Path(config.model).resolve():
        log.info(f"That is the model that the run began with. For its result, add model={config.output}.")


def _add_reference(setup: JobSetup, reference: str) -> None:
    """Before the policy is loaded, so that the two are never in memory together."""
    spec = resolve_model(reference, "the run's model", setup.config.remote_code, revisions=setup.given.revisions)
    learner = build_components(replace(setup, inputs=replace(setup.inputs, spec=spec)), trains=False).learner
    for data in setup.inputs.held_out:
        data.groups = learner.forward(data.groups, {"reference": "policy"})


def _summary_of_samples(groups: Sequence[Group], metrics_by_set: Mapping[str, Any]) -> dict[str, Any]:
    summary = evaluation_metrics(groups)
    if len(summary.get("rewards", ())) > 1:
        log.info(f"pass@k counts a completion as solved if {summary['pass_reward']} gives it 1 or more.")
    if len(metrics_by_set) > 1:
        summary["data_sets"] = metrics_by_set
    return summary


def _mean_divergence(metrics_by_set: Mapping[str, Any], config: Config) -> dict[str, Any]:
    measured = [metrics for metrics in metrics_by_set.values() if metrics.get("teacher_kl") is not None]
    if not measured:
        return {}
    divergence = fmean([metrics["teacher_kl"] for metrics in measured], [metrics["prompts"] for metrics in measured])
    return divergence_metrics(divergence, config)


def _summary_of_replies(metrics_by_set: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    if len(metrics_by_set) == 1:
        return next(iter(metrics_by_set.values()))
    scores = [metrics["score"] for metrics in metrics_by_set.values()]
    rows = [metrics["prompts"] for metrics in metrics_by_set.values()]
    score = None
    if None not in scores:
        score = fmean(scores, rows)
    return {"score": score, "prompts": sum(rows), "sources": metrics_by_set, "data_sets": metrics_by_set}


def _write_mixed_rows(target: Path, groups: Sequence[Group]) -> None:
    rows = []
    for group in groups:
        outcomes = {is_solved(trajectory) for trajectory in group.trajectories if trajectory.reward is not None}
        if outcomes == {True, False}:
            rows.append(group.example.row)
    write_rows(target, rows)
    log.info(f"{len(rows)} of {len(groups)} rows were solved sometimes but not always: {target}")
