"""Log-likelihood with a weight for each token, which is the loss of user-written training loops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from surefoot.algorithms.base import Loss, Term
from surefoot.batch import Batch, Scores
from surefoot.errors import InputError
from surefoot.groups import Group, Key


def as_token_weights(groups: Sequence[Group], advantages: Sequence[Sequence[Any]]) -> dict[Key, np.ndarray]:
    """Returns each trajectory's per-token weights, given one advantage per trajectory or per loss token."""
    sizes = [len(group.trajectories) for group in groups]
    try:
        given = [len(siblings) for siblings in advantages]
    except TypeError:
        given = None
    if given != sizes:
        raise InputError(f"advantages must hold a list for each group, with an entry for each trajectory: {sizes}.")
    weights = {}
    for index, group in enumerate(groups):
        for sibling, trajectory in enumerate(group.trajectories):
            value = advantages[index][sibling]
            if isinstance(value, Tensor):
                value = value.tolist()
            value = np.asarray(value, np.float64)
            if value.shape not in ((), (trajectory.num_loss_tokens,)) or not np.isfinite(value).all():
                raise InputError(
                    f"The advantage of trajectory {sibling} in group {index} must be a finite number, or one for each "
                    f"of its {trajectory.num_loss_tokens} trained tokens."
                )
            weights[index, sibling] = np.broadcast_to(value, trajectory.num_loss_tokens)
    return weights


def weighted_likelihood_terms(
    groups: Sequence[Group], weights: dict[Key, np.ndarray] | None, count: float
) -> list[tuple[Term, list[Key]]]:
    """Returns weighted log-likelihood loss terms, each with its trajectories' keys. All-zero weights are left out.

    If `weights` is None, all are 1. Only sampled tokens are scored under the sampler's temperature.
    """
    terms = []
    for role, is_sampled in (("policy", True), ("untempered", False)):
        keys = []
        own_groups = []
        for index, group in enumerate(groups):
            trajectories = []
            for sibling, trajectory in enumerate(group.trajectories):
                weight = np.ones(trajectory.num_loss_tokens) if weights is None else weights[index, sibling]
                if weight.any() and ("sampler" in trajectory.columns) == is_sampled:
                    keys.append((index, sibling))
                    trajectories.append(trajectory.with_columns(advantage=weight))
            if trajectories:
                own_groups.append(replace(group, trajectories=tuple(trajectories)))
        if keys:
            terms.append((Term("loss", role, own_groups, count, _loss, per_token=True), keys))
    return terms


def _loss(batch: Batch, scores: Scores) -> Loss:
    metrics = {"entropy": scores.entropy}
    if "sampler" in batch.columns:
        metrics["logprob_gap"] = (scores.values - batch.columns["sampler"]).abs()
    return -(batch.columns["advantage"] * scores.values).sum(), metrics
