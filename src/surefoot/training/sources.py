"""Where each step's groups come from: a data set as it is, or its prompts with sampled and graded completions."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surefoot.data.stream import Stream
from surefoot.groups import Group, completions_of, keep_completions
from surefoot.models.model import Model
from surefoot.parallel.shard import local
from surefoot.reporting.metrics import rollout_metrics
from surefoot.reporting.sources import file_labels
from surefoot.training.lag_check import engine_gap
from surefoot.training.rollouts import Order, Share
from surefoot.training.session import Session


@dataclass
class Taken:
    groups: list[Group]
    """To train on."""
    metrics: dict[str, Any]
    sampled: list[Group] = field(default_factory=list)
    """All that was sampled, dropped groups included."""


class Source:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def take(self, step: int) -> Taken:
        groups = list(self.stream.take().values())
        return Taken(groups, {"trained_tokens": sum(completion.actions for completion in completions_of(groups))})

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the stream's position."""
        return {}

    def settle(self) -> None:
        """Returns once the sampler is free for an evaluation."""

    def close(self) -> None:
        """Gives up any work for later steps."""


class SampledSource(Source):
    def __init__(self, stream: Stream, session: Session) -> None:
        super().__init__(stream)
        self.config = session.config
        self.rollouts = session.rollouts
        self.policy = session.policy
        self.labels = file_labels(group.example for data in session.inputs.train for group in data.groups)

    def take(self, step: int) -> Taken:
        started, settings = time.perf_counter(), self.config.rollout
        sampled: list[Group] = []
        kept: list[Group] = []
        for _ in range(1 + settings.refill):
            groups = self._sample(self._order(step))
            sampled += groups
            graded = keep_completions(groups, lambda completion: completion.reward is not None)
            kept += [group for group in graded if not (settings.drop_constant and _is_constant(group))]
            if len(kept) >= self.config.batch.prompts:
                break
        kept = kept[: self.config.batch.prompts]
        # The update measures these two, unless every group was dropped.
        unmeasured = {"entropy": None, "logprob_gap": None}
        metrics = rollout_metrics(sampled, self.labels) | unmeasured
        metrics |= {"groups": len(kept), "max_tokens": self.config.max_tokens_at(step)}
        return Taken(kept, metrics | {"seconds_rollout": time.perf_counter() - started}, sampled)

    def _order(self, step: int) -> Order:
        prompts = {(self.config.seed, step, position): group for position, group in self.stream.take().items()}
        return Order(prompts, self.config.rollout.samples, self.config.max_tokens_at(step))

    def _sample(self, order: Order) -> list[Group]:
        return self.rollouts.run(self.policy, order)


class LaggedSource(SampledSource):
    """Step s is sampled with the weights from `rollout.lag` steps before, while step s - 1 makes its update.

    Those weights are its whole state. What is sampled ahead can always be sampled again, with the same result.
    """

    def __init__(self, stream: Stream, session: Session) -> None:
        super().__init__(stream, session)
        self.steps = session.steps
        self.passes = session.passes
        self.weights = self.policy.trained_weights()
        copies = range(self.config.rollout.lag)
        self.past = [{name: weight.detach().clone() for name, weight in self.weights.items()} for _ in copies]
        """Oldest first."""
        self.ahead: tuple[Order, Future[Share]] | None = None
        self.serving, self.thread = ExitStack(), ThreadPoolExecutor(1)

    def take(self, step: int) -> Taken:
        taken = super().take(step)
        taken.metrics["engine_gap"] = engine_gap(taken.sampled, step, self.policy, self.past[0], self.passes)
        self.past.append(self.past.pop(0))
        for name, weight in self.weights.items():
            local(self.past[-1][name]).copy_(local(weight))
        if step < self.steps:
            position = self.stream.position
            order, self.stream.position = self.rollouts.open(self._order(step + 1)), position
            served = self.serving.enter_context(self.rollouts.sampler.serving(self.policy, self.past[0]))
            if served.network.device.type == "cuda":
                torch.cuda.synchronize()  # The thread's stream must not read weights that are still on their way.
            self.ahead = order, self.thread.submit(self._sample_aside, served, order)
        return taken

    def _sample_aside(self, served: Model, order: Order) -> Share:
        if (device := served.network.device).type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(device))
        return self.rollouts.sample(served, order)

    def _sample(self, order: Order) -> list[Group]:
        if self.ahead is None:
            return self.rollouts.run(self.policy, order, self.past[0])
        self.settle()
        (order, share), self.ahead = self.ahead, None
        return self.rollouts.collect(self.policy, order, share.result())

    def tensors(self) -> dict[str, Tensor]:
        return {f"policy/past{age}/{name}": each for age, past in enumerate(self.past) for name, each in past.items()}

    def settle(self) -> None:
        if self.ahead:
            self.ahead[1].result()
        self.serving.close()

    def close(self) -> None:
        self.rollouts.abandoned.set()
        self.thread.shutdown()
        self.rollouts.abandoned.clear()


def source_for(stream: Stream, session: Session) -> Source:
    if not session.config.online:
        return Source(stream)
    if session.config.rollout.lag:
        return LaggedSource(stream, session)
    return SampledSource(stream, session)


def _is_constant(group: Group) -> bool:
    return len({completion.reward for completion in group.completions}) == 1
