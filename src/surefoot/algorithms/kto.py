"""KTO: learning from single replies that are marked as wanted or unwanted."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch

from surefoot.algorithms.base import Algorithm, Forward, Loss, Term
from surefoot.algorithms.preference import is_ranked_right
from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.groups import Group, Trajectory, map_trajectories, trajectories_of


class Kto(Algorithm):
    encoding = "rating"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = {"reference": "reference"}

    def add_columns(self, groups: list[Group], forward: Forward) -> list[Group]:
        """Adds the reference's log-probs and KTO's KL baseline, which is estimated over the whole step."""
        log_ratios = []
        for trajectory in trajectories_of(forward(self._mismatched(groups), {"old": "policy", **self.columns})):
            log_ratios.append(float((trajectory.columns["old"] - trajectory.columns["reference"]).sum()))
        kl = max(0.0, fmean(log_ratios or [0.0]))
        scored = forward(groups, self.columns)
        return map_trajectories(scored, lambda trajectory: _with_constant(trajectory, "kl", kl))

    def _mismatched(self, groups: Sequence[Group]) -> list[Group]:
        """Pairs each prompt with a reply of the row before it, for the KL estimate."""
        mismatched = []
        for index, group in enumerate(groups):
            reply = groups[index - 1].trajectories[0]
            if len(groups) == 1 or reply.forks or reply.images:
                continue
            kept = slice((self.context or 2**62) - len(group.prompt))
            reply = Trajectory(reply.tokens[kept], reply.loss_mask[kept])
            if reply.num_loss_tokens:
                mismatched.append(group.with_trajectories([reply]))
        return mismatched

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        labelled = map_trajectories(groups, lambda each: _with_constant(each, "is_wanted", each.reward or 0.0))
        return [Term("loss", "policy", labelled, sum(len(group.trajectories) for group in groups), self.loss)]

    def loss(self, batch: Batch, scores: Scores) -> Loss:
        """Returns KTO's summed loss, and metrics with one number per reply."""
        settings = self.config.loss
        first_tokens = batch.lengths.cumsum(0) - batch.lengths
        is_wanted = batch.columns["is_wanted"][first_tokens] > 0
        rewards = settings.beta * batch.sum_by_completion(scores.values - batch.columns["reference"])
        metrics = {}
        baseline = torch.zeros_like(rewards)  # Held-out rows are scored without one.
        if "kl" in batch.columns:
            metrics["kl"] = batch.columns["kl"][first_tokens]
            baseline = settings.beta * metrics["kl"]
        sign = torch.where(is_wanted, 1.0, -1.0)
        weights = torch.where(is_wanted, 1.0, settings.unwanted_weight)
        losses = weights * (1 - torch.sigmoid(sign * (rewards - baseline)))
        margin = sign * rewards
        return losses.sum(), metrics | {"accuracy": is_ranked_right(margin), "margin": margin}


def _with_constant(trajectory: Trajectory, name: str, value: float) -> Trajectory:
    return trajectory.with_columns(**{name: np.full(trajectory.num_loss_tokens, value)})
