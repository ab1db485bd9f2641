"""With a lag, the trainer's weights are newer than those that sampled. This compares the engine with the older ones."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from surefoot.groups import Group, filter_trajectories, trajectories_of
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.models.model import Model
from surefoot.parallel.shard import swap_values

PROMPTS = 4
TOKENS_PER_PROMPT = 32
"""The tokens to compare per prompt: enough for a mean that a few roundings do not decide."""


def engine_gap(
    groups: Sequence[Group],
    step: int,
    policy: Model,
    past: Mapping[str, Tensor],
    runner: MicrobatchRunner,
    is_carried: bool,
) -> float | None:
    """Returns the mean log-prob gap between the sampler and the trainer with the `past` weights, on a few samples."""
    chosen = _choose_samples(groups, step, max(PROMPTS, runner.world.size), is_carried)
    if not chosen:
        return None
    # Each worker swaps its own shards, so no weights are gathered and no further copy is kept.
    _swap_weights(policy, past)
    try:
        scored = runner.add_column(chosen, "trainer", policy)
    finally:
        _swap_weights(policy, past)
    total = 0.0
    count = 0
    for trajectory in trajectories_of(scored):
        if not trajectory.is_remote:
            columns = trajectory.columns
            gaps = np.abs(columns["trainer"] - columns["sampler"])
            if "is_fresh" in columns:  # Still older weights drew the others.
                gaps = gaps[columns["is_fresh"]]
            total += gaps.sum(dtype=np.float64).item()
            count += len(gaps)
    total, count = map(sum, zip(*runner.world.all_gather_object((total, count)), strict=True))
    return total / count if count else None


def _choose_samples(groups: Sequence[Group], step: int, prompts: int, is_carried: bool) -> list[Group]:
    """Picks a few completions for checking the sampler's log-probs, from other batch positions at each step."""
    usable = filter_trajectories(groups, lambda trajectory: trajectory.stop != "nonfinite")
    chosen = []
    for offset in range(min(prompts, len(usable))):
        group = usable[(step * prompts + offset) % len(usable)]
        trajectories = list(group.trajectories)
        if is_carried:  # The longest ended last, so it has tokens of this step.
            trajectories.sort(key=lambda trajectory: -trajectory.num_loss_tokens)
        tokens = np.cumsum([trajectory.num_loss_tokens for trajectory in trajectories])
        needed = int(np.searchsorted(tokens, TOKENS_PER_PROMPT)) + 1
        chosen.append(group.with_trajectories(trajectories[:needed]))
    return chosen


def _swap_weights(policy: Model, past: Mapping[str, Tensor]) -> None:
    policy.backbone.drop_gathered()
    for name, weight in policy.trained_weights().items():
        swap_values(weight, past[name])
