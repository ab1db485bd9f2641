"""`rollout.lag`: samples the next step in a thread, with older weights, during the update."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from surefoot import device
from surefoot.groups import Group, Key, Trajectory
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.parallel.shard import local_tensor
from surefoot.rollout.runner import RolloutRequest
from surefoot.training.lag_check import engine_gap
from surefoot.training.sources import RolloutSource, StepData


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
        super().__post_init__()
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
        past = self.past_weights[0]
        data.metrics["engine_gap"] = engine_gap(data.sampled, step, self.policy, past, self.runner, bool(self.carrier))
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
        with self._counting_passes():
            return self.rollouts.generate_and_grade(self.policy, request)

    def _sample(self, request: RolloutRequest) -> list[Group]:
        prefetch = self.prefetch
        if prefetch is None:
            with self._counting_passes():
                return self.rollouts.run(self.policy, request, self.past_weights[0])
        self.wait_until_idle()
        self.prefetch = None
        return self.rollouts.gather_and_score(self.policy, prefetch.request, prefetch.sampled.result())

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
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
        super().close()
