"""The forward and backward passes of one loss term, on one worker."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.algorithms import Term
from surefoot.algorithms.losses import load_balancing
from surefoot.batch import Batch, ModelInput, Scores
from surefoot.groups import Group
from surefoot.learner.microbatches import MicrobatchSchedule
from surefoot.models.model import Model


@dataclass
class Totals:
    """The losses, metrics and token counts that one worker's passes have added up."""

    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)
    tokens_computed: int = 0
    tokens_flat: int = 0
    expert_tokens: np.ndarray | int = 0  # [routers, experts]
    """How many of the policy's loss tokens were routed to each expert."""
    nonfinite: tuple[str, Group] | None = None
    """A role, and a group with one trajectory for which its scores were not finite."""


class _Tally(NamedTuple):
    """One batch's loss and metrics. They stay on the device until the term ends, to avoid host syncs."""

    keys: tuple[tuple[int, int], ...]
    metric_names: list[str]
    numbers: Tensor  # [2 + metrics]
    """The first trajectory with a score that is not finite, or `len(keys)`; the loss; each metric's sum."""


@dataclass
class TermRunner:
    term: Term
    model: Model
    schedule: MicrobatchSchedule
    totals: Totals
    unmoved_from: Collection[str]
    """The frozen roles whose weights the model still equals."""
    sync_every_pass: bool
    """Whether sharded gradients are reduced in every backward pass, and not only in the term's last."""
    backward_passes: int = 0
    unread: list[_Tally] = field(default_factory=list)
    expert_tokens: Tensor | int = 0

    def run(self) -> None:
        if self.term.weight:
            self._forward_backward()
        else:
            for batch, scores in self.schedule.forward(self.model, self.term.hits):
                self._count_tokens(batch)
                self._objective(batch, scores)
        self._read_tallies()

    def _forward_backward(self) -> None:
        has_router = self.model.router_weight > 0
        per_token = self.term.per_token and not has_router
        # A loss over whole trajectories cannot be computed from one pass over a part of a tree. Those scores are first
        # made without a graph. The loss's gradient by them is then sent back through each pass in turn.
        score_grads = {}
        if not per_token:
            for batch, scores in self.schedule.split_only().forward(self.model, router=has_router):
                score_grads[batch.keys] = self._grads_by_scores(batch, scores)
        for batch in self.schedule.batches():
            self._count_tokens(batch)
            for model_input in batch.inputs:
                scores = self.model.score(model_input, router=has_router)
                if batch.keys in score_grads:
                    objective = _vjp_surrogate(scores, score_grads[batch.keys], model_input)
                else:
                    objective = self._objective(batch.part(model_input), scores)
                self._backward(objective)
        for model_input in self.schedule.dummy_inputs():
            self._backward(self.model.score(model_input, router=has_router).values.sum())
        self.model.backbone.drop_gathered()

    def _backward(self, objective: Tensor) -> None:
        self.backward_passes += 1
        is_last = self.backward_passes == self.schedule.num_passes
        self.model.backbone.set_gradient_sync(self.sync_every_pass or is_last)
        objective.backward()

    def _grads_by_scores(self, batch: Batch, scores: Scores) -> list[Tensor | None]:
        leaves = [score.requires_grad_() for score in _differentiable(scores)]
        return list(torch.autograd.grad(self._objective(batch, scores), leaves, allow_unused=True))

    def _objective(self, batch: Batch, scores: Scores) -> Tensor:
        """Returns this batch's part of the weighted loss, and records its metrics for the totals."""
        term = self.term
        if self.unmoved_from and not term.hits:
            batch = _with_own_log_probs(batch, scores.values.detach(), self.unmoved_from)
        if "teacher" in self.unmoved_from and scores.divergence is not None:
            scores = scores._replace(divergence=0 * scores.divergence)
        loss, metrics = term.loss(batch, scores)
        if "is_fresh" in batch.columns and "logprob_gap" in metrics:  # Older tokens differ by the updates since, too.
            metrics["logprob_gap"] = metrics["logprob_gap"][batch.columns["is_fresh"].bool()]
        objective = loss / term.count
        if scores.router_probs is not None:
            metrics["router_loss"], count = self._router_loss(batch, scores.router_probs)
            objective = objective + self.model.router_weight * metrics["router_loss"].sum() / count
        if scores.experts is not None and term.weight and term.role in ("policy", "student"):
            metrics |= self._watch_experts(batch, scores.experts)
        suspects = batch.segment_ids.masked_fill(scores.values.isfinite(), len(batch.keys))  # [loss tokens]
        numbers = [pad(suspects, (0, 1), value=len(batch.keys)).min(), loss]
        for name, values in metrics.items():
            numbers.append(values)
            self.totals.counts[name] += len(values)
        sums = [number.detach().double().sum().to(suspects.device) for number in numbers]
        self.unread.append(_Tally(batch.keys, list(metrics), torch.stack(sums)))
        return objective * term.weight

    def _read_tallies(self) -> None:
        term = self.term
        for tally in self.unread:
            first_nonfinite, loss, *sums = tally.numbers.tolist()
            self.totals.sums[term.name] += loss / term.count
            for name, total in zip(tally.metric_names, sums, strict=True):
                self.totals.sums[name] += total
            if first_nonfinite < len(tally.keys):
                index, sibling = tally.keys[int(first_nonfinite)]
                group = self.schedule.groups[index]
                self.totals.nonfinite = term.role, group.with_trajectories([group.trajectories[sibling]])
        self.unread.clear()
        if isinstance(self.expert_tokens, Tensor):
            self.totals.expert_tokens += np.array(self.expert_tokens.tolist())

    def _router_loss(self, batch: Batch, router_probs: Tensor) -> tuple[Tensor, float]:
        """Returns the load-balancing loss of each trajectory or pair, and how many of those the whole term has."""
        losses = load_balancing(batch, router_probs, self.model.experts_per_token)  # [trajectories]
        if self.term.paired:
            return losses[batch.pairs].mean(1), self.term.count
        return losses, sum(len(group.trajectories) for group in self.term.groups)

    def _watch_experts(self, batch: Batch, chosen: Tensor) -> dict[str, Tensor]:
        # chosen: [loss tokens, routers, k]
        by_router = chosen.transpose(0, 1).flatten(1)
        counts = chosen.new_zeros(len(by_router), self.model.backbone.num_experts)
        counts.scatter_add_(1, by_router, torch.ones_like(by_router))
        self.expert_tokens = counts + self.expert_tokens
        if "experts" not in batch.columns:
            return {}
        differs = (chosen.sort(2).values != batch.columns["experts"].sort(2).values).any(2)  # [loss tokens, routers]
        return {"expert_disagreement": differs.float().mean(1)}

    def _count_tokens(self, batch: Batch) -> None:
        for model_input in batch.inputs:
            self.totals.tokens_flat += model_input.num_flat_tokens
            if self.model.is_packed:
                self.totals.tokens_computed += len(model_input.tokens)
            else:
                self.totals.tokens_computed += model_input.num_flat_tokens


def _differentiable(scores: Scores) -> list[Tensor]:
    return [score for score in scores if score is not None and score.is_floating_point()]


def _vjp_surrogate(scores: Scores, grads: list[Tensor | None], model_input: ModelInput) -> Tensor:
    """Returns a scalar whose gradient by one forward pass's scores is that pass's part of the loss's `grads`."""
    objective = 0 * scores.values.sum()
    for score, grad in zip(_differentiable(scores), grads, strict=True):
        if grad is not None:
            objective = objective + (score * grad[model_input.batch_indices]).sum()
    return objective


def _with_own_log_probs(batch: Batch, log_probs: Tensor, roles: Collection[str]) -> Batch:
    """Replaces the `old` log-probs, and those of `roles` that the policy still equals, by the policy's own.

    Those columns came from other micro-batches and round differently, which Adam would blow up into a full step.
    """
    columns = dict(batch.columns)
    for name in (*roles, "old"):
        if name in columns:
            columns[name] = log_probs
    return replace(batch, columns=columns)
