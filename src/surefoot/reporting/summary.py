"""Evaluations in words: each one's line, and the few lines with which a run ends."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from surefoot.runs.folder import Run, scores_file
from surefoot.runs.ranking import figures_of, first_comparable_step, is_sound, sign_of
from surefoot.runs.row_scores import Difference, paired_difference, read_row_scores

IN_TRAINING = ("teacher_kl", "reward", "loss")
"""The first of these that a run has stands for its progress, if it has no held-out rows."""
WINDOW = 10
"""The most steps at either end of a run whose training figures are compared."""


def main_figures(evaluation: Mapping[str, Any], metric: str) -> dict[str, float]:
    """Returns an evaluation's headline metrics. The others appear only in eval.jsonl."""
    figures = {}
    for name, value in figures_of(evaluation).items():
        is_chosen = name == metric or metric.endswith(f"/{name}")
        is_minor = name == "truncated" or name.startswith("pass@")
        if is_chosen or not is_minor or (name == "pass@1" and "teacher_kl" in evaluation):
            figures[name] = value
    return figures


def repeats_the_score(evaluation: Mapping[str, Any], figure: str) -> bool:
    """Whether an evaluation metric is a reward that equals the overall score, as the only one with a weight does."""
    figures = figures_of(evaluation)
    rewards = [name for name in figures if name.startswith("reward/")]
    equal = [name for name in rewards if math.isclose(figures[name], figures.get("score", math.nan))]
    return equal == [figure]


def with_error(evaluation: Mapping[str, Any], figure: str) -> str:
    """Formats an evaluation's metric as "mean ± standard error", or returns "" if the evaluation lacks it."""
    value = figures_of(evaluation).get(figure)
    if value is None:
        return ""
    error = evaluation.get(f"{figure}_stderr")
    if error is None:
        return f"{value:.3f}"
    return f"{value:.3f} ± {error:.3f}"


def caveats_of(evaluation: Mapping[str, Any]) -> str:
    """Describes an evaluation's caveats: how many attempts failed, and how many of its rows were trained on."""
    parts = []
    if evaluation.get("failed"):
        parts.append(f"{evaluation['failed']} of {evaluation['prompts'] * evaluation['samples']} failed")
    if evaluation.get("excused"):
        parts.append(f"{evaluation['excused']} through no fault of the model")
    if evaluation.get("ungraded"):
        parts.append(f"{evaluation['ungraded']} left ungraded")
    if evaluation.get("trained_on"):
        parts.append(f"{evaluation['trained_on']} of {evaluation['prompts']} rows are also training data")
    return ", ".join(parts)


def evaluation_line(evaluation: Mapping[str, Any], metric: str) -> str:
    parts = [f"{name} {with_error(evaluation, name)}" for name in main_figures(evaluation, metric)]
    if evaluation["score"] is None and parts:
        parts.append("(no score, as the algorithm reports no accuracy)")
    elif evaluation["score"] is None:
        parts.append("score none, as nothing was graded")
    if caveats := caveats_of(evaluation):
        parts.append(f"({caveats})")
    rows = f"{evaluation['data']} ({evaluation['prompts']} held-out rows)"
    return "  ".join([f"step {evaluation['step']}", rows, *parts])


def closing_lines(run: Run, advice: Iterable[str]) -> list[str]:
    lines = list(changes_in_figures(run))
    if verdict := best_in_words(run, str(run.best)):
        lines.append(verdict)
    if run.best and not run.ranking.has_not_improved:
        lines += _overfitting(run)
    if unfinished := sum(line.get("unfinished", 0) for line in run.metrics[-1:]):
        lines.append(f"{unfinished} groups are unfinished. The checkpoint has them, and more steps would train them.")
    for text in advice:
        lines.append(f"To try: {text}")
    return lines


