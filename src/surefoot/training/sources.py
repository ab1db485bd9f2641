"""Where each step's groups come from: a data set as it is, or its prompts with sampled and graded trajectories."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from surefoot import device
from surefoot.config import Config
from surefoot.data.stream import Stream
from surefoot.groups import Group, Trajectory, filter_trajectories, trajectories_of
from surefoot.learner.flop import PassCost
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.models.model import Model
from surefoot.parallel.exchange import Key
from surefoot.parallel.shard import local_tensor
from surefoot.reporting.metrics import rollout_metrics
from surefoot.reporting.sources import Labels
from surefoot.rollout.runner import RolloutRequest, RolloutRunner
from surefoot.training.lag_check import engine_gap


@dataclass
class StepData:
    groups: list[Group]
    """The groups to train on."""
    metrics: dict[str, Any]
    sampled: list[Group] = field(default_factory=list)
    """All that was sampled, dropped groups included."""


@dataclass
class StepSource:
    stream: Stream
    version: int = field(default=0, init=False)
    """A counter of the changes to the source's tensors."""

    def next_step(self, step: int) -> StepData:
        raise NotImplementedError

    def look_ahead(self, step: int) -> None:
        """Starts preparing the next training step's data in advance, once this step's samples have been accepted."""

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint must hold for this source of training data, besides its position."""
        return {}

    def wait_until_idle(self) -> None:
        """Waits until any background sampling has ended, so that the engine is free for an evaluation."""

    def close(self) -> None:
        """Abandons any sampling that was started in advance for later training steps."""


class DatasetSource(StepSource):
    def next_step(self, step: int) -> StepData:
        groups = list(self.stream.next_batch().values())
        trained_tokens = sum(trajectory.num_loss_tokens for trajectory in trajectories_of(groups))
        return StepData(groups, {"trained_tokens": trained_tokens})


@dataclass
class RolloutSource(StepSource):
    config: Config
    rollouts: RolloutRunner
    policy: Model
    labels: Labels

    def next_step(self, step: int) -> StepData:
        started = time.perf_counter()
        scored_before = self._reward_model_flop()
        settings = self.config.rollout
        sampled: list[Group] = []
        kept: list[Group] = []
        given: list[Group] = []
        for refill in range(1 + settings.refill):
            rows = self.stream.next_batch()
            if not refill:
                given = [row.given for row in list(rows.values())[self._num_sampled(rows) :] if row.given]
            groups = self._sample(self._request(rows, step))
            sampled += groups
            for group in self._trainable(groups):
                is_constant = len({trajectory.reward for trajectory in group.trajectories}) == 1
                if not (settings.drop_constant and is_constant):
                    kept.append(group)
            if len(kept) + len(given) >= self.config.batch.prompts:
                break
        kept = kept[: self.config.batch.prompts - len(given)]
        metrics = rollout_metrics(sampled, self.labels)
        metrics |= {"entropy": None, "logprob_gap": None}  # The update measures these, unless every group was dropped.
        metrics |= {"groups": len(kept), "max_tokens": self.config.max_tokens_at(step)}
        metrics["flop"] = self.cost.forward(sampled) + self._reward_model_flop() - scored_before
        metrics["seconds_rollout"] = time.perf_counter() - started
        return StepData(kept + given, metrics, sampled)

    @cached_property
    def cost(self) -> PassCost:
        return PassCost.of(self.policy)

    def _reward_model_flop(self) -> int:
        return sum(model.flop for model in self.rollouts.reward_models.values())

    def _num_sampled(self, rows: Mapping[int, Group]) -> int:
        """Returns how many of a step's rows are sampled. Distillation may take the given replies of the others."""
        if self.config.teacher:
            return max(1, round(self.config.distill.sampled * len(rows)))
        return len(rows)

    def _trainable(self, groups: list[Group]) -> list[Group]:
        if self.config.teacher:
            groups = [_with_neutral_rewards(group) for group in groups]
        return filter_trajectories(groups, lambda trajectory: trajectory.reward is not None)

    def _request(self, rows: Mapping[int, Group], step: int) -> RolloutRequest:
        prompts = {}
        for position, group in list(rows.items())[: self._num_sampled(rows)]:
            prompts[self.config.seed, step, position] = group
        settings = self.config.rollout
        return RolloutRequest(prompts, settings.samples, self.config.max_tokens_at(step), stop=tuple(settings.stop))

    def _sample(self, request: RolloutRequest) -> list[Group]:
        return self.rollouts.run(self.policy, request)


