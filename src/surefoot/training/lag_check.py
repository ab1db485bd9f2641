"""With a lag, the trainer's weights are newer than those that sampled. This compares the engine with the older ones."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from surefoot.groups import Group, keep_completions
from surefoot.models.model import Model
from surefoot.parallel.shard import local
from surefoot.training.passes import Passes

PROMPTS = 4
TOKENS_PER_PROMPT = 32
"""Enough for a mean that a few roundings do not decide."""


def engine_gap(
    groups: Sequence[Group], step: int, policy: Model, past: Mapping[str, Tensor], passes: Passes
) -> float | None:
    """The mean log-prob gap between the sampler and the trainer with the `past` weights, on a few completions."""
    chosen = _few(groups, step, max(PROMPTS, passes.world.size))
    if not chosen:
        return None
    # Each worker exchanges its own shards, so no weights are gathered and no further copy is kept.
    _exchange(policy, past)
    try:
        logprobs = passes.column(chosen, policy)
    finally:
        _exchange(policy, past)
    gaps = []
    for (index, sibling), values in sorted(logprobs.items()):
        gaps.append(np.abs(values - chosen[index].completions[sibling].columns["sampler"]))
    return float(np.concatenate(gaps).mean())


def _few(groups: Sequence[Group], step: int, prompts: int) -> list[Group]:
    """Other places in the batch at each step, since each may have gone to another server."""
    usable = keep_completions(groups, lambda completion: completion.stop != "nonfinite")
    chosen = []
    for offset in range(min(prompts, len(usable))):
        group = usable[(step * prompts + offset) % len(usable)]
        tokens = np.cumsum([completion.actions for completion in group.completions])
        needed = int(np.searchsorted(tokens, TOKENS_PER_PROMPT)) + 1
        chosen.append(group.with_completions(group.completions[:needed]))
    return chosen


def _exchange(policy: Model, past: Mapping[str, Tensor]) -> None:
    policy.network.release()
    for name, weight in policy.trained_weights().items():
        present = local(weight).clone()
        local(weight).copy_(local(past[name]))
        local(past[name]).copy_(present)
