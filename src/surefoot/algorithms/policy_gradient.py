"""PPO, GRPO and their relatives: one algorithm, whose advantage, ratio, surrogate and average are separate settings."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.algorithms import losses
from surefoot.algorithms.advantages import discounted_sums, gae, relative_to_group, shaped_reward, whitened
from surefoot.algorithms.base import Algorithm, Loss, Term
from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.errors import InputError, first_line
from surefoot.groups import Completion, Group, completions_of, keep_completions

Plugin = Callable[..., Any]


class PolicyGradient(Algorithm):
    def __init__(self, config: Config, advantage: Plugin | None = None, token_loss: Plugin | None = None) -> None:
        super().__init__(config)
        self.own_advantage, self.own_loss = advantage, token_loss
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
        groups = keep_completions(groups, lambda completion: completion.reward is not None)
        groups = [self._with_advantages(group, self.config.max_tokens_at(step)) for group in groups]
        if self.config.rollout.mask_truncated:  # They have had their say in the group's baseline.
            groups = keep_completions(groups, lambda completion: completion.stop != "length")
        if self.config.advantage.whiten:
            columns = iter(whitened([completion.columns["advantage"] for completion in completions_of(groups)]))
            groups = [
                group.with_completions(each.with_columns(advantage=next(columns)) for each in group.completions)
                for group in groups
            ]
        return groups, {
            "completions": sum(1 for _ in completions_of(groups)),
            "signal": sum(map(_has_signal, completions_of(groups))),
        }

    def _with_advantages(self, group: Group, limit: int) -> Group:
        settings = self.config.advantage
        rewards = np.array([shaped_reward(each, self.config.shaping, limit) for each in group.completions])
        if self.own_advantage:
            outcomes = np.asarray(_call("advantage", self.own_advantage, rewards.shape, rewards), np.float64)
        else:
            outcomes = relative_to_group(rewards, settings)
        completions = []
        for completion, outcome in zip(group.completions, outcomes, strict=True):
            per_token, columns = np.zeros(completion.actions), completion.columns
            if self.kl_in_reward:
                per_token -= self.kl_weight * (columns["old"] - columns["reference"])
            per_token[-1] += outcome
            if self.has_critic:
                advantage = gae(per_token, columns["value"], settings.gamma, settings.lam)
                completions.append(completion.with_columns(advantage=advantage, target=advantage + columns["value"]))
            else:
                completions.append(completion.with_columns(advantage=discounted_sums(per_token, settings.gamma)))
        return group.with_completions(completions)

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        lengths = [completion.actions for completion in completions_of(groups)]
        limit = self.config.max_tokens_at(step)
        count = {"tokens": sum(lengths), "limit": len(lengths) * limit}.get(self.config.loss.average, len(lengths))
        # An advantage of 0 gives no gradient, unless another term is on. Such completions still count.
        needs_all = (
            (self.config.loss.kl and not self.kl_in_reward)
            or self.own_loss
            or self.config.loss.router
            or self.state.get("entropy_gate") is not None
            or self.entropy_weight
        )
        useful = groups if needs_all else keep_completions(groups, _has_signal)
        trains = bool(useful) and not (self.has_critic and step <= self.config.critic.warmup)
        terms = [Term("loss", "policy", useful or groups[:1], count, self._policy_loss, weight=float(trains))]
        return (
            [*terms, Term("value_loss", "critic", groups, sum(lengths), self._value_loss)] if self.has_critic else terms
        )

    def _policy_loss(self, batch: Batch, scores: Scores) -> Loss:
        settings, logprobs = self.config.loss, scores.values
        old, advantages = batch.columns.get("old", logprobs.detach()), batch.columns["advantage"]
        log_ratio = logprobs - old
        if settings.ratio == "sequence":
            log_ratio = (batch.sum_by_completion(log_ratio) / batch.lengths)[batch.owners]
        ratio = losses.ratio_of(log_ratio)
        if self.own_loss:
            offered = {
                "logprobs": logprobs,
                "old_logprobs": old,
                "ratio": ratio,
                "advantages": advantages,
                "entropy": scores.entropy,
            }
            wanted = {name: offered[name] for name in inspect.signature(self.own_loss).parameters if name in offered}
            loss = _call("loss", self.own_loss, logprobs.shape, **wanted)
        elif settings.surrogate == "cispo":
            loss = losses.cispo(ratio, advantages, logprobs, settings.clip_high)
        else:
            loss = losses.clipped(ratio, advantages, settings.clip_low, settings.clip_high)
        if self.importance != "none":
            gap = old - batch.columns["sampler"]
            gap = gap if self.importance == "token" else batch.sum_by_completion(gap)[batch.owners]
            loss = loss * losses.ratio_of(gap).clamp(max=settings.importance_cap)
        metrics = {"entropy": scores.entropy, "logprob_gap": (old - batch.columns["sampler"]).abs()}
        if "old" in batch.columns:
            metrics["update_kl"] = losses.k3(old, logprobs)
            metrics["clipped"] = ((ratio < 1 - settings.clip_low) | (ratio > 1 + settings.clip_high)).float()
        if settings.kl:
            metrics["kl"] = old - batch.columns["reference"]
            metrics["kl_completion"] = batch.sum_by_completion(metrics["kl"])
        if settings.kl and not self.kl_in_reward:
            loss = loss + self.kl_weight * losses.k3(logprobs, batch.columns["reference"])
        if self.entropy_weight:
            loss = loss - self.entropy_weight * scores.entropy
        return (loss / batch.lengths[batch.owners] if settings.average == "sequence_means" else loss).sum(), metrics

    def _value_loss(self, batch: Batch, scores: Scores) -> Loss:
        loss = losses.clipped_value(
            scores.values, batch.columns["value"], batch.columns["target"], self.config.critic.clip
        )
        return loss.sum(), {"value": scores.values}

    def has_gone_far_enough(self, metrics: Mapping[str, float]) -> bool:
        return metrics.get("update_kl", 0.0) > (self.config.loss.stop_kl or torch.inf)

    def observe(self, metrics: Mapping[str, float]) -> None:
        loss, entropy = self.config.loss, self.config.entropy
        if loss.kl_target and "kl_completion" in metrics:
            error = min(max(metrics["kl_completion"] / loss.kl_target - 1, -0.2), 0.2)
            self.state["kl_weight"] *= 1 + error * min(1.0, metrics["completions"] / loss.kl_horizon)
        if entropy.target and metrics.get("entropy") is not None:
            low = metrics["entropy"] < entropy.target
            moved = self.state["entropy_weight"] + (entropy.delta if low else -entropy.delta)
            self.state["entropy_weight"] = min(max(moved, entropy.min_weight), entropy.max_weight)
            self.state["entropy_gate"] = float(low)


def _has_signal(completion: Completion) -> bool:
    return bool(completion.columns["advantage"].any())


def _call(section: str, function: Plugin, shape: Sequence[int], *values: np.ndarray, **named: Tensor) -> Any:
    try:
        result = function(*values, **named)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{section}.function failed with {first_line(error)}") from None
    if (got := tuple(np.shape(result))) != tuple(shape):
        unit = "token" if section == "loss" else "reward"
        raise InputError(
            f"{section}.function returned shape {got}. It must give one number per {unit}: {tuple(shape)}."
        )
    return result
