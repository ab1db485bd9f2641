"""What it costs that a step's tokens were drawn over several steps, or by older weights."""

from collections.abc import Sequence

import numpy as np

from surefoot.groups import Group, loss_tokens_of, trajectories_of
from surefoot.parallel.world import World


def staleness(world: World, groups: Sequence[Group], step: int, lag: int) -> float | None:
    """Returns the mean age, in steps, of the weights that drew the groups' trained tokens."""
    tokens = loss_tokens_of(groups)
    if not tokens:
        return None
    total = 0
    for trajectory in trajectories_of(groups):
        if not trajectory.is_remote:
            ages = trajectory.columns.get("age", np.zeros(trajectory.num_loss_tokens))
            total += int(np.minimum(ages + lag, step - 1).sum())
    return sum(world.all_gather_object(total)) / tokens


def tokens_read_again(world: World, groups: Sequence[Group]) -> int:
    """Counts the tokens that new weights had to read before they could go on with the groups' replies."""
    count = 0
    for group in groups:
        later_steps = set()
        for trajectory in group.trajectories:
            ages = trajectory.columns.get("age", np.zeros(0))
            resumed_at = np.flatnonzero(np.diff(ages) < 0) + 1
            count += int(resumed_at.sum())
            later_steps.update(ages[resumed_at].tolist())
        count += len(later_steps) * len(group.prompt)
    return sum(world.all_gather_object(count))
