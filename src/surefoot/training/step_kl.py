"""Measures how far a step's updates move the policy, on a few of the trajectories that they train."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from surefoot.algorithms import Term
from surefoot.algorithms.base import Loss
from surefoot.algorithms.losses import k3
from surefoot.batch import Batch, Scores
from surefoot.groups import Group, Key, trajectories_of
from surefoot.learner.learner import Learner
from surefoot.parallel import exchange

SIBLINGS = 4
"""The most trajectories that are measured under one prompt."""
TRUSTED_TOKENS = 16
"""A measurement on fewer trained tokens rescales no later update, and steers less."""
MOST_PER_TOKEN = 0.5
"""The most that one token counts. Otherwise a rare one, whose probability an update multiplies, decides the mean."""
SURE = math.log(0.95)
LOSS_PER_TOKEN = 0.02
"""The log-prob that sure tokens may lose in an update, on average."""
LEAST_LOSS = 1.0
"""What they may lose together in any case, since few may have been measured."""
_SLOT = "step_kl_slot"


class StepKl:
    """The log-probs before the update come from the update's own pass, so that a measurement takes one more."""

    def __init__(self, learner: Learner, term: Term, step: int, tokens: float) -> None:
        """Chooses about `tokens` of a loss term's tokens, prompts included, for measuring a step's KL."""
        self.learner = learner
        self.unwatched = term
        self.keys = _choose(term.groups, step, tokens)
        self.tokens = sum(term.groups[index].trajectories[sibling].num_loss_tokens for index, sibling in self.keys)
        self.mean_length = fmean(trajectory.num_loss_tokens for trajectory in trajectories_of(term.groups))
        self.seen: list[Tensor] = []  # [2, loss tokens] each: slots and log-probs
        self.groups: list[Group] = []
        self.before = torch.zeros(0)  # [chosen tokens]
        self.after = torch.zeros(0)  # [chosen tokens]

    @property
    def term(self) -> Term:
        """The loss term, changed so that its passes record the chosen tokens' log-probs."""
        return replace(self.unwatched, groups=self._with_slots(), loss=self._recording_loss)

    def _with_slots(self) -> list[Group]:
        """Adds a column with each token's place among the chosen ones, or -1."""
        groups = []
        start = 0
        for index, group in enumerate(self.unwatched.groups):
            trajectories = []
            for sibling, trajectory in enumerate(group.trajectories):
                slots = np.full(trajectory.num_loss_tokens, -1)
                if (index, sibling) in self.keys:
                    slots = np.arange(start, start + len(slots))
                    start += len(slots)
                if not trajectory.is_remote:
                    trajectory = trajectory.with_columns(**{_SLOT: slots})
                trajectories.append(trajectory)
            groups.append(group.with_trajectories(trajectories))
        return groups

    def _recording_loss(self, batch: Batch, scores: Scores) -> Loss:
        self.seen.append(torch.stack([batch.columns[_SLOT], scores.values.detach()]))
        return self.unwatched.loss(batch, scores)

    def measure(self) -> float:
        """Returns the KL per token from the policy before the update to today's. All workers call this together."""
        if not self.groups:
            self._gather()
        scored = self.learner.forward(self.groups, {"after": self.unwatched.role})
        after = np.concatenate([trajectory.columns["after"] for trajectory in trajectories_of(scored)])
        self.after = torch.from_numpy(after).double()
        return self._kls().mean().item()

    def _kls(self) -> Tensor:
        return k3(self.before, self.after).clamp(max=MOST_PER_TOKEN)  # [chosen tokens]

    @property
    def has_broken_habits(self) -> bool:
        """Whether, at the last measurement, tokens that the policy was sure of had become far less likely.

        One such token ruins a command or a call. The KL hardly shows it, as it stays flat until their margin is gone.
        A loss within the KL belongs to an ordinary update. In a break it is about ten times the KL.
        """
        is_sure = self.before > SURE  # [chosen tokens]
        lost = torch.where(is_sure, self.before - self.after, 0.0).sum().item()
        return lost > max(LEAST_LOSS, LOSS_PER_TOKEN * is_sure.sum().item(), self._kls().sum().item())

    def _gather(self) -> None:
        world = self.learner.world
        for index, group in enumerate(self.unwatched.groups):
            chosen = [each for sibling, each in enumerate(group.trajectories) if (index, sibling) in self.keys]
            if chosen:
                self.groups.append(group.with_trajectories(chosen))
        self.groups = exchange.replicate(world, self.groups)
        own: dict[int, float] = {}
        if self.seen:
            slots, values = torch.cat(self.seen, dim=1).cpu()
            is_chosen = slots >= 0
            own.update(zip(slots[is_chosen].long().tolist(), values[is_chosen].tolist(), strict=True))
        for others in world.all_gather_object(dict(own)):
            own |= others
        self.before = torch.tensor([own[slot] for slot in range(len(own))], dtype=torch.float64, device="cpu")


def _choose(groups: Sequence[Group], step: int, tokens: float) -> set[Key]:
    """Takes trajectories until they have `tokens`. Each step begins at another group."""
    keys: set[Key] = set()
    trained = 0
    for offset in range(len(groups)):
        index = (step + offset) % len(groups)
        tokens -= len(groups[index].prompt)
        for sibling, trajectory in enumerate(groups[index].trajectories[:SIBLINGS]):
            tokens -= trajectory.num_tokens
            # The first prompt is paid for in any case, so its short replies cost little more.
            if tokens < 0 and (offset or trained >= TRUSTED_TOKENS):
                return keys
            keys.add((index, sibling))
            trained += trajectory.num_loss_tokens
    return keys
