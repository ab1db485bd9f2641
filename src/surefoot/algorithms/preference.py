"""Learning from pairs: Bradley-Terry reward models, DPO, IPO and SimPO. A ranked list counts as all of its pairs."""

from collections.abc import Sequence
from itertools import combinations

from torch import Tensor
from torch.nn.functional import logsigmoid

from surefoot.algorithms.base import Algorithm, Loss, Term
from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.groups import Group


class BradleyTerry(Algorithm):
    encoding = "comparison"

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        pairs = sum(a.reward != b.reward for group in groups for a, b in combinations(group.completions, 2))
        return [Term("loss", "policy", groups, pairs, self.loss, paired=True)]

    def loss(self, batch: Batch, scores: Scores) -> Loss:
        better, worse = self.rewards(batch, scores)[batch.pairs.T]
        lead = better - worse
        # Before any training the leads are rounding noise, and count as ties.
        right = (lead > 1e-5).float() + (lead.abs() <= 1e-5) / 2
        return self.pair_loss(lead).sum(), {"accuracy": right, "margin": lead, "chosen": better, "rejected": worse}

    def rewards(self, batch: Batch, scores: Scores) -> Tensor:
        return scores.values

    def pair_loss(self, lead: Tensor) -> Tensor:
        return -logsigmoid(lead - self.config.loss.margin)


class Dpo(BradleyTerry):
    """Bradley-Terry on the reward that a policy implies."""

    encoding = "preference"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.kind, self.beta = config.loss.preference, config.loss.beta
        self.columns = {} if self.kind == "simpo" else {"reference": "reference"}

    def rewards(self, batch: Batch, scores: Scores) -> Tensor:
        total = batch.sum_by_completion(scores.values - batch.columns.get("reference", 0.0))
        return self.beta * (total if self.kind == "dpo" else total / batch.lengths)

    def pair_loss(self, lead: Tensor) -> Tensor:
        return ((lead - 0.5) / self.beta) ** 2 if self.kind == "ipo" else super().pair_loss(lead)