def best_in_words(run: Run, name: str) -> str | None:
    """Returns a sentence that names a run's best checkpoint as `name`, or says that none beat the starting model."""
    if run.ranking.has_not_improved:
        return f"No step beat step 0 by {run.metric}: no checkpoint is better than the model that the run began with."
    if run.best:
        return f"The best checkpoint by {run.metric} is {name}"
    if any(evaluation.get("excused") for evaluation in run.evaluations):
        return "No checkpoint is ranked, as attempts failed in the evaluations through no fault of the model."
    return None


def comparable_evaluations(run: Run) -> dict[str, list[dict[str, Any]]]:
    """Returns, by data set, the evaluations since the last change that affects scores."""
    first_step = first_comparable_step(run.changes)
    by_data: dict[str, list[dict[str, Any]]] = {}
    for evaluation in run.evaluations:
        if evaluation["step"] >= first_step:
            by_data.setdefault(evaluation["data"], []).append(evaluation)
    return by_data


def gains_in_score(run: Run) -> Iterator[tuple[str, int, float, Difference]]:
    for data, (first, *later) in comparable_evaluations(run).items():
        if later and is_sound(first, later[-1:]) and is_sound(later[-1]):
            gain = _between_steps(run, data, first["step"], later[-1]["step"], "score")
            if gain:
                yield data, first["step"], later[-1]["score"], gain


def changes_in_figures(run: Run) -> Iterator[str]:
    by_data = comparable_evaluations(run)
    if not by_data:
        yield from _change_in_training(run.metrics)
    for data, evaluations in by_data.items():
        first = evaluations[0]
        last = evaluations[-1]
        before = figures_of(first)
        for name, value in main_figures(last, run.metric).items():
            if repeats_the_score(first, name) and repeats_the_score(last, name):
                continue
            if first is last or name not in before:
                yield f"{name} on {data}: {_at_step(last, value)}"
                continue
            text = f"{name} on {data}: {_at_step(first, before[name])}, {_at_step(last, value)}"
            difference = _between_steps(run, data, first["step"], last["step"], name)
            if difference and is_sound(first, [last]) and is_sound(last):
                text += f" ({difference})"
            yield text


def _at_step(evaluation: Mapping[str, Any], value: float) -> str:
    text = f"{value:.3f} at step {evaluation['step']}"
    if caveats := caveats_of(evaluation):
        text += f" [{caveats}]"
    return text


def _between_steps(run: Run, data: str, first: int, second: int, figure: str) -> Difference | None:
    before = read_row_scores(scores_file(run.path, first, data))
    after = read_row_scores(scores_file(run.path, second, data))
    return paired_difference(before, after, figure)


def _overfitting(run: Run) -> Iterator[str]:
    evaluations = run.evaluations
    best_step = run.best_step
    last_step = evaluations[-1]["step"]
    assert best_step
    if last_step not in run.ranking.signed_scores:
        return
    for data in dict.fromkeys(evaluation["data"] for evaluation in evaluations):
        figure = run.metric.removeprefix(f"{data}/")
        since = _between_steps(run, data, best_step, last_step, figure)
        if since and since.stderr and sign_of(figure) * since.value < -2 * since.stderr:
            yield (
                f"final/ holds step {last_step}, whose {figure} on {data} is worse ({since}). For the best: "
                f"surefoot export {run.path} --best --to DIR"
            )


def _change_in_training(metrics: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Describes how a training metric moved from the first steps to the last, for a run with no held-out rows."""
    for name in IN_TRAINING:
        values = [line[name] for line in metrics if line.get(name) is not None and line.get("completions") != 0]
        count = min(WINDOW, len(values) // 2)
        if count < 2:
            continue
        first = values[:count]
        last = values[-count:]
        change = Difference(fmean(last) - fmean(first), math.sqrt((variance(first) + variance(last)) / count), count)
        yield (
            f"{name} in training: {fmean(first):.3f} over the first {count} steps, {fmean(last):.3f} over the last "
            f"({change}). Set eval.holdout to score rows that are not trained on."
        )
        return
