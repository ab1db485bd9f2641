"""Learning from pairs: Bradley-Terry reward models, DPO, IPO, SimPO and ORPO. A list counts as all its pairs."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from surefoot.algorithms.base import Algorithm, Loss, Term
from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.groups import Group


def is_ranked_right(margin: Tensor) -> Tensor:
    """Returns a preference pair's accuracy: 1 for a positive margin, 0 for a negative one, and 0.5 for a near tie."""
    return (margin > 1e-5).float() + (margin.abs() <= 1e-5) / 2


class BradleyTerry(Algorithm):
    encoding = "comparison"

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        pairs = 0
        for group in groups:
            pairs += sum(first.reward != second.reward for first, second in combinations(group.trajectories, 2))
        return [Term("loss", "policy", groups, pairs, self.loss, paired=True)]

    def loss(self, batch: Batch, scores: Scores) -> Loss:
        better, worse = self.rewards(batch, scores)[batch.pairs.T]
        margin = better - worse
        metrics = {"accuracy": is_ranked_right(margin), "margin": margin, "chosen": better, "rejected": worse}
        if "margin" in batch.columns:  # The margin from the data. A reward model has one loss token per reply.
            margin = margin - batch.columns["margin"][batch.pairs[:, 0]]  # [pairs]
        return self.pair_loss(margin).sum(), metrics

    def rewards(self, batch: Batch, scores: Scores) -> Tensor:
        return scores.values

    def pair_loss(self, margin: Tensor) -> Tensor:
        return -logsigmoid(margin - self.config.loss.margin)


class Dpo(BradleyTerry):
    """DPO, IPO and SimPO: a Bradley-Terry style loss on the reward that the policy implies."""

    encoding = "preference"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.kind = config.loss.preference
        self.beta = config.loss.beta
        if self.kind != "simpo":
            self.columns = {"reference": "reference"}

    def rewards(self, batch: Batch, scores: Scores) -> Tensor:
        total = batch.sum_by_completion(scores.values - batch.columns.get("reference", 0.0))
        if self.kind == "dpo":
            return self.beta * total
        return self.beta * (total / batch.lengths)

    def pair_loss(self, margin: Tensor) -> Tensor:
        if self.kind == "ipo":
            return ((margin - 0.5) / self.beta) ** 2
        return super().pair_loss(margin)


class Orpo(BradleyTerry):
    """ORPO: SFT on the better reply, plus Bradley-Terry on the log-odds of each reply's mean log-prob."""

    encoding = "preference"

    def loss(self, batch: Batch, scores: Scores) -> Loss:
        beta = self.config.loss.beta
        mean = batch.sum_by_completion(scores.values) / batch.lengths  # [replies]
        log_odds = mean - torch.log(-torch.expm1(mean.clamp(max=-1e-6)))
        better, worse = batch.pairs.T
        margin = log_odds[better] - log_odds[worse]
        losses = -mean[better] - beta * logsigmoid(margin)
        metrics = {"accuracy": is_ranked_right(margin), "margin": margin}
        return losses.sum(), metrics | {"chosen": beta * mean[better], "rejected": beta * mean[worse]}
