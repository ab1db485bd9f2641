"""Tells from a run's metrics that its updates are ruining the model. Each method shows that in its own way."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import Any

from surefoot.config import Config

RECENT = 5
"""The number of recent steps that are judged together. One odd batch among them is no divergence."""
WINDOW_TOKENS = 256
"""The fewest tokens in a mean loss. With fewer, it says more about the rows than about the model."""
NATS_PER_TOKEN = 3.0
"""A preferred reply that has lost this much is one that the model would never write."""
REWARD_STEPS = 8
FALLEN_STEPS = 3


class DivergenceDetector:
    """Detects divergence from the metrics alone, so that a resumed run can rebuild it from metrics.jsonl."""

    def __init__(self, config: Config, vocabulary: int, reply_tokens: float) -> None:
        self.config = config
        self.chance = math.log(vocabulary)
        self.reply_tokens = reply_tokens
        self.first: dict[str, float] = {}
        self.history: dict[str, deque[float]] = {}
        self.lowest_loss = math.inf
        self.window: list[tuple[float, int]] = []

    def observe(self, metrics: Mapping[str, Any]) -> str | None:
        """Takes one step's metrics, and returns the evidence if the run has diverged by then."""
        if metrics.get("skipped") == "nonfinite":
            return None
        for name in ("loss", "pretrain_loss", "value_loss", "chosen", "entropy", "reward", "teacher_kl"):
            if metrics.get(name) is not None:
                self.first.setdefault(name, metrics[name])
                self.history.setdefault(name, deque(maxlen=REWARD_STEPS + FALLEN_STEPS)).append(metrics[name])
        if self.config.online:
            found = self._policy_jumped(metrics) or self._critic_exploded() or self._reward_collapsed()
        elif self.config.algorithm == "sft" and not self.config.algorithm_class:
            found = self._worse_than_chance("loss") or self._loss_stays_high(metrics)
        else:
            found = self._loss_exploded("loss") or self._chosen_collapsed()
        return found or self._worse_than_chance("pretrain_loss") or self._loss_exploded("teacher_kl")

    def _recent(self, name: str) -> list[float]:
        return list(self.history.get(name, ()))[-RECENT:]

    def _risen_past(self, name: str, limit: float) -> str | None:
        recent = self._recent(name)
        first = self.first[name]
        again = sum(value > limit for value in recent) > 1 and fmean(recent) > first
        if recent[-1] > limit and (again or recent[-1] > first + 4 * (limit - first)):
            return f"its {name} has risen from {first:.3g} to {recent[-1]:.3g}"
        return None

    def _worse_than_chance(self, name: str) -> str | None:
        if name not in self.first:
            return None
        return self._risen_past(name, max(self.chance, self.first[name] + 2))

    def _loss_stays_high(self, metrics: Mapping[str, Any]) -> str | None:
        """Reports a training loss that stays far above its lowest value, as evidence that the run has diverged."""
        self.window.append((metrics["loss"], metrics.get("trained_tokens", 1)))
        losses, tokens = zip(*self.window, strict=True)
        if sum(tokens) >= WINDOW_TOKENS:
            self.lowest_loss = min(self.lowest_loss, fmean(losses, tokens))
            self.window = []
        recent = self._recent("loss")
        # In the order of their files, harder rows may simply come later.
        if self.config.batch.shuffle and len(recent) == RECENT and min(recent) > 2 * self.lowest_loss + 1:
            return f"its loss has risen from {self.lowest_loss:.3g} to {recent[-1]:.3g}, and stays there"
        return None

    def _loss_exploded(self, name: str) -> str | None:
        if name not in self.first:
            return None
        first = self.first[name]
        return self._risen_past(name, first + 2 * max(1, abs(first)))

    def _chosen_collapsed(self) -> str | None:
        """Reports a collapse of the chosen log-probs. DPO's loss can fall to 0 while both replies become impossible."""
        if self.config.algorithm != "dpo" or self.config.algorithm_class or "chosen" not in self.first:
            return None
        lost = (self.first["chosen"] - fmean(self._recent("chosen"))) / self.config.loss.beta
        if self.config.loss.preference == "dpo":
            lost /= self.reply_tokens
        if lost > NATS_PER_TOKEN:
            return f"the log-prob of the preferred replies has fallen by {lost:.3g} per token"
        return None

    def _policy_jumped(self, metrics: Mapping[str, Any]) -> str | None:
        if (metrics.get("update_kl") or 0.0) > 1:
            return f"one step's updates moved the policy by a KL of {metrics['update_kl']:.3g} per token"
        if metrics.get("entropy") is None or self.config.teacher:  # A student takes on its teacher's entropy.
            return None
        *before, now = self._recent("entropy")
        # A few prompts may all be easy ones.
        if before and metrics.get("groups", 0) >= 4 and now < min(0.2 * min(before), min(before) - 0.5):
            return f"its entropy fell from {before[-1]:.3g} to {now:.3g} in one step"
        return self._risen_past("entropy", self.first["entropy"] + 2)

    def _critic_exploded(self) -> str | None:
        if "value_loss" not in self.first:
            return None
        scale = 1 + max(map(abs, self.history.get("reward", [0.0]))) + abs(self.config.shaping.baseline)
        return self._risen_past("value_loss", 10 * (self.first["value_loss"] + scale**2))

    def _reward_collapsed(self) -> str | None:
        rewards = list(self.history.get("reward", ()))
        if len(rewards) < REWARD_STEPS + FALLEN_STEPS or not self.config.batch.shuffle:
            return None
        before = rewards[:REWARD_STEPS]
        usual = fmean(before)
        if max(rewards[REWARD_STEPS:]) < usual - max(4 * stdev(before), abs(usual) / 2):
            return f"its reward has fallen from {usual:.3g} to {rewards[-1]:.3g}, and stays there"
        return None


def divergence_advice(evidence: str, config: Config) -> str:
    if "value_loss" in evidence and config.critic.lr:
        rates = f"critic.lr={config.critic.lr:g}"
    elif config.optim.lr == "auto":
        return "The steps may be too large. Start again in another folder, with an optim.target_kl below `step_kl`."
    else:
        rates = f"optim.lr={config.optim.lr:g}"
    return (
        "The usual cause is too high a learning rate. Start again in another folder with a tenth of "
        f"{rates}, or with optim.warmup."
    )
