"""`rollout.carry`: a step gives the groups that have ended, and keeps the others' episodes alive for the next."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

from surefoot.errors import log
from surefoot.groups import Group, Key, Trajectory, map_trajectories
from surefoot.models.model import Model
from surefoot.ops.draw import derive_seed
from surefoot.processes.sessions import SessionPool
from surefoot.rollout.agents.runner import AgentLoop
from surefoot.rollout.carried_episode import CarriedEpisode, Play
from surefoot.rollout.carried_replies import Label, Replies
from surefoot.rollout.runner import RolloutRequest, RolloutRunner
from surefoot.rollout.turns import TurnLoop
from surefoot.sampling.base import Engine, EventLoop, SamplingParams

AGENTS_QUIET_SECONDS = 1.0
"""How long an agent whose call is paused may take to make another call in the same step."""


@dataclass(kw_only=True)
class CarryingRunner(RolloutRunner):
    """Its requests' prompts are labelled by seed, step and position. Lengths alone decide when a group ends."""

    carry: int
    unfinished: dict[Label, Group] = field(default_factory=dict)
    """The prompts that have been begun and not yet given to a step, oldest first. All workers have the same."""
    episodes: dict[tuple[Label, int], CarriedEpisode] = field(default_factory=dict)
    """This worker's episodes of those prompts, by label and sibling."""

    def __post_init__(self) -> None:
        self._event_loop = EventLoop()
        self._has_warned = False
        self._open = AsyncExitStack()
        self._episode_loop: TurnLoop | AgentLoop | None = None

    def add(self, model: Model, request: RolloutRequest, recorded: Replies) -> None:
        """Takes in a request's prompts, with any replies that they have already drawn."""
        for label, group in request.prompts.items():
            self.unfinished[label] = replace(group, max_tokens=request.max_tokens)
        labels = list(request.prompts)
        # A reply that was drawn under other settings has other columns, and is not played back.
        settings = derive_seed(
            model.temperature, model.top_k, model.top_p, model.replays_experts, request.stop, type(self.engine).__name__
        )
        for (index, sibling), (group, params) in self.own_episodes(model, request).items():
            label = labels[index]
            play = self._play(group, replace(params, group=label.position))
            replies = recorded.get((label, sibling), {})
            self.episodes[label, sibling] = CarriedEpisode(self.engine, play, settings, replies)

    def _play(self, group: Group, params: SamplingParams) -> Play:
        async def play(engine: Engine) -> Trajectory:
            assert self._episode_loop
            return await replace(self._episode_loop, engine=engine).run(group, params)

        return play

    def generate_and_grade(self, model: Model, request: RolloutRequest) -> dict[Key, Trajectory]:
        """Lets old and new episodes draw this step's tokens. They keep their results until their group has ended."""
        self.add(model, request, {})
        self._event_loop.run(self._draw(max(label.step for label in request.prompts)))
        return {}

    async def _draw(self, step: int) -> None:
        if self._episode_loop is None:
            self._episode_loop = await self._open.enter_async_context(self.episode_loop())
        episodes = [episode for episode in self.episodes.values() if episode.step < step]  # A refill leaves the rest.
        for episode in episodes:
            episode.begin(step, self.carry)
        parked = {episode for episode in self.episodes.values() if episode.is_paused}
        self._count_as_paused(len(parked))
        while active := [episode for episode in episodes if episode.is_active]:
            await asyncio.gather(*[self._settle(episode, parked) for episode in active])
        for episode in episodes:
            episode.allowance = 0  # An agent's late call must not reach a sleeping engine.

    async def _settle(self, episode: CarriedEpisode, parked: set[CarriedEpisode]) -> None:
        """Runs an episode until it ends or pauses. Paused ones may hold half of the places that episodes have."""
        parked.discard(episode)
        await episode.settle(AGENTS_QUIET_SECONDS if self.agent else 0.0)
        if episode.has_ended or self._sessions is None:
            return
        if len(parked) < self._sessions.concurrency // 2:
            parked.add(episode)
            self._count_as_paused(len(parked))
            return
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"More episodes wait for the next step than half of turns.concurrency={self._sessions.concurrency}. "
                "The others are played back from their start, so their tools run again. Raise it, or rollout.carry."
            )
        await episode.stop()

    @property
    def _sessions(self) -> SessionPool | None:
        if self.agent:
            return self.agent.sessions
        return self.environments.pool if self.environments else None

    def _count_as_paused(self, count: int) -> None:
        if self._sessions:
            self._sessions.paused = count

    def gather_and_score(self, model: Model, request: RolloutRequest, sampled: Mapping[Key, Trajectory]) -> list[Group]:
        """Returns the groups that have ended on all workers, with each trained token's `age` in steps."""
        own = {label for (label, _), episode in self.episodes.items() if not episode.has_ended}
        going_on = set().union(*self.world.all_gather_object(own))
        ended = {label: self.unfinished.pop(label) for label in list(self.unfinished) if label not in going_on}
        if not ended:
            return []
        results = {}
        for index, label in enumerate(ended):
            for sibling in range(request.samples):
                if episode := self.episodes.pop((label, sibling), None):
                    assert episode.task
                    results[index, sibling] = episode.task.result()
        step = max(label.step for label in request.prompts)
        groups = super().gather_and_score(model, replace(request, prompts=ended), results)
        return map_trajectories(groups, lambda trajectory: _with_ages(trajectory, step))

    def replies(self) -> Replies:
        """Returns what this worker's episodes of unfinished groups have drawn so far."""
        return {key: dict(episode.replies) for key, episode in self.episodes.items()}

    def close(self) -> None:
        """Ends the unfinished episodes. Their replies stay."""
        if self._episode_loop is not None:
            self._episode_loop = None
            self._event_loop.run(self._stop_episodes())
            self._event_loop.close()

    async def _stop_episodes(self) -> None:
        await asyncio.gather(*[episode.stop() for episode in self.episodes.values()])
        self._count_as_paused(0)
        await self._open.aclose()


def _with_ages(trajectory: Trajectory, step: int) -> Trajectory:
    """Gives each token its age, and marks those on which this step's sampler can be compared with the trainer."""
    columns = dict(trajectory.columns)
    if "step" not in columns:
        return trajectory
    columns["age"] = step - columns.pop("step")
    columns["is_fresh"] = columns["age"] == 0
    if "experts" in columns and columns["age"].any():  # The sampler has routed the old tokens anew, the trainer not.
        columns["is_fresh"][:] = False
    return replace(trajectory, columns=columns)
