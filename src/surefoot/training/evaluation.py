"""Scores the policy on held-out rows. Every evaluation draws with the same seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from surefoot.algorithms import Algorithm, Term
from surefoot.algorithms.distill import held_out_term
from surefoot.config import Config
from surefoot.data.encoded import EncodedDataset
from surefoot.groups import Group, filter_trajectories, loss_tokens_of
from surefoot.learner.learner import Learner
from surefoot.reporting.metrics import evaluation_metrics
from surefoot.rollout.runner import RolloutRequest, RolloutRunner
from surefoot.runs.row_scores import Measure, RowScores, row_keys, standard_error
from surefoot.runs.samples import supplied_text
from surefoot.training.row_tally import RowTally

SHOWN_ROWS = 200
"""The number of rows whose text is kept for the report, in each data set with supplied replies."""


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    """The evaluation's metrics, which always include `score`."""
    sampled: list[Group]
    """The sampled groups. There are none where the rows supply the replies."""
    rows: list[RowScores]


@dataclass
class Evaluator:
    config: Config
    algorithm: Algorithm
    learner: Learner
    rollouts: RolloutRunner
    datasets: Sequence[EncodedDataset]
    rows_trained_on: Mapping[str, int]
    """The number of rows in each data set that are in the training data too."""

    def run(self) -> dict[str, Evaluation]:
        """Evaluates the policy on each held-out data set, and returns the results by the data set's name."""
        evaluate = self._sample if self.config.online else self._score_replies
        evaluations = {data.name: evaluate(data) for data in self.datasets}
        for name, count in self.rows_trained_on.items():
            evaluations[name].metrics["trained_on"] = count
        return evaluations

    def _sample(self, data: EncodedDataset) -> Evaluation:
        config = self.config
        temperature = evaluation_temperature(config)
        prompts = {(config.seed, "eval", index): group for index, group in enumerate(data.groups)}
        max_tokens = config.eval.max_tokens or config.longest_completion
        request = RolloutRequest(prompts, config.eval.samples, max_tokens, not temperature, tuple(config.rollout.stop))
        # In a run, training decides whether a reward is broken: sampled replies may pass where greedy ones all fail.
        request = replace(request, counts_all=True, may_give_up=not self.learner.optimizers)
        # The score is that of the model which is saved, and not of its copy in 8 bits.
        policy = replace(self.learner.models["policy"], temperature=temperature or 1.0, sampled_in=None)
        groups = self.rollouts.run(policy, request)
        metrics = evaluation_metrics(groups, self.rollouts.reward_models)
        tally = RowTally.of(groups)
        if config.teacher:
            finite = filter_trajectories(groups, lambda each: each.num_loss_tokens > 0 and each.stop != "nonfinite")
            measured = self._measure([held_out_term(finite, self.algorithm, self.learner.forward)], tally)
            metrics |= divergence_metrics(measured.get("teacher_kl"), config)
        rows = self._rows(groups, tally)
        for row, group in zip(rows, groups, strict=True):
            row.figures = _reward_figures(group) | row.figures
        if config.teacher:
            metrics |= _standard_errors(rows)
        return Evaluation(metrics, groups, rows)

    def _score_replies(self, data: EncodedDataset) -> Evaluation:
        if self.algorithm.columns.keys() - data.groups[0].trajectories[0].columns.keys():
            data.groups = self.learner.forward(data.groups, self.algorithm.columns)  # They never change.
        tally = RowTally.of(data.groups)
        measured = self._measure(self.algorithm.evaluation_terms(data.groups), tally)
        metrics = {
            "score": measured.get("accuracy"),  # A class of the user's need not measure it.
            "loss": measured.get("loss"),
            "prompts": len(data.groups),
            "tokens": loss_tokens_of(data.groups),
        }
        if self.config.teacher:
            metrics |= divergence_metrics(measured.get("teacher_kl"), self.config)
        rows = self._rows(data.groups, tally)
        for index, row in enumerate(rows[:SHOWN_ROWS]):
            row.shown = supplied_text(data.groups[index], tally.misses.get(index), self.rollouts.template.decode)
        return Evaluation(metrics | _standard_errors(rows), [], rows)

    def _measure(self, terms: Sequence[Term], tally: RowTally) -> dict[str, float]:
        metrics = self.learner.forward_backward([tally.watching(term) for term in terms]).metrics
        tally.gather(self.learner.world)
        return metrics

    def _rows(self, groups: Sequence[Group], tally: RowTally) -> list[RowScores]:
        examples = [group.example for group in groups]
        figures_by_row = tally.figures_by_row()
        rows = []
        for index, (key, example) in enumerate(zip(row_keys(examples), examples, strict=True)):
            figures = figures_by_row.get(index, {})
            if "teacher_kl" in figures and not self.config.has_rewards:
                figures["score"] = figures["teacher_kl"]._replace(mean=-figures["teacher_kl"].mean)
            rows.append(RowScores(key, example.where, figures))
        return rows


def _reward_figures(group: Group) -> dict[str, Measure]:
    figures = {}
    rewards = [trajectory.reward for trajectory in group.trajectories if trajectory.reward is not None]
    if rewards:
        figures["score"] = Measure(fmean(rewards))
    values: dict[str, list[float]] = {}
    for trajectory in group.trajectories:
        for name, value in trajectory.reward_values.items():
            values.setdefault(f"reward/{name}", []).append(value)
    return figures | {name: Measure(fmean(own), len(own)) for name, own in values.items()}


def _standard_errors(rows: Sequence[RowScores]) -> dict[str, float]:
    errors = {}
    for name in ("score", "loss", "teacher_kl"):
        error = standard_error(rows, name)
        if error is not None:
            errors[f"{name}_stderr"] = error
    return errors


def divergence_metrics(divergence: float | None, config: Config) -> dict[str, Any]:
    """Returns the `teacher_kl` metric. Without rewards, its negative is also the score that ranks checkpoints."""
    if divergence is None or config.has_rewards:
        return {"teacher_kl": divergence}
    return {"teacher_kl": divergence, "score": -divergence, "score_stderr": None}


def evaluation_temperature(config: Config) -> float:
    """Returns the sampling temperature for evaluations, where 0 is greedy."""
    if config.eval.temperature is not None:
        return config.eval.temperature
    if config.eval.samples > 1:
        return config.rollout.temperature
    return 0.0
