"""Where each step's groups come from: a data set as it is, or its prompts with sampled and graded completions."""

import time
from dataclasses import dataclass, field
from typing import Any

from surefoot.config import Config
from surefoot.data.stream import Stream
from surefoot.groups import Group, completions_of, keep_completions
from surefoot.models.model import Model
from surefoot.reporting.metrics import rollout_metrics
from surefoot.training.rollouts import Rollouts


@dataclass
class Taken:
    groups: list[Group]
    """To train on."""
    metrics: dict[str, Any]
    sampled: list[Group] = field(default_factory=list)
    """All that was sampled, dropped groups included."""


@dataclass
class Source:
    stream: Stream

    def take(self, step: int) -> Taken:
        groups = list(self.stream.take().values())
        return Taken(groups, {"trained_tokens": sum(completion.actions for completion in completions_of(groups))})


@dataclass
class SampledSource(Source):
    config: Config
    rollouts: Rollouts
    policy: Model

    def take(self, step: int) -> Taken:
        started, settings, limit = time.perf_counter(), self.config.rollout, self.config.max_tokens_at(step)
        sampled: list[Group] = []
        kept: list[Group] = []
        for _ in range(1 + settings.refill):
            prompts = {(self.config.seed, step, position): group for position, group in self.stream.take().items()}
            groups = self.rollouts.run(self.policy, prompts, settings.samples, limit)
            sampled += groups
            graded = keep_completions(groups, lambda completion: completion.reward is not None)
            kept += [group for group in graded if not (settings.drop_constant and _is_constant(group))]
            if len(kept) >= self.config.batch.prompts:
                break
        kept = kept[: self.config.batch.prompts]
        # The update measures these two, unless every group was dropped.
        unmeasured = {"entropy": None, "logprob_gap": None}
        metrics = rollout_metrics(sampled) | unmeasured | {"groups": len(kept), "max_tokens": limit}
        return Taken(kept, metrics | {"seconds_rollout": time.perf_counter() - started}, sampled)


def _is_constant(group: Group) -> bool:
    return len({completion.reward for completion in group.completions}) == 1