class _Prefetch(NamedTuple):
    request: RolloutRequest
    sampled: Future[dict[Key, Trajectory]]


@dataclass
class LaggedRolloutSource(RolloutSource):
    """Step s is sampled with the weights from `rollout.lag` steps before, while step s - 1 makes its update.

    Those weights are its whole state. What is sampled ahead can always be sampled again, with the same result.
    """

    runner: MicrobatchRunner
    steps: int

    def __post_init__(self) -> None:
        self.weights = self.policy.trained_weights()
        self.past_weights: list[dict[str, Tensor]] = []
        """The policy's weights from the last `rollout.lag` steps, oldest first."""
        for _ in range(self.config.rollout.lag):
            self.past_weights.append({name: weight.detach().clone() for name, weight in self.weights.items()})
        self.prefetch: _Prefetch | None = None
        self.serving = ExitStack()
        self.thread = ThreadPoolExecutor(1)

    def next_step(self, step: int) -> StepData:
        data = super().next_step(step)
        data.metrics["engine_gap"] = engine_gap(data.sampled, step, self.policy, self.past_weights[0], self.runner)
        return data

    def look_ahead(self, step: int) -> None:
        self.version += 1
        newest = self.past_weights.pop(0)
        for name, weight in self.weights.items():
            local_tensor(newest[name]).copy_(local_tensor(weight))
        self.past_weights.append(newest)
        if step < self.steps:
            self._start_prefetch(step + 1)

    def _start_prefetch(self, step: int) -> None:
        position = self.stream.position
        request = self.rollouts.reset_environments(self._request(self.stream.next_batch(), step))
        self.stream.position = position  # A checkpoint must not count these prompts as done.
        self.serving.enter_context(self.rollouts.engine.serving(self.policy, self.past_weights[0]))
        device.synchronize(self.policy.backbone.device)  # The thread must not read weights that are still on their way.
        self.prefetch = _Prefetch(request, self.thread.submit(self._sample_in_thread, request))

    def _sample_in_thread(self, request: RolloutRequest) -> dict[Key, Trajectory]:
        device.use_sampling_stream(self.policy.backbone.device)
        return self.rollouts.generate_and_grade(self.policy, request)

    def _sample(self, request: RolloutRequest) -> list[Group]:
        prefetch = self.prefetch
        if prefetch is None:
            return self.rollouts.run(self.policy, request, self.past_weights[0])
        self.wait_until_idle()
        self.prefetch = None
        return self.rollouts.gather_and_score(self.policy, prefetch.request, prefetch.sampled.result())

    def tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for index, weights in enumerate(self.past_weights):
            for name, weight in weights.items():
                tensors[f"policy/past{index}/{name}"] = weight
        return tensors

    def wait_until_idle(self) -> None:
        if self.prefetch:
            self.prefetch.sampled.result()
        self.serving.close()

    def close(self) -> None:
        self.rollouts.cancelled.set()
        self.thread.shutdown()
        self.rollouts.cancelled.clear()


def _with_neutral_rewards(group: Group) -> Group:
    """Gives a reward of 0 where no reward applies to a row, so that its completions still learn from the teacher."""
    if any(trajectory.reward is not None and not trajectory.failure for trajectory in group.trajectories):
        return group
    trajectories = []
    for trajectory in group.trajectories:
        if trajectory.num_loss_tokens and not trajectory.failure:
            trajectory = replace(trajectory, reward=0.0)
        trajectories.append(trajectory)
    return group.with_trajectories(trajectories)
