"""The run's tools and environment, which answer the model's turns from processes of their own."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from surefoot.config import Config
from surefoot.data.encode import Encoder, messages_of
from surefoot.data.messages import UnusableRow
from surefoot.data.template import TurnOutline
from surefoot.errors import InputError
from surefoot.groups import Group, Score, Trajectory
from surefoot.ops.draw import derive_seed
from surefoot.parallel.world import World
from surefoot.processes.pool import ProcessPool
from surefoot.processes.worker import Failure
from surefoot.replies import ToolCall
from surefoot.rollout.environment_worker import EnvironmentWorker, Outcome, schemas
from surefoot.rollout.episode import Episode

MAX_CALLS = 16
"""In one turn. Later ones are not run."""
PendingAnswer = Future[Any] | str
"""Text is the answer to a call that could not be parsed."""


class EnvironmentPool:
    def __init__(self, config: Config, encoder: Encoder, processes: int) -> None:
        self.config = config
        self.encoder = encoder
        encoder.template.check_episodes(schemas(config.tools), environment=bool(config.environment))
        worker = EnvironmentWorker(config.tools, config.environment)
        self.pool = ProcessPool(worker, processes, config.turns.timeout, config.grading.memory_gb)
        if failure := self.pool.start():
            self.pool.close()
            raise InputError(failure.detail.removeprefix("tools: "))

    def reset(self, prompts: Mapping[Any, Group], world: World) -> dict[Any, Group]:
        """Once per prompt, so that its siblings start alike. What `reset` returns is added to the prompt."""
        if not self.config.environment:
            return dict(prompts)
        labels = list(prompts)
        futures = []
        for index in world.local_range(len(labels)):
            futures.append(self.pool.submit("reset", prompts[labels[index]].example.row, derive_seed(labels[index])))
        outcomes = []
        for part in world.all_gather_object([future.result() for future in futures]):
            outcomes += part
        started = {}
        for label, outcome in zip(labels, outcomes, strict=True):
            started[label] = self._after_reset(prompts[label], outcome)
        return started

    def _after_reset(self, group: Group, outcome: Outcome | Failure) -> Group:
        example = group.example
        if isinstance(outcome, Failure):
            raise InputError(f"environment: reset failed on {example.where}. {outcome.detail}")
        if outcome.observation:
            messages = messages_of(replace(example, images=()))
            last = -2 if example.prefilled else -1
            observation = self.encoder.template.defused(outcome.observation)
            try:
                if self.encoder.template.writer.is_templated(messages, example.tools):
                    raise UnusableRow("nothing can be added to a prompt that has been through the chat template")
                messages[last] = messages[last] | {"content": f"{messages[last]['content']}\n\n{observation}"}
                group = self.encoder.prompt(replace(example, prompt=messages))
            except UnusableRow as reason:
                raise InputError(f"environment: with what reset returned for {example.where}, {reason}.") from None
        return replace(group, environment_state=outcome.state)

    def submit(self, episode: Episode) -> list[PendingAnswer]:
        """Starts whatever answers the turn that has just ended. Nothing does if the episode is over."""
        turn = episode.parts[-1]
        seed = derive_seed(episode.seed, len(episode.parts))
        calls = self._calls(turn)
        if turn.stop == "nonfinite" or (calls and turn.stop == "length"):
            return []
        pending: list[PendingAnswer] = []
        for index, call in enumerate(calls):
            call_seed = seed
            if index:
                call_seed = derive_seed(seed, index)
            pending.append(call.error or self.pool.submit("use_tool", call.name, call.arguments, call_seed))
        if episode.environment_state and not calls:
            pending.append(self.pool.submit("step", episode.environment_state, turn.text, seed))
        return pending

    def _calls(self, turn: Trajectory) -> tuple[ToolCall, ...]:
        if self.config.tools and turn.reply:
            return turn.reply.calls[:MAX_CALLS]
        return ()

    async def observe(self, episode: Episode, pending: list[PendingAnswer]) -> bool:
        """Adds the answers to the episode, and returns whether it goes on."""
        answers = [await _result(answer) for answer in pending]
        calls = self._calls(episode.parts[-1])
        if calls:
            role = "tool"
            observations = list(map(self._as_text, answers))
        elif self._apply_step(episode, answers[0]):
            role = "user"
            observations = [answers[0].observation]
        else:
            return False
        observations = list(map(self._shortened, observations))
        episode.outline.append(TurnOutline(calls, observations))
        tokens, replaces_stop = self._between_turns(episode)
        episode.truncated = len(episode.outline) >= self.config.turns.most or len(tokens) >= episode.tokens_left
        if episode.truncated:
            return False
        if replaces_stop:
            episode.replaced_stops.add(len(episode.parts) - 1)
        episode.parts.append(Trajectory(tokens, np.zeros(len(tokens), bool)))
        episode.turns += [{"role": role, "content": observation} for observation in observations]
        return True

    def _apply_step(self, episode: Episode, outcome: Outcome | Failure) -> bool:
        """Returns whether the environment goes on."""
        if isinstance(outcome, Failure):
            episode.score = Score(None, "timeout" if outcome.timed_out else "error", self._as_text(outcome))
            return False
        assert episode.score
        episode.score = Score((episode.score.value or 0.0) + outcome.reward)
        episode.environment_state = outcome.state
        return not outcome.done

    def _between_turns(self, episode: Episode) -> tuple[np.ndarray, bool]:
        """The tokens up to the model's next turn, and whether their first stands in place of its stop token."""
        example = episode.group.example
        template = self.encoder.template_for(example)
        tokens = template.tokens(template.between_turns(episode.outline, example.tools))
        turn = episode.parts[-1]
        if turn.stop == "end" and not episode.ends_in_stop_token:  # A stop string has ended it.
            return np.array(tokens, np.int32), False
        # The model has already written the token that ends its turn.
        if tokens[0] == turn.tokens[-1] or template.is_end_token(tokens[0]):
            return np.array(tokens[1:], np.int32), False
        starts_with_special = template.tokenizer.convert_ids_to_tokens(tokens[0]) in template.specials
        return np.array(tokens, np.int32), turn.stop == "end" and starts_with_special

    def _as_text(self, answer: str | Failure) -> str:
        if isinstance(answer, str):
            return answer
        if answer.timed_out:
            return f"Error: no result in {self.config.turns.timeout:g} s."
        return f"Error: {answer.detail}"

    def _shortened(self, text: str) -> str:
        template = self.encoder.template
        limit = self.config.turns.observation_tokens
        kept = template.defused(text[: 50 * limit])
        tokens = template.tokens(kept)
        if len(tokens) <= limit:
            return kept
        return f"{template.tokenizer.decode(tokens[:limit])}..."


async def _result(answer: PendingAnswer) -> Any:
    if isinstance(answer, str):
        return answer
    return await asyncio.wrap_future(answer)
