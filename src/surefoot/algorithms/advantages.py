"""Functions on arrays that turn rewards into advantages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat

import numpy as np

from surefoot.config.sections import Advantage, Shaping
from surefoot.groups import ColumnStats, Group, Trajectory, map_trajectories, trajectories_of


def shaped_reward(trajectory: Trajectory, settings: Shaping, limit: int) -> float:
    reward = (trajectory.reward or 0.0) - settings.baseline
    if settings.clip:
        reward = min(max(reward, -settings.clip), settings.clip)
    if settings.overlong:
        # Observations use up the limit too, except for an agent, whose limit is that of each call.
        length = max(trajectory.call_lengths or [leaf.length for leaf in trajectory.leaves])
        ramp = settings.overlong * limit
        reward -= min(1.0, max(0.0, length - (limit - ramp)) / ramp)
    if trajectory.stop == "length":
        reward -= settings.unfinished
    return reward


def relative_to_group(rewards: np.ndarray, settings: Advantage) -> np.ndarray:
    if settings.baseline in ("none", "critic"):
        return rewards
    if np.ptp(rewards) == 0:
        return np.zeros_like(rewards)  # Exactly: eight times 0.35 does not average to 0.35.
    centred = rewards - rewards.mean()
    if settings.baseline == "others":
        centred *= len(rewards) / (len(rewards) - 1)
    if settings.scale == "std":
        return centred / (rewards.std(ddof=1) + 1e-6)
    return centred


def relative_per_reward(
    trajectories: Sequence[Trajectory], shaped: np.ndarray, weights: Sequence[float], settings: Advantage
) -> np.ndarray:
    """Computes GDPO's advantages, with each reward normalised in its group. Shaping counts as one more reward.

    `weights` belong to the first scores. An environment's or an agent's score follows them, with a weight of 1.
    """
    penalties = shaped - [trajectory.reward or 0.0 for trajectory in trajectories]
    penalties[[trajectory.failure is not None for trajectory in trajectories]] = penalties.min()
    outcomes = relative_to_group(penalties.round(12), settings)
    for name, weight in zip(trajectories[0].scores, chain(weights, repeat(1.0)), strict=False):
        values = np.array([trajectory.reward_values.get(name) for trajectory in trajectories], np.float64)
        applies = ~np.isnan(values)
        if applies.any():
            outcomes[applies] += weight * relative_to_group(values[applies], settings)
    return outcomes


def relative_per_turn(trajectories: Sequence[Trajectory], shaped: np.ndarray, settings: Advantage) -> list[np.ndarray]:
    """Returns the advantage of each turn of each episode: its return, relative to all turns of the group.

    What the environment did not give for a turn, such as other rewards and penalties, belongs to the last one.
    """
    assert settings.turn_discount is not None
    returns = []
    for trajectory, total in zip(trajectories, shaped, strict=True):
        rewards = np.array([turn.reward for turn in trajectory.turn_rewards] or [0.0])  # [turns]
        rewards[-1] += round(total - rewards.sum(), 12)
        returns.append(discounted_sums(rewards, settings.turn_discount))
    ends = np.cumsum([len(own) for own in returns])
    if all(np.array_equal(own, returns[0]) for own in returns) and settings.baseline != "none":
        return [np.zeros_like(own) for own in returns]  # Only their places would set these turns apart.
    return np.split(relative_to_group(np.concatenate(returns), settings), ends[:-1])


def discounted_sums(terms: np.ndarray, factor: float) -> np.ndarray:
    """Returns sums[t] = terms[t] + factor * sums[t + 1], in a logarithmic number of vector steps."""
    sums = terms.astype(np.float64)
    reach = 1
    while reach < len(sums):
        sums[:-reach] += factor**reach * sums[reach:]
        reach *= 2
    return sums


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    return discounted_sums(rewards + gamma * np.append(values[1:], 0.0) - values, gamma * lam)


def whiten(groups: Sequence[Group]) -> list[Group]:
    """Brings the per-token advantages of all trajectories, wherever they are held, to mean 0 and variance 1."""
    summaries = [trajectory.summary for trajectory in trajectories_of(groups)]
    if not summaries:
        return list(groups)
    counts = np.array([summary.num_loss_tokens for summary in summaries])
    means, variances, lows, highs = np.array([summary.advantage for summary in summaries]).T
    mean = float(np.average(means, weights=counts))
    scale = 0.0  # Equal advantages become exactly 0.
    if lows.min() < highs.max():
        variance = (counts * (variances + (means - mean) ** 2)).sum() / (counts.sum() - 1)
        scale = 1 / math.sqrt(variance + 1e-8)

    def whitened(trajectory: Trajectory) -> Trajectory:
        if trajectory.stub_summary is None:
            return trajectory.with_columns(advantage=(trajectory.columns["advantage"] - mean) * scale)
        old = trajectory.stub_summary.advantage
        assert old
        stats = ColumnStats(
            (old.mean - mean) * scale, old.variance * scale**2, (old.low - mean) * scale, (old.high - mean) * scale
        )
        return replace(trajectory, stub_summary=trajectory.stub_summary._replace(advantage=stats))

    return map_trajectories(groups, whitened)


def has_signal(trajectory: Trajectory) -> bool:
    """Whether any of the trajectory's advantages is not 0."""
    stats = trajectory.summary.advantage
    return stats is not None and (stats.low != 0 or stats.high != 0)
