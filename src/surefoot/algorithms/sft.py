"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from collections.abc import Sequence
from dataclasses import replace

from surefoot.algorithms.base import Algorithm, Loss, Term
from surefoot.batch import Batch, Scores
from surefoot.groups import Group, loss_tokens_of


class Sft(Algorithm):
    encoding = "demonstration"

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        return [Term("loss", "policy", groups, loss_tokens_of(groups), _likelihood, per_token=True)]

    def evaluation_terms(self, groups: Sequence[Group]) -> list[Term]:
        terms = self.terms(groups, 0)
        return [*map(_with_token_losses, terms), Term("hits", "policy", groups, 1, _accuracy, hits=True)]


def _with_token_losses(term: Term) -> Term:
    """Makes the SFT term report per-token losses, which give each row's loss. A subclass's own loss is left alone."""
    if term.loss is _likelihood:
        return replace(term, loss=_likelihood_by_token)
    return term


def _likelihood(batch: Batch, scores: Scores) -> Loss:
    return -scores.values.sum(), {}


def _likelihood_by_token(batch: Batch, scores: Scores) -> Loss:
    return -scores.values.sum(), {"token_loss": -scores.values}


def _accuracy(batch: Batch, scores: Scores) -> Loss:
    return scores.values.sum(), {"accuracy": scores.values}
