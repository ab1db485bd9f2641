"""Scores the policy on held-out rows. Every evaluation draws with the same seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from surefoot.algorithms import Algorithm
from surefoot.algorithms.distill import held_out_term
from surefoot.config import Config
from surefoot.data.encode import EncodedDataset
from surefoot.groups import Group, filter_trajectories, trajectories_of
from surefoot.learner.learner import Learner
from surefoot.reporting.metrics import evaluation_metrics
from surefoot.rollout.runner import RolloutRequest, RolloutRunner


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    """With `score`."""
    sampled: list[Group]
    """Empty where the rows supply the replies."""


@dataclass
class Evaluator:
    config: Config
    algorithm: Algorithm
    learner: Learner
    rollouts: RolloutRunner
    datasets: Sequence[EncodedDataset]

    def run(self) -> dict[str, Evaluation]:
        """By data set."""
        if self.config.online:
            return {data.name: self._sample(data) for data in self.datasets}
        return {data.name: self._score_replies(data) for data in self.datasets}

    def _sample(self, data: EncodedDataset) -> Evaluation:
        config = self.config
        temperature = evaluation_temperature(config)
        prompts = {(config.seed, "eval", index): group for index, group in enumerate(data.groups)}
        max_tokens = config.eval.max_tokens or config.longest_completion
        request = RolloutRequest(prompts, config.eval.samples, max_tokens, not temperature, tuple(config.rollout.stop))
        groups = self.rollouts.run(replace(self.learner.models["policy"], temperature=temperature or 1.0), request)
        metrics = evaluation_metrics(groups)
        if config.teacher:
            finite = filter_trajectories(groups, lambda each: each.num_loss_tokens > 0 and each.stop != "nonfinite")
            term = held_out_term(finite, config, self.learner.forward)
            metrics |= divergence_metrics(self.learner.forward_backward([term]).metrics.get("teacher_kl"), config)
        return Evaluation(metrics, groups)

    def _score_replies(self, data: EncodedDataset) -> Evaluation:
        if self.algorithm.columns.keys() - data.groups[0].trajectories[0].columns.keys():
            data.groups = self.learner.forward(data.groups, self.algorithm.columns)  # They never change.
        terms = [replace(term, weight=0.0) for term in self.algorithm.evaluation_terms(data.groups)]
        measured = self.learner.forward_backward(terms).metrics
        metrics = {
            "score": measured.get("accuracy"),  # A class of the user's need not measure it.
            "loss": measured.get("loss"),
            "prompts": len(data.groups),
            "tokens": sum(trajectory.num_loss_tokens for trajectory in trajectories_of(data.groups)),
        }
        if self.config.teacher:
            metrics |= divergence_metrics(measured.get("teacher_kl"), self.config)
        return Evaluation(metrics, [])


def divergence_metrics(divergence: float | None, config: Config) -> dict[str, Any]:
    """Without rewards, the best checkpoint is the one nearest to the teacher."""
    if divergence is None or config.has_rewards:
        return {"teacher_kl": divergence}
    return {"teacher_kl": divergence, "score": -divergence, "score_stderr": None}


def evaluation_temperature(config: Config) -> float:
    """0 is greedy."""
    if config.eval.temperature is not None:
        return config.eval.temperature
    if config.eval.samples > 1:
        return config.rollout.temperature
    return 0.0
