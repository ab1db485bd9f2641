"""Where each step's groups come from: a data set as it is, or its prompts with sampled and graded trajectories."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from torch import Tensor

from surefoot.config import Config
from surefoot.data.stream import Stream
from surefoot.errors import InputError
from surefoot.groups import Group, filter_trajectories, loss_tokens_of
from surefoot.learner.flop import PassCost
from surefoot.models.model import Model
from surefoot.reporting.metrics import rollout_metrics
from surefoot.reporting.sources import Labels
from surefoot.rollout.carried_replies import Label, Replies, as_tensors, from_tensors
from surefoot.rollout.carry import CarryingRunner
from surefoot.rollout.runner import RolloutRequest, RolloutRunner
from surefoot.training.staleness import staleness, tokens_read_again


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

    def end_step(self) -> None:
        """Makes the step's changes part of what a checkpoint holds."""

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint must hold for this source of training data, besides its position."""
        return {}

    def restore(self, unfinished: Mapping[str, Tensor]) -> None:
        """Takes up the unfinished groups that a checkpoint holds, once the stream is at the checkpoint's position."""

    def wait_until_idle(self) -> None:
        """Waits until any background sampling has ended, so that the engine is free for an evaluation."""

    def close(self) -> None:
        """Abandons any sampling that was started in advance for later training steps."""


class DatasetSource(StepSource):
    def next_step(self, step: int) -> StepData:
        groups = list(self.stream.next_batch().values())
        return StepData(groups, {"trained_tokens": loss_tokens_of(groups)})


@dataclass
class RolloutSource(StepSource):
    config: Config
    rollouts: RolloutRunner
    policy: Model
    labels: Labels

    def __post_init__(self) -> None:
        self.carrier = self.rollouts if isinstance(self.rollouts, CarryingRunner) else None
        self.carried: Replies = {}
        """The unfinished groups' replies as the last whole step left them. Sampling may have gone on since."""
        self.carried_now: Replies = {}
        self.decode_passes = 0
        """The engine's passes for the current step."""

    def next_step(self, step: int) -> StepData:
        started = time.perf_counter()
        scored_before = self._reward_model_flop()
        settings = self.config.rollout
        sampled: list[Group] = []
        kept: list[Group] = []
        given: list[Group] = []
        begun = 0
        for refill in range(1 + settings.refill):
            rows = self.stream.next_batch()
            if not refill:
                given = [row.given for row in list(rows.values())[self._num_sampled(rows) :] if row.given]
            request = self._request(rows, step)
            groups = self._sample(request)
            begun += len(request.prompts)
            sampled += groups
            for group in self._trainable(groups):
                is_constant = len({trajectory.reward for trajectory in group.trajectories}) == 1
                if not (settings.drop_constant and is_constant):
                    kept.append(group)
            dropped = len(sampled) - len(kept)
            if begun - dropped + len(given) >= self.config.batch.prompts:
                break
        if self.carrier:
            self.carried_now = self.carrier.replies()
        else:
            kept = kept[: self.config.batch.prompts - len(given)]
        metrics = rollout_metrics(sampled, self.labels)
        metrics |= {"entropy": None, "logprob_gap": None}  # The update measures these, unless every group was dropped.
        metrics |= {"groups": len(kept), "max_tokens": self.config.max_tokens_at(step)}
        metrics["flop"] = self.cost.forward(sampled) + self._reward_model_flop() - scored_before
        metrics["decode_passes"] = max(self.rollouts.world.all_gather_object(self.decode_passes)) or None
        self.decode_passes = 0
        if self.config.is_off_policy:
            metrics["staleness"] = staleness(self.rollouts.world, kept, step, settings.lag)
        if self.carrier:
            metrics["flop"] += self.cost.per_token * tokens_read_again(self.rollouts.world, sampled)
            metrics["unfinished"] = len(self.carrier.unfinished)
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
            prompts[Label(self.config.seed, step, position)] = group
        return self._request_for(prompts, step)

    def _request_for(self, prompts: Mapping[Label, Group], step: int) -> RolloutRequest:
        settings = self.config.rollout
        return RolloutRequest(prompts, settings.samples, self.config.max_tokens_at(step), stop=tuple(settings.stop))

    def _sample(self, request: RolloutRequest) -> list[Group]:
        with self._counting_passes():
            return self.rollouts.run(self.policy, request)

    @contextmanager
    def _counting_passes(self) -> Iterator[None]:
        before = self.rollouts.engine.decode_passes
        yield
        self.decode_passes += self.rollouts.engine.decode_passes - before

    def end_step(self) -> None:
        if self.carrier:
            self.carried = self.carried_now
            self.version += 1

    def tensors(self) -> dict[str, Tensor]:
        return as_tensors(self.carried, self.rollouts.world.rank)

    def restore(self, unfinished: Mapping[str, Tensor]) -> None:
        replies = from_tensors(unfinished, self.config.seed)
        # A branch with other data, or a replay, has set the position back.
        labels = sorted({label for label, _ in replies if label.position < self.stream.position})
        if not labels:
            return
        if not self.carrier:
            raise InputError(
                f"The checkpoint has {len(labels)} unfinished groups, which need rollout.carry. To end them in the "
                f"next step and carry no others, set rollout.carry={self.config.longest_completion}."
            )
        for step, own in groupby(labels, lambda label: label.step):
            request = self._request_for({label: self.stream.at(label.position) for label in own}, step)
            self.carrier.add(self.policy, self.rollouts.reset_environments(request), replies)
        self.carried = self.carrier.replies()

    def close(self) -> None:
        if self.carrier:
            self.carrier.close()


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
