"""Samples and grades trajectories. Each worker does its share, and each group ends up with one owner."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from torch import Tensor

from surefoot.data.template import Template
from surefoot.errors import Overflow, log
from surefoot.groups import Group, Key, Score, Trajectory, trajectories_of
from surefoot.models.model import Model
from surefoot.models.overflow import explain_overflow
from surefoot.ops.draw import derive_seed
from surefoot.parallel import exchange
from surefoot.parallel.world import World
from surefoot.rewards import FailureLog, Sample, failure_of, with_rewards
from surefoot.rewards.graders import Graders
from surefoot.rollout.agents.runner import AgentLoop, AgentPool
from surefoot.rollout.agents.tree import with_shared_prompts
from surefoot.rollout.environment_pool import EnvironmentPool
from surefoot.rollout.reward_model import RewardModel
from surefoot.rollout.turns import TurnLoop, sample_of
from surefoot.sampling.base import Engine, SamplingParams, run_to_completion


@dataclass(frozen=True)
class RolloutRequest:
    prompts: Mapping[Any, Group]
    """The prompts to sample, each under the key that its seeds are derived from."""
    samples: int
    max_tokens: int
    greedy: bool = False
    stop: tuple[str, ...] = ()
    counts_all: bool = False
    """Whether even a failure that can teach nothing gets a reward, as it must for a score."""
    may_give_up: bool = True
    """Whether a reward that fails on every sample ends the job."""


@dataclass
class RolloutRunner:
    world: World
    engine: Engine
    template: Template
    context: int | None
    graders: Graders
    reward_models: Mapping[str, RewardModel]
    reward_weights: Mapping[str, float]
    environments: EnvironmentPool | None = None
    agent: AgentPool | None = None
    failures: FailureLog = field(default_factory=FailureLog)
    overflow_reported: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, model: Model, request: RolloutRequest, weights: Mapping[str, Tensor] | None = None) -> list[Group]:
        """Samples and grades a group for each prompt. `weights` replace the model's own of the same names."""
        request = self.reset_environments(request)
        with self.engine.serving(model, weights):
            sampled = self.generate_and_grade(model, request)
        return self.gather_and_score(model, request, sampled)

    def reset_environments(self, request: RolloutRequest) -> RolloutRequest:
        if self.environments is None:
            return request
        return replace(request, prompts=self.environments.reset(request.prompts, self.world))

    def generate_and_grade(self, model: Model, request: RolloutRequest) -> dict[Key, Trajectory]:
        """Samples this worker's share of rollouts and grades them. It has no collectives, so a thread may run it."""
        return run_to_completion(self._run_episodes(model, request))

    async def _run_episodes(self, model: Model, request: RolloutRequest) -> dict[Key, Trajectory]:
        """Runs this worker's episodes concurrently, so that none waits for another."""
        episodes = self.own_episodes(model, request)
        async with self.episode_loop() as loop:
            trajectories = await asyncio.gather(*[loop.run(group, params) for group, params in episodes.values()])
        return dict(zip(episodes, trajectories, strict=True))

    def own_episodes(self, model: Model, request: RolloutRequest) -> dict[Key, tuple[Group, SamplingParams]]:
        """Returns the prompt and the sampling parameters of each episode that this worker plays."""
        params = SamplingParams(0, request.max_tokens, model.temperature, model.top_k, model.top_p, request.stop)
        if request.greedy:
            params = replace(params, temperature=0.0, top_k=0, top_p=1.0)
        prompts = list(request.prompts.items())
        episodes = {}
        for number in self.world.local_range(len(prompts) * request.samples):
            index, sibling = divmod(number, request.samples)
            label, group = prompts[index]
            episodes[index, sibling] = (group, replace(params, seed=derive_seed(label, sibling), group=index))
        return episodes

    def episode_loop(self) -> AbstractAsyncContextManager[TurnLoop | AgentLoop]:
        if self.agent:
            return self.agent.loop(self.engine, self.graders, self.cancelled)
        turns = TurnLoop(self.engine, self.template, self.context, self.graders, self.environments, self.cancelled)
        return nullcontext(turns)

    def gather_and_score(self, model: Model, request: RolloutRequest, sampled: Mapping[Key, Trajectory]) -> list[Group]:
        """Gathers each prompt's rollouts on one worker, and adds group and model rewards. Others get no tokens."""
        groups = exchange.assemble_groups(self.world, list(request.prompts.values()), request.samples, sampled)
        if self.agent:
            groups = with_shared_prompts(self.world, groups)
        if self.graders.per_group:
            groups = self._grade_groups(groups)
        for name, reward_model in self.reward_models.items():
            groups = _with_scores(groups, {key: {name: score} for key, score in reward_model.score(groups).items()})
        groups = exchange.share_stubs(self.world, groups)
        groups = with_rewards(groups, self.reward_weights, request.counts_all)
        self._report_overflow(model, groups)
        self.failures.record((trajectory.scores for trajectory in trajectories_of(groups)), request.may_give_up)
        return groups

    def _grade_groups(self, groups: Sequence[Group]) -> list[Group]:
        """Adds the scores of per-group rewards, leaving out trajectories that have already failed."""
        keys = []
        samples = []
        for index, group in enumerate(groups):
            own = []
            for sibling, trajectory in enumerate(group.trajectories):
                if trajectory.stop != "nonfinite" and not failure_of(trajectory.scores, self.reward_weights):
                    keys.append((index, sibling))
                    own.append(self._sample_of(group, trajectory))
            samples.append(own)
        scores = chain.from_iterable(self.graders.grade_groups(samples))
        return _with_scores(groups, dict(zip(keys, scores, strict=True)))

    def _sample_of(self, group: Group, trajectory: Trajectory) -> Sample:
        """Returns the input of a per-group reward. None of those is offered the length limit."""
        if self.agent:
            return Sample.of(group.example, trajectory, max_tokens=None)
        return sample_of(self.template, group, trajectory, max_tokens=None)

    def _report_overflow(self, model: Model, groups: Sequence[Group]) -> None:
        broken = []
        for group in groups:
            for sibling, trajectory in enumerate(group.trajectories):
                if trajectory.stop == "nonfinite":
                    broken.append((sibling, group.with_trajectories([trajectory])))
        all_broken = len(broken) == sum(len(group.trajectories) for group in groups)
        if not broken or (self.overflow_reported and not all_broken):
            return
        self.overflow_reported = True
        sibling, group = broken[0]
        (group,) = exchange.replicate(self.world, [group])
        overflow = (
            f"sample {sibling + 1} of {group.example.where} got logits that are not finite after "
            f"{group.trajectories[0].num_tokens} tokens. {explain_overflow(model, group, feeds_last_token=True)}"
        )
        if all_broken:
            raise Overflow(f"No completion could be sampled: {overflow}")
        log.warning(f"Set aside, as any like it will be (metric `nonfinite`): {overflow}")


def _with_scores(groups: Sequence[Group], scores: Mapping[Key, Mapping[str, Score]]) -> list[Group]:
    scored = []
    for index, group in enumerate(groups):
        trajectories = []
        for sibling, trajectory in enumerate(group.trajectories):
            trajectories.append(replace(trajectory, scores={**trajectory.scores, **scores.get((index, sibling), {})}))
        scored.append(group.with_trajectories(trajectories))
    return scored
