"""The models that are trained, with their optimizers. It knows no algorithm, data source or run folder."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np
from torch import Tensor

from surefoot.algorithms import Term
from surefoot.errors import RunError
from surefoot.groups import Group
from surefoot.learner.flop import PassCost
from surefoot.learner.microbatches import MicrobatchRunner, MicrobatchSchedule
from surefoot.learner.optimizer import Optimizer
from surefoot.learner.term_runner import TermRunner, Totals
from surefoot.models.model import Model
from surefoot.models.overflow import explain_overflow
from surefoot.models.reference import equals_reference
from surefoot.parallel.shard import local_tensor


@dataclass(frozen=True)
class ForwardBackwardResult:
    """The metrics and token counts of a forward-backward call, which are the same on every worker."""

    metrics: dict[str, float]
    """Each term's loss by its name, and the means of its metrics."""
    tokens_computed: int
    tokens_flat: int
    nonfinite: tuple[str, Group] | None
    """A role, and a group with one trajectory for which its scores were not finite."""


class ServedRole(Protocol):
    def add_column(self, groups: Sequence[Group], name: str) -> list[Group]: ...


class Learner:
    """Runs the models' passes and optimizer steps. All workers call each method together, with the same groups."""

    def __init__(
        self,
        models: Mapping[str, Model],
        runner: MicrobatchRunner,
        optimizers: Mapping[str, Optimizer],
        ema_decay: float | None = None,
        sync_every_pass: bool = False,
    ) -> None:
        """Holds models and optimizers by role. With `sync_every_pass`, no worker keeps unsharded gradients."""
        self.models = models
        self.runner = runner
        self.world = runner.world
        self.optimizers = optimizers
        self.sync_every_pass = sync_every_pass
        self.ema_decay = ema_decay
        self.ema: dict[str, Tensor] = {}
        if ema_decay:
            self.ema = {name: weight.detach().clone() for name, weight in self.policy_weights.items()}
        self.served: dict[str, ServedRole] = {}
        """The roles that a remote server scores."""
        self.starting_roles = [role for role in models if role == "reference"]
        """The frozen roles that have the policy's initial weights, and get the same input as the policy."""
        self._roles_with_gradients: set[str] = set()
        self.costs = {role: PassCost.of(model) for role, model in models.items()}
        self.flop = 0
        """The least FLOP of all passes so far, over all workers."""

    @property
    def policy_weights(self) -> Mapping[str, Tensor]:
        return self.optimizers["policy"].weights

    def forward(self, groups: Sequence[Group], columns: Mapping[str, str]) -> list[Group]:
        """Adds per-token columns to the groups, each with one model's log-probs or values, without a gradient."""
        scored = list(groups)
        for name, role in columns.items():
            if role in self.served:
                scored = self.served[role].add_column(scored, name)
            else:
                scored = self.runner.add_column(scored, name, self.models[role])
                self.flop += self.costs[role].forward(groups)
        return scored

    def forward_backward(self, terms: Sequence[Term], accumulate: bool = False) -> ForwardBackwardResult:
        """Computes the gradients of the loss terms' weighted sum, or accumulates them. A weight of 0 only measures."""
        policy = self.models["policy"]
        unmoved_from = []
        for role in self.starting_roles:
            if equals_reference(policy, self.models[role]):
                unmoved_from.append(role)
        trained_terms = [term for term in terms if term.weight and term.groups]

        attempts = count()

        def plan() -> list[MicrobatchSchedule]:
            return [self.runner.schedule(term.groups, self.models[term.role].is_packed, term.paired) for term in terms]

        def work(schedules: list[MicrobatchSchedule]) -> Totals:
            if accumulate and next(attempts):
                raise RunError(
                    "Out of memory while adding to earlier gradients, which now hold a part of this pass. Lower "
                    "batch.tokens, or make one forward_backward call for each step."
                )
            if trained_terms and not accumulate:
                for optimizer in self.optimizers.values():
                    optimizer.zero_grad()
            totals = Totals()
            for term, schedule in zip(terms, schedules, strict=True):
                equals = unmoved_from if term.role in ("policy", "student") else ()
                TermRunner(term, self.models[term.role], schedule, totals, equals, self.sync_every_pass).run()
            return totals

        totals = self.runner.run_within_memory(plan, work)
        self.flop += sum(map(self._flop_of, terms))
        self._roles_with_gradients = {self._optimizer_of(term.role) for term in trained_terms}
        # Workers that share their micro-batches hold the same numbers.
        return _combined(self.world.all_gather_object(totals)[:: self.world.cp_size])

    def _flop_of(self, term: Term) -> int:
        cost = self.costs[term.role]
        flop = cost.forward_backward(term.groups) if term.weight else cost.forward(term.groups)
        if self.models[term.role].teacher:
            flop += self.costs["teacher"].forward(term.groups)
        return flop

    def _optimizer_of(self, role: str) -> str:
        """Returns the model role, such as critic, whose optimizer trains `role`: its own, or else the policy's."""
        if role in self.optimizers:
            return role
        return "policy"

    def optim_step(self, lr_scale: float = 1.0) -> dict[str, float]:
        """Steps the optimizers, and returns each role's gradient norm. If any is not finite, no weight changes."""
        norms = {}
        for role, optimizer in self.optimizers.items():
            if role in self._roles_with_gradients:
                norms[role] = optimizer.reduce()
        self._roles_with_gradients = set()
        if all_finite(norms):
            for role, norm in norms.items():
                self.optimizers[role].step(norm, lr_scale)
        return norms

    def free_gradients(self) -> None:
        self._roles_with_gradients = set()
        for optimizer in self.optimizers.values():
            optimizer.free_grads()

    def update_ema(self) -> None:
        for name, average in self.ema.items():
            local_tensor(average).lerp_(local_tensor(self.policy_weights[name]), 1 - (self.ema_decay or 0))

    def explain_nonfinite(self, result: ForwardBackwardResult) -> str:
        if result.nonfinite is None:
            names = [name for name, value in result.metrics.items() if not math.isfinite(value)] or ["gradient"]
            return f"The model's outputs are finite, but the {names[0]} is not. Lower optim.lr, or check the loss."
        role, group = result.nonfinite
        layer = explain_overflow(self.models[role], group, feeds_last_token=False)
        return f"The {role}'s output on {group.example.where} is not finite. {layer}"

    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights, optimizer state and EMA for a checkpoint, as views that loading fills in place."""
        tensors = {f"policy/average/{name}": average for name, average in self.ema.items()}
        for role, optimizer in self.optimizers.items():
            for name, weight in optimizer.weights.items():
                tensors[f"{role}/weight/{name}"] = weight.detach()
            for name, moment in optimizer.moments.items():
                tensors[f"{role}/{name}"] = moment
        return tensors

    def state_dict(self) -> dict[str, int]:
        """Returns how many updates each optimizer has made."""
        return {role: optimizer.updates for role, optimizer in self.optimizers.items()}

    def load_state_dict(self, updates: Mapping[str, int]) -> None:
        for role, optimizer in self.optimizers.items():
            optimizer.updates = updates[role]


def all_finite(values: Mapping[str, float]) -> bool:
    return all(map(math.isfinite, values.values()))


def _combined(parts: Sequence[Totals]) -> ForwardBackwardResult:
    total = Totals()
    for part in parts:
        for name, value in part.sums.items():
            total.sums[name] += value
        total.counts.update(part.counts)
        total.tokens_computed += part.tokens_computed
        total.tokens_flat += part.tokens_flat
        total.expert_tokens += part.expert_tokens
        total.nonfinite = total.nonfinite or part.nonfinite
    metrics = {name: value / (total.counts[name] or 1) for name, value in total.sums.items()}
    if isinstance(total.expert_tokens, np.ndarray) and total.expert_tokens.any():
        metrics["expert_load"] = float((total.expert_tokens.max(1) / total.expert_tokens.mean(1)).mean())
    return ForwardBackwardResult(metrics, total.tokens_computed, total.tokens_flat, total.nonfinite)
