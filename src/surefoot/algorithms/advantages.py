"""From rewards to advantages, as free functions on arrays."""

import numpy as np

from surefoot.config.schema import Advantage, Shaping
from surefoot.groups import Completion


def shaped_reward(completion: Completion, settings: Shaping, limit: int) -> float:
    reward = (completion.reward or 0.0) - settings.baseline
    if settings.clip:
        reward = min(max(reward, -settings.clip), settings.clip)
    if settings.overlong:
        # Observations use up the limit too.
        ramp = settings.overlong * limit
        reward -= min(1.0, max(0.0, len(completion.tokens) - (limit - ramp)) / ramp)
    return reward - settings.unfinished * (completion.stop == "length")


def relative_to_group(rewards: np.ndarray, settings: Advantage) -> np.ndarray:
    if settings.baseline in ("none", "critic"):
        return rewards
    if np.ptp(rewards) == 0:
        return np.zeros_like(rewards)  # Exactly: eight times 0.35 does not average to 0.35.
    centred = rewards - rewards.mean()
    if settings.baseline == "others":
        centred *= len(rewards) / (len(rewards) - 1)
    return centred / (rewards.std(ddof=1) + 1e-6) if settings.scale == "std" else centred


def discounted_sums(terms: np.ndarray, factor: float) -> np.ndarray:
    """sums[t] = terms[t] + factor * sums[t + 1], by doubling the reach of each sum."""
    sums, reach = terms.astype(np.float64), 1
    while reach < len(sums):
        sums[:-reach] += factor**reach * sums[reach:]
        reach *= 2
    return sums


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    return discounted_sums(rewards + gamma * np.append(values[1:], 0.0) - values, gamma * lam)


def whitened(columns: list[np.ndarray]) -> list[np.ndarray]:
    flat = np.concatenate([*columns, np.zeros(0)])
    if len(flat) < 2 or np.ptp(flat) == 0:
        return [np.zeros_like(column) for column in columns]
    mean, deviation = flat.mean(), np.sqrt(flat.var(ddof=1) + 1e-8)
    return [(column - mean) / deviation for column in columns]
