"""Turns an algorithm's terms into gradients, and gradients into updates."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from surefoot.algorithms import Term
from surefoot.batch import Batch
from surefoot.config import Config
from surefoot.groups import Group
from surefoot.models.model import Model
from surefoot.models.reference import equals_reference
from surefoot.parallel.shard import local
from surefoot.training.optimizer import Optimizer
from surefoot.training.passes import Passes


@dataclass
class Measured:
    """What a pass over some terms found, over all workers."""

    metrics: dict[str, float]
    culprit: tuple[str, Group] | None
    """A role, and a group with one completion, for which it gave scores that are not finite."""
    norms: dict[str, float] = field(default_factory=dict)
    """Of the gradient, for each role that has one."""

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, [*self.metrics.values(), *self.norms.values()]))

    def as_metrics(self) -> dict[str, float]:
        return self.metrics | {f"{role}_grad_norm".removeprefix("policy_"): norm for role, norm in self.norms.items()}


def measure(
    terms: Sequence[Term], models: Mapping[str, Model], passes: Passes, reset: Callable[[], None] = lambda: None
) -> Measured:
    """Runs the terms on all workers. Those with a weight add to the gradients, which `reset` clears for each try."""
    unmoved = "reference" in models and equals_reference(models["policy"], models["reference"])

    def work() -> _Tally:
        reset()
        tally = _Tally()
        for term in terms:
            for batch in passes.batches(term.groups, models[term.role], term.paired):
                _run(term, models[term.role], batch, tally, unmoved)
            models[term.role].network.release()
        return tally

    own, world = passes.within_memory(work), passes.world
    # A team's members all hold the same numbers.
    tallies = [tally for tally in world.gather(own if world.team.rank == 0 else None) if tally]
    metrics = {
        name: sum(tally.sums[name] for tally in tallies) / (sum(tally.counts[name] for tally in tallies) or 1)
        for name in dict.fromkeys(name for tally in tallies for name in tally.sums)
    }
    return Measured(metrics, next((tally.culprit for tally in tallies if tally.culprit), None))


@dataclass
class _Tally:
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)
    culprit: tuple[str, Group] | None = None


def _run(term: Term, model: Model, batch: Batch, tally: _Tally, unmoved: bool) -> None:
    with torch.set_grad_enabled(term.weight != 0):
        scores = model.score(batch, term.hits)
        if unmoved and term.role == "policy" and not term.hits:
            batch = _with_own_scores(batch, scores.values.detach())
        # Filler has no actions, so its sum is 0; its backward pass joins the others' collectives.
        loss, metrics = term.loss(batch, scores) if batch.keys else (scores.values.sum(), {})
        objective = loss / term.count
        if scores.balance is not None:
            metrics["router_loss"], units = _balance(term, batch, scores.balance)
            objective = objective + model.router * metrics["router_loss"].sum() / units
        if term.weight:
            (objective * term.weight).backward()
    tally.sums[term.name] += loss.item() / term.count
    for name, values in metrics.items():
        tally.sums[name] += values.detach().double().sum().item()
        tally.counts[name] += len(values)
    for owner in batch.owners[~scores.values.isfinite()][:1].tolist():
        group, sibling = batch.keys[owner]
        tally.culprit = term.role, term.groups[group].with_completions([term.groups[group].completions[sibling]])


def _with_own_scores(batch: Batch, logprobs: Tensor) -> Batch:
    """For a policy that still equals its reference. Their columns came from other micro-batches, and round otherwise.

    Adam would blow that difference up into a full step.
    """
    columns = dict(batch.columns)
    for name in ("reference", "old"):
        if name in columns:
            columns[name] = logprobs
    return replace(batch, columns=columns)


def _balance(term: Term, batch: Batch, per_action: Tensor) -> tuple[Tensor, float]:
    """The load-balancing loss of each completion, or of each pair, and how many of those the whole term has."""
    own = batch.sum_by_completion(per_action)
    return (
        (own[batch.pairs].mean(1), term.count) if term.paired else (own, sum(len(g.completions) for g in term.groups))
    )


class Learner:
    def __init__(self, config: Config, models: Mapping[str, Model], passes: Passes) -> None:
        self.models, self.passes, self.decay = models, passes, config.optim.ema
        rates = {"policy": config.optim.lr, "critic": config.critic.lr or config.optim.lr}
        self.optimizers = {
            role: Optimizer(models[role].trained_weights(), config.optim, lr, passes.world)
            for role, lr in rates.items()
            if role in models
        }
        self.weights = self.optimizers["policy"].weights
        self.average = {name: weight.detach().clone() for name, weight in self.weights.items() if self.decay}

    def accumulate(self, terms: Sequence[Term]) -> Measured:
        measured = measure(terms, self.models, self.passes, self._clear)
        trained = {"critic" if term.role == "critic" else "policy" for term in terms if term.weight and term.groups}
        measured.norms = {role: optimizer.reduce() for role, optimizer in self.optimizers.items() if role in trained}
        return measured

    def apply(self, measured: Measured, lr_share: float) -> None:
        for role, norm in measured.norms.items():
            self.optimizers[role].step(norm, lr_share)

    def _clear(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.clear()

    def release(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.release()

    def move_average(self) -> None:
        for name, average in self.average.items():
            local(average).lerp_(local(self.weights[name]), 1 - (self.decay or 0))

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, as views that loading fills in place."""
        tensors = {f"policy/average/{name}": average for name, average in self.average.items()}
        for role, optimizer in self.optimizers.items():
            tensors |= {f"{role}/weight/{name}": weight.detach() for name, weight in optimizer.weights.items()}
            tensors |= {f"{role}/{name}": moment for name, moment in optimizer.moments.items()}
        return tensors
