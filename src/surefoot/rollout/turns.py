"""Plays one episode: the model writes, tools or an environment answer, and the rewards grade the result."""

import asyncio
import threading
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from surefoot.data.conversations import messages_of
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
        """Plays and grades one episode. The seed and the length limit in `params` are those of the whole episode."""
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
        sample = sample_of(self.template, group, trajectory, episode.max_tokens)
        scores = await asyncio.wrap_future(self.graders.submit(sample))
        return replace(trajectory, scores={**trajectory.scores, **scores})

    async def _take_turn(self, episode: Episode, params: SamplingParams) -> None:
        max_tokens = episode.tokens_left
        if self.environments:
            max_tokens = min(max_tokens, self.environments.config.turns.reply_tokens or max_tokens)
        params = replace(params, seed=episode.turn_seed, max_tokens=max_tokens, follows=episode.last_turn_seed)
        episode.last_turn_seed = params.seed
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


def sample_of(template: Template, group: Group, trajectory: Trajectory, max_tokens: int | None) -> Sample:
    """Builds the reward functions' input from an episode's trajectory. Its tokens include the observations."""
    tokens = trajectory.tokens[max(trajectory.paths(), key=len)].tolist()
    whole_text = ""
    if trajectory.turns:
        whole_text = template.tokenizer.decode(tokens, skip_special_tokens=True)
    return replace(
        Sample.of(group.example, trajectory, max_tokens),
        tokens=tuple(tokens),
        rendered_prompt=template.tokenizer.decode(group.prompt.tolist()),
        messages=trajectory.messages,
        whole_text=whole_text,
    )
