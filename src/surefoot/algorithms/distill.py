"""Distillation: a student learns a teacher's distribution, on its own samples or on the replies in the data."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from surefoot.algorithms.base import Algorithm, Forward, Loss, Term
from surefoot.algorithms.policy_gradient import Plugin, PolicyGradient
from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.groups import Group, loss_tokens_of

ENDING_STUDENT = "ending_student"
"""The role of the policy with all end tokens counted as one, for a teacher that ends with another token."""


class DistillReplies(Algorithm):
    """Off-policy distillation, which minimises the divergence from the teacher on the data's replies."""

    encoding = "demonstration"

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        return [_divergence_term(groups)]


class DistillSamples(PolicyGradient):
    """On-policy distillation: a policy gradient plus the divergence, which is all that is left without rewards."""

    ends_differ = False
    """Whether the teacher ends a turn with another token than the student. It is set once the models are known."""

    def __init__(self, config: Config, advantage: Plugin | None = None, token_loss: Plugin | None = None) -> None:
        super().__init__(config, advantage, token_loss)
        self.weight = config.distill.weight
        if config.distill.sampled < 1:
            self.encoding = "prompt_and_reply"

    def add_columns(self, groups: list[Group], forward: Forward) -> list[Group]:
        sampled, given = _split(groups)
        if self.config.distill_by == "token":
            sampled = _with_teacher_column(sampled, forward, self.ends_differ)
        return super().add_columns(sampled, forward) + given

    def advantages(self, groups: list[Group], step: int) -> tuple[list[Group], dict[str, float]]:
        sampled, given = _split(groups)
        sampled, metrics = super().advantages(sampled, step)
        return sampled + given, metrics

    def normalize(self, groups: list[Group]) -> tuple[list[Group], dict[str, float]]:
        sampled, given = _split(groups)
        sampled, counts = super().normalize(sampled)
        # The teacher gives a gradient on every completion, whatever its advantage.
        return sampled + given, counts | {"signal": counts["completions"]}

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        sampled, given = _split(groups)
        policy_term, *critic_terms = super().terms(sampled, step)
        policy_term = replace(policy_term, count=self._count(groups, step))
        if self.config.distill_by == "distribution":
            policy_term = replace(policy_term, role="student")
        given_term = Term("loss", "student", given, policy_term.count, self._given_loss, per_token=True)
        if self._is_warming_up(step):
            given_term = replace(given_term, weight=0.0)
        return [term for term in (policy_term, given_term, *critic_terms) if term.groups]

    def _has_loss_without_advantage(self) -> bool:
        return True

    def _policy_loss(self, batch: Batch, scores: Scores) -> Loss:
        divergence = _divergence(batch, scores)
        if scores.divergence is None:
            advantage = batch.columns["advantage"] - self.weight * divergence
            batch = replace(batch, columns={**batch.columns, "advantage": advantage})
        loss, metrics = super()._policy_loss(batch, scores)
        if scores.divergence is not None:
            loss = loss + self.weight * self._summed(batch, divergence)
        return loss, metrics | {"teacher_kl": divergence}

    def _given_loss(self, batch: Batch, scores: Scores) -> Loss:
        divergence = _divergence(batch, scores)
        return self.weight * self._summed(batch, divergence), {"teacher_kl": divergence}


def held_out_term(groups: Sequence[Group], algorithm: Algorithm, forward: Forward) -> Term:
    """Returns a loss term that only measures the KL to the teacher on held-out samples, by token if it is served."""
    if algorithm.config.is_teacher_served:
        ends_differ = isinstance(algorithm, DistillSamples) and algorithm.ends_differ
        scored = _with_teacher_column(groups, forward, ends_differ)
        return replace(_divergence_term(scored), role="policy", weight=0.0)
    return replace(_divergence_term(groups), weight=0.0)


def _divergence(batch: Batch, scores: Scores) -> Tensor:
    """Returns each loss token's divergence from the teacher, or its sampled-token estimate, which has no gradient."""
    if scores.divergence is not None:
        return scores.divergence
    own = batch.columns.get("old", scores.values.detach())
    return batch.columns.get("student", own) - batch.columns["teacher"]


def _divergence_term(groups: Sequence[Group]) -> Term:
    def loss(batch: Batch, scores: Scores) -> Loss:
        divergence = _divergence(batch, scores)
        return divergence.sum(), {"teacher_kl": divergence}

    return Term("loss", "student", groups, loss_tokens_of(groups), loss, per_token=True)


def _with_teacher_column(groups: Sequence[Group], forward: Forward, ends_differ: bool) -> list[Group]:
    if ends_differ:
        groups = forward(groups, {"student": ENDING_STUDENT})
    scored = forward([group.as_teacher_sees() for group in groups], {"teacher": "teacher"})
    with_column = []
    for group, teachers in zip(groups, scored, strict=True):
        pairs = zip(group.trajectories, teachers.trajectories, strict=True)
        with_column.append(group.with_trajectories(replace(own, columns=seen.columns) for own, seen in pairs))
    return with_column


def _split(groups: Sequence[Group]) -> tuple[list[Group], list[Group]]:
    """Splits the groups into those that the student sampled and those whose replies came with the data."""
    sampled = []
    given = []
    for group in groups:
        first = group.trajectories[0]
        if first.is_remote or "sampler" in first.columns:
            sampled.append(group)
        else:
            given.append(group)
    return sampled, given
