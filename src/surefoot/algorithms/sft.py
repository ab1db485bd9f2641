"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from collections.abc import Sequence

from surefoot.algorithms.base import Algorithm, Loss, Term
from surefoot.batch import Batch, Scores
from surefoot.groups import Group, completions_of


class Sft(Algorithm):
    encoding = "demonstration"

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        tokens = sum(completion.actions for completion in completions_of(groups))
        return [Term("loss", "policy", groups, tokens, _likelihood)]

    def evaluation_terms(self, groups: Sequence[Group]) -> list[Term]:
        return [*self.terms(groups, 0), Term("hits", "policy", groups, 1, _accuracy, hits=True)]


def _likelihood(batch: Batch, scores: Scores) -> Loss:
    return -scores.values.sum(), {}


def _accuracy(batch: Batch, scores: Scores) -> Loss:
    return scores.values.sum(), {"accuracy": scores.values}
