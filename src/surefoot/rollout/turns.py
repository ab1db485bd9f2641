"""Plays one episode: the model writes, tools or an environment answer, and the rewards grade the result."""

import asyncio
import threading
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from surefoot.data.encode import messages_of
from surefoot.data.template import Template
from surefoot.errors import STOPPED, RunError
from surefoot.groups import Group, Score, Trajectory
from surefoot.rewards import Sample
from surefoot.rewards.graders import Graders
from surefoot.rollout.environment_pool import EnvironmentPool
from surefoot.rollout.episode import Episode
from surefoot.sampling.base import Engine, FinishReason, Generation, SamplingParams
from surefoot.sampling.completion import end_of_stop_string

_STOPS: dict[FinishReason, Literal["end", "length", "nonfinite"]] = {
    "stop_token": "end",
    "stop_string": "end",
    "length": "length",
    "nonfinite": "nonfinite",
}


@dataclass(frozen=True)
class TurnLoop:
    engine: Engine
    template: Template
    context: int | None
    graders: Graders
    environments: EnvironmentPool | None
    cancelled: threading.Event

    async def run(self, group: Group, params: SamplingParams) -> Trajectory:
        """The seed and the length limit in `params` are those of the whole episode."""
        episode = Episode(group, params.seed, params.max_tokens)
        if self.context:
            episode.max_tokens = min(params.max_tokens, self.context - len(group.prompt))
        if group.environment_state:
            episode.score = Score(0.0)
        await self._take_turn(episode, params)
        if self.environments:
            async with self.environments.pool.session() as session:
                while await self.environments.answer(episode, session):
                    await self._take_turn(episode, params)
        trajectory = episode.trajectory()
        if trajectory.stop == "nonfinite":
            return trajectory
        scores = await asyncio.wrap_future(self.graders.submit(self._sample_of(episode, trajectory)))
        return replace(trajectory, scores={**trajectory.scores, **scores})

    async def _take_turn(self, episode: Episode, params: SamplingParams) -> None:
        params = replace(params, seed=episode.turn_seed, max_tokens=episode.tokens_left)
        generation = await self.engine.generate(episode.context(), params, episode.group.images)
        if self.cancelled.is_set():
            raise RunError(STOPPED)
        turn = self._parsed(episode, generation, params)
        episode.parts.append(turn)
        episode.turns.append({"role": "assistant", "content": turn.text})
        episode.ends_in_stop_token = generation.finish_reason == "stop_token"

    def _parsed(self, episode: Episode, generation: Generation, params: SamplingParams) -> Trajectory:
        template = self.template
        example = episode.group.example
        tokens = generation.tokens.tolist()
        if generation.finish_reason == "stop_token":
            tokens.pop()
        text = template.decode(tokens)
        text = text[: end_of_stop_string(text, params.stop)]  # The last token may go on past it.
        prompt_end = template.prompt_end(episode.context())
        if example.prefilled and not episode.parts:  # The reply is the whole turn.
            text = messages_of(replace(example, images=()))[-1]["content"] + text
            prompt_end = ""
        return Trajectory(
            generation.tokens,
            np.ones(len(generation.tokens), bool),
            _STOPS[generation.finish_reason],
            text,
            columns=generation.columns(),
            reply=template.parse(text, prompt_end, example.tools),
            tokens_prefilled=generation.tokens_prefilled,
        )

    def _sample_of(self, episode: Episode, trajectory: Trajectory) -> Sample:
        group = episode.group
        return Sample(
            group.example,
            trajectory.text,
            tuple(episode.context()[len(group.prompt) :].tolist()),
            trajectory.stop == "end",
            episode.max_tokens,
            self.template.tokenizer.decode(group.prompt.tolist()),
            tuple(episode.turns),
            trajectory.reply,
        )
