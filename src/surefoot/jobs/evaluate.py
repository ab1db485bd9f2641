"""`surefoot eval`, as each worker runs it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from surefoot.config import Config
from surefoot.config.parse import shown_settings
from surefoot.config.paths import with_absolute_paths
from surefoot.data import write_rows
from surefoot.errors import InputError, log
from surefoot.groups import Group
from surefoot.jobs.build import build_components, build_evaluator
from surefoot.jobs.checkpoint_models import model_folder
from surefoot.jobs.checks.held_out import describe_evaluation, grading_gaps
from surefoot.jobs.model_sources import MODEL, KeptModels
from surefoot.jobs.resuming.definition import definition_of
from surefoot.jobs.setup import JobSetup, prepare
from surefoot.models.spec import resolve_model
from surefoot.parallel.world import World
from surefoot.reporting.metrics import evaluation_metrics, is_solved
from surefoot.reporting.summary import caveats_of
from surefoot.runs.folder import EVALUATION, as_line, samples_file, scores_file, write_atomically
from surefoot.runs.row_scores import write_row_scores
from surefoot.runs.samples import write_samples
from surefoot.runs.stored import run_folder_of, stored_run
from surefoot.training.evaluation import Evaluation, divergence_metrics


def evaluate(config: Config, world: World, reference: str | None = None) -> dict[str, Any]:
    """Scores the held-out rows. `reference` is the model that DPO compares with."""
    with prepare(config, world, trains=False) as setup:
        _announce(setup)
        if reference and "reference" in setup.algorithm.columns:
            _add_reference(setup, reference)
        components = build_components(setup)
        evaluations = build_evaluator(setup, components).run()
        components.rollouts.failures.summary()
        digests = world.on_main(lambda: definition_of(setup).contents)
    groups = [group for evaluation in evaluations.values() for group in evaluation.sampled]
    metrics_by_set = {name: evaluation.metrics for name, evaluation in evaluations.items()}
    if groups:
        result = _summary_of_samples(groups, metrics_by_set, setup.reward_models)
        result |= _mean_divergence(metrics_by_set, config)
    else:
        result = _summary_of_replies(metrics_by_set)
    result["trained_on"] = sum(metrics["trained_on"] for metrics in metrics_by_set.values())
    if caveats := caveats_of(result):
        log.info(f"The score has these in it: {caveats}.")
    _keep(config, world, evaluations, {"result": result, "digests": digests})
    if config.eval.filter_to:
        target = Path(config.eval.filter_to)
        world.on_main(lambda: _write_mixed_rows(target, groups))
    return result


def _keep(config: Config, world: World, evaluations: Mapping[str, Evaluation], summary: Mapping[str, Any]) -> None:
    output = Path(config.output or "").expanduser()
    try:
        folder = world.on_main(lambda: _claim_folder(output, evaluations))
    except OSError as error:
        log.warning(f"The scores are not kept, as output={output} cannot be written: {error.strerror}.")
        return
    record = {
        **summary,
        "data_sets": {name: evaluation.metrics for name, evaluation in evaluations.items()},
        "settings": shown_settings(with_absolute_paths(config)),
    }
    for name, (_, sampled, rows) in evaluations.items():
        world.on_main(partial(write_row_scores, scores_file(folder, None, name), rows))
        if sampled:
            write_samples(samples_file(folder, None, name), 0, sampled, config.images, world)
            log.info(f"Samples: {samples_file(folder, None, name)}")
    world.on_main(lambda: write_atomically(folder / EVALUATION, [as_line(record)]))
    log.info(f"Scores: {folder / EVALUATION}")


def _claim_folder(output: Path, names: Collection[str]) -> Path:
    """Claims a folder for an evaluation's results: `output` for the first, and a numbered subfolder after that."""
    folder = output
    number = 1
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(samples_file(folder, None, name).exists() for name in names):  # The first release wrote only those.
            with suppress(FileExistsError):
                (folder / EVALUATION).touch(exist_ok=False)
                return folder
        number += 1
        folder = output / f"eval-{number}"


def _announce(setup: JobSetup) -> None:
    config = setup.config
    kept_rows = Path(config.eval.filter_to or "").expanduser().resolve()
    if config.eval.filter_to and any(Path(spec.name).expanduser().resolve() == kept_rows for spec in config.eval.data):
        raise InputError(f"eval.filter_to={config.eval.filter_to} would overwrite the data. Give a new file.")
    gaps = grading_gaps(setup)
    if sum(gap.verdict == "failed" for gap in gaps) == len(setup.inputs.held_out):
        raise InputError(gaps[0].text)
    for gap in gaps:
        log.warning(gap.text)
    log.info(describe_evaluation(setup))
    if setup.stored and Path(setup.stored.settings["model"]).resolve() == Path(config.model).resolve():
        log.info(f"That is the model that the run began with. For its result, add model={config.output}.")


def _add_reference(setup: JobSetup, reference: str) -> None:
    """Adds reference log-probs to the held-out rows. It runs before the policy loads, so both are never in memory."""
    reference_overrides = setup.config.overrides
    for run in (stored_run(run_folder_of(setup.config.model)), setup.stored):
        reference = KeptModels.of(run).find(MODEL, reference)
        if run and not reference_overrides:
            reference_overrides = run.settings.get("model_config", {})
    spec = resolve_model(
        model_folder(reference), "the run's model", setup.config.remote_code, revisions=setup.given.revisions
    )
    spec = replace(spec.with_overrides(reference_overrides), add_tokens=setup.inputs.spec.add_tokens)
    learner = build_components(replace(setup, inputs=replace(setup.inputs, spec=spec))).learner
    for data in setup.inputs.held_out:
        data.groups = learner.forward(data.groups, {"reference": "policy"})


def _summary_of_samples(
    groups: Sequence[Group], metrics_by_set: Mapping[str, Any], reward_models: Collection[str]
) -> dict[str, Any]:
    summary = evaluation_metrics(groups, reward_models)
    if len(summary.get("rewards", ())) > 1 and summary["pass_reward"]:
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
        counted = [each for each in group.trajectories if each.reward is not None and each.failure != "excused"]
        outcomes = set(map(is_solved, counted))
        if outcomes == {True, False}:
            rows.append(group.example.row)
    write_rows(target, rows)
    log.info(f"{len(rows)} of {len(groups)} rows were solved sometimes but not always: {target}")
