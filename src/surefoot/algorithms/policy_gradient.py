"""PPO, GRPO and their relatives: one algorithm, whose advantage, ratio, surrogate and average are separate settings."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.algorithms import losses
from surefoot.algorithms.advantages import (
    discounted_sums,
    gae,
    has_signal,
    relative_per_reward,
    relative_per_turn,
    relative_to_group,
    shaped_reward,
    whiten,
)
from surefoot.algorithms.base import Algorithm, Loss, Term
from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.device import is_out_of_memory
from surefoot.errors import InputError, first_line
from surefoot.groups import Group, Trajectory, filter_trajectories, loss_tokens_of, trajectories_of

Plugin = Callable[..., Any]
Outcomes = np.ndarray | list[np.ndarray]
"""A group's advantages: one for each trajectory, or one for each of its turns."""


class PolicyGradient(Algorithm):
    def __init__(self, config: Config, advantage: Plugin | None = None, token_loss: Plugin | None = None) -> None:
        super().__init__(config)
        self.advantage_function = advantage
        self.loss_function = token_loss
        self.has_critic = config.advantage.baseline == "critic"
        self.kl_in_reward = config.loss.kl > 0 and config.loss.kl_in == "reward"
        self.importance = config.importance
        # With one update per rollout, the old log-probs are the current ones and need no pass of their own.
        if config.batch.updates * config.batch.epochs > 1 or self.kl_in_reward:
            self.columns["old"] = "policy"
        if config.loss.kl:
            self.columns["reference"] = "reference"
        if self.has_critic:
            self.columns["value"] = "critic"
        if config.loss.kl_target:
            self.state["kl_weight"] = config.loss.kl
        if config.entropy.target:
            self.state |= {"entropy_weight": config.entropy.weight, "entropy_gate": 1.0}

    @property
    def kl_weight(self) -> float:
        return self.state.get("kl_weight", self.config.loss.kl)

    @property
    def entropy_weight(self) -> float:
        return self.state.get("entropy_weight", self.config.entropy.weight) * self.state.get("entropy_gate", 1.0)

    def advantages(self, groups: list[Group], step: int) -> tuple[list[Group], dict[str, float]]:
        groups = filter_trajectories(groups, lambda trajectory: trajectory.reward is not None)
        outcomes = [self._outcomes(group, group.max_tokens or self.config.max_tokens_at(step)) for group in groups]
        scale = self._step_std(groups, outcomes)
        groups = [
            group.with_trajectories(map(partial(self._with_token_advantages, scale), group.trajectories, own))
            for group, own in zip(groups, outcomes, strict=True)
        ]
        if self.config.rollout.mask_truncated is True:  # They have counted in the group's baseline.
            groups = filter_trajectories(groups, lambda trajectory: trajectory.stop != "length")
        return groups, {}

    def normalize(self, groups: list[Group]) -> tuple[list[Group], dict[str, float]]:
        if self.config.advantage.whiten:
            groups = whiten(groups)
        trajectories = list(trajectories_of(groups))
        return groups, {"completions": len(trajectories), "signal": sum(map(has_signal, trajectories))}

    def _step_std(self, groups: Sequence[Group], outcomes: Sequence[Outcomes]) -> float:
        values = [trajectory.reward or 0.0 for trajectory in trajectories_of(groups)]
        if self.config.advantage.step_std == "none" or len(values) < 2:
            return 1.0
        if self.config.advantage.step_std == "advantages":
            values = np.hstack([outcome for own in outcomes for outcome in own]).tolist()
        return float(np.std(values, ddof=1)) + 1e-4  # As in TRL, whose setting this is.

    def _outcomes(self, group: Group, limit: int) -> Outcomes:
        rewards = np.array([shaped_reward(trajectory, self.config.shaping, limit) for trajectory in group.trajectories])
        has_failed = [trajectory.failure is not None for trajectory in group.trajectories]
        rewards[has_failed] = rewards.min()  # Or crashing early would escape a length penalty.
        if self.config.advantage.turn_discount is not None and self.config.environment:
            return relative_per_turn(group.trajectories, rewards, self.config.advantage)
        if self.advantage_function:
            outcomes = np.asarray(_call("advantage", self.advantage_function, rewards.shape, rewards), np.float64)
        elif self.config.advantage.per_reward:
            weights = [reward.weight for reward in self.config.rewards]
            outcomes = relative_per_reward(group.trajectories, rewards, weights, self.config.advantage)
        else:
            outcomes = relative_to_group(rewards, self.config.advantage)
        return outcomes

    def _with_token_advantages(self, scale: float, trajectory: Trajectory, outcome: np.ndarray) -> Trajectory:
        if trajectory.is_remote:
            return trajectory
        settings = self.config.advantage
        columns = trajectory.columns
        token_rewards = np.zeros(trajectory.num_loss_tokens)
        if self.kl_in_reward:
            token_rewards -= self.kl_weight * (columns["old"] - columns["reference"])
        if np.size(outcome) > 1:
            by_turn = np.repeat(outcome / scale, [turn.num_tokens for turn in trajectory.turn_rewards])
            return trajectory.with_columns(advantage=by_turn + discounted_sums(token_rewards, settings.gamma))
        token_rewards[-1] += outcome.item() / scale
        if not self.has_critic:
            return trajectory.with_columns(advantage=discounted_sums(token_rewards, settings.gamma))
        advantage = gae(token_rewards, columns["value"], settings.gamma, settings.lam)
        return trajectory.with_columns(advantage=advantage, target=advantage + columns["value"])

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        settings = self.config.loss
        # An advantage of 0 gives no gradient, unless another part of the loss is on. Such trajectories still count.
        trained_groups = groups
        if self.config.rollout.mask_truncated == "counted":
            trained_groups = filter_trajectories(groups, lambda trajectory: trajectory.stop != "length")
        if not self._has_loss_without_advantage():
            trained_groups = filter_trajectories(trained_groups, has_signal)
        weight = float(bool(trained_groups) and not self._is_warming_up(step))
        per_token = settings.ratio == "token" and self.importance != "sequence" and not settings.kl
        measured_groups = trained_groups or groups[:1]
        count = self._count(groups, step)
        terms = [Term("loss", "policy", measured_groups, count, self._policy_loss, weight, per_token=per_token)]
        if self.has_critic:
            terms.append(Term("value_loss", "critic", groups, loss_tokens_of(groups), self._value_loss, per_token=True))
        return terms

    def _count(self, groups: Sequence[Group], step: int) -> int:
        """Returns what the summed policy loss is divided by under `loss.average`: tokens, their limit, or replies."""
        lengths = [trajectory.num_loss_tokens for trajectory in trajectories_of(groups)]
        counts = {"tokens": sum(lengths), "limit": len(lengths) * self.config.max_tokens_at(step)}
        return counts.get(self.config.loss.average, len(lengths))

    def _is_warming_up(self, step: int) -> bool:
        return self.has_critic and step <= self.config.critic.warmup

    def _has_loss_without_advantage(self) -> bool:
        kl_in_loss = self.config.loss.kl > 0 and not self.kl_in_reward
        has_entropy_bonus = "entropy_gate" in self.state or self.entropy_weight > 0
        return bool(kl_in_loss or has_entropy_bonus or self.loss_function or self.config.loss.router)

    def _policy_loss(self, batch: Batch, scores: Scores) -> Loss:
        """Returns the summed policy loss with its importance weights, KL penalty and entropy bonus, and its metrics."""
        settings = self.config.loss
        logprobs = scores.values
        old = batch.columns.get("old", logprobs.detach())
        log_ratio = logprobs - old
        if settings.ratio == "sequence":
            log_ratio = (batch.sum_by_completion(log_ratio) / batch.lengths)[batch.segment_ids]
        ratio = losses.ratio_of(log_ratio)
        loss = self._surrogate(batch, scores, old, ratio)
        sampler_gap = old - batch.columns["sampler"]
        metrics = {"entropy": scores.entropy, "logprob_gap": sampler_gap.abs()}
        if self.importance != "none":
            log_weight = sampler_gap
            if self.importance == "sequence":
                log_weight = batch.sum_by_completion(sampler_gap)[batch.segment_ids]
            weights = losses.ratio_of(log_weight)
            if settings.importance_band:
                low, high = settings.importance_band
                is_masked = (weights < low) | (weights > high)
                metrics["masked"] = is_masked.float()
                loss = loss * weights * ~is_masked
            else:
                loss = loss * weights.clamp(max=settings.importance_cap)
        if "old" in batch.columns:
            metrics["update_kl"] = losses.k3(old, logprobs)
        if "old" in batch.columns and settings.surrogate != "dppo":
            metrics["clipped"] = ((ratio < 1 - settings.clip_low) | (ratio > 1 + settings.clip_high)).float()
        if settings.kl:
            metrics["kl"] = old - batch.columns["reference"]
            metrics["kl_completion"] = batch.sum_by_completion(metrics["kl"])
        if settings.kl and not self.kl_in_reward:
            kl = losses.k3(logprobs, batch.columns["reference"])
            if settings.kl_by_ratio:
                kl = kl * losses.ratio_of(logprobs - old)
            loss = loss + self.kl_weight * kl
        if self.entropy_weight:
            loss = loss - self.entropy_weight * scores.entropy
        return self._summed(batch, loss), metrics

    def _summed(self, batch: Batch, loss: Tensor) -> Tensor:
        if self.config.loss.average == "sequence_means":
            loss = loss / batch.lengths[batch.segment_ids]
        return loss.sum()

    def _surrogate(self, batch: Batch, scores: Scores, old: Tensor, ratio: Tensor) -> Tensor:
        settings = self.config.loss
        advantages = batch.columns["advantage"]
        if self.loss_function:
            offered = {
                "logprobs": scores.values,
                "old_logprobs": old,
                "ratio": ratio,
                "advantages": advantages,
                "entropy": scores.entropy,
            }
            parameters = inspect.signature(self.loss_function).parameters
            wanted = {name: offered[name] for name in parameters if name in offered}
            return _call("loss", self.loss_function, ratio.shape, **wanted)
        if settings.surrogate == "cispo":
            return losses.cispo(ratio, advantages, scores.values, settings.clip_high)
        if settings.surrogate == "dppo":
            moved = scores.values.detach().exp() - batch.columns["sampler"].exp()
            return losses.dppo(ratio, advantages, moved, settings.clip_low, settings.clip_high)
        return losses.clipped(ratio, advantages, settings.clip_low, settings.clip_high)

    def _value_loss(self, batch: Batch, scores: Scores) -> Loss:
        loss = losses.clipped_value(
            scores.values, batch.columns["value"], batch.columns["target"], self.config.critic.clip
        )
        return loss.sum(), {"value": scores.values}

    def should_stop_updates(self, metrics: Mapping[str, float]) -> bool:
        return metrics.get("update_kl", 0.0) > (self.config.loss.stop_kl or torch.inf)

    def observe(self, metrics: Mapping[str, float]) -> None:
        loss = self.config.loss
        entropy = self.config.entropy
        if loss.kl_target and "kl_completion" in metrics:
            error = min(max(metrics["kl_completion"] / loss.kl_target - 1, -0.2), 0.2)
            self.state["kl_weight"] *= 1 + error * min(1.0, metrics["completions"] / loss.kl_horizon)
        if entropy.target and metrics.get("entropy") is not None:
            low = metrics["entropy"] < entropy.target
            moved = self.state["entropy_weight"] + (entropy.delta if low else -entropy.delta)
            self.state["entropy_weight"] = min(max(moved, entropy.min_weight), entropy.max_weight)
            self.state["entropy_gate"] = float(low)


def _call(section: str, function: Plugin, shape: Sequence[int], *values: np.ndarray, **named: Tensor) -> Any:
    try:
        result = function(*values, **named)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{section}.function failed with {first_line(error)}") from None
    if (got := tuple(np.shape(result))) != tuple(shape):
        unit = "token" if section == "loss" else "reward"
        raise InputError(
            f"{section}.function returned shape {got}. It must give one number per {unit}: {tuple(shape)}."
        )
    return result
