"""The run's tools and environment, which answer each episode's turns from processes of its own."""

import asyncio
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from surefoot.config import Config
from surefoot.data.conversations import messages_of
from surefoot.data.encode import Encoder
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import TurnOutline
from surefoot.errors import InputError
from surefoot.groups import Group, Message, Score, Trajectory
from surefoot.ops.draw import derive_seed
from surefoot.parallel.world import World
from surefoot.plugins import OPENENV
from surefoot.processes.calls import Failure
from surefoot.processes.sessions import Session, SessionPool
from surefoot.replies import ToolCall
from surefoot.rollout.environment_worker import EnvironmentWorker, Outcome, Start
from surefoot.rollout.episode import Episode
from surefoot.rollout.mcp_tools import CONNECT_SECONDS
from surefoot.rollout.openenv_env import OpenEnvServer
from surefoot.rollout.tools import Toolset
from surefoot.sampling.base import run_to_completion

MAX_CALLS = 16
"""The most tool calls in one turn. Later ones are not run."""
TOOLS = "tools"
"""The name of the tools' process. It is not the environment's, which therefore survives a tool's crash."""


def _is_openenv(config: Config) -> bool:
    return str(config.environment).startswith(OPENENV)


def _concurrency(config: Config, workers: int) -> int:
    """Returns how many episodes a worker plays at once: `turns.concurrency`, or its share of an OpenEnv server."""
    wanted = config.turns.concurrency
    if not _is_openenv(config):
        return wanted
    episodes = min(wanted * workers, config.batch.prompts * config.rollout.samples)
    limit = OpenEnvServer(str(config.environment).removeprefix(OPENENV)).sessions_allowed(episodes)
    return max(1, min(wanted, limit // workers))


class EnvironmentPool:
    def __init__(self, config: Config, encoder: Encoder, tools: Toolset, cores: int, workers: int) -> None:
        self.config = config
        self.encoder = encoder
        self.tools = tools
        encoder.template.check_episodes(tools.schemas, environment=bool(config.environment))
        worker = EnvironmentWorker(config.tools, tools.servers, config.environment or None, config.turns.env)
        processes = bool(config.tools) + bool(config.environment)
        concurrency = _concurrency(config, workers)
        self.pool = SessionPool(worker, concurrency, cores, config.turns.timeout, config.grading.memory_gb, processes)
        try:
            if failure := self.pool.start():
                raise InputError(failure.detail.removeprefix("tools: "))
        except BaseException:
            self.pool.close()
            raise

    def reset(self, prompts: Mapping[Any, Group], world: World) -> dict[Any, Group]:
        """Resets the environment once per prompt, so siblings start alike, and adds the observation to the prompt."""
        if not self.config.environment:
            return dict(prompts)
        labelled = list(prompts.items())
        own = [labelled[index] for index in world.local_range(len(labelled))]
        starts = []
        for part in world.all_gather_object(run_to_completion(self._reset_all(own))):
            starts += part
        started = {}
        for (label, group), start in zip(labelled, starts, strict=True):
            started[label] = self._after_reset(group, start)
        return started

    async def _reset_all(self, labelled: Sequence[tuple[Any, Group]]) -> list[Start | Failure]:
        async def reset(label: Any, group: Group) -> Start | Failure:
            async with self.pool.session() as session:
                return await session.call("reset", group.example.row, derive_seed(label))

        return await asyncio.gather(*[reset(label, group) for label, group in labelled])

    def _after_reset(self, group: Group, start: Start | Failure) -> Group:
        example = group.example
        if isinstance(start, Failure):
            if not start.fatal:  # A crash or a timeout costs only this prompt's episodes.
                raise InputError(f"environment: reset failed on {example.where}. {start.detail}")
        elif start.observation:
            messages = messages_of(replace(example, images=()))
            last = -2 if example.prefilled else -1
            observation = self.encoder.template.sanitized(start.observation)
            try:
                if self.encoder.template.writer.is_templated(messages, example.tools):
                    raise UnusableRow("nothing can be added to a prompt that has been through the chat template")
                messages[last] = messages[last] | {"content": f"{messages[last]['content']}\n\n{observation}"}
                group = self.encoder.prompt(replace(example, prompt=messages))
            except UnusableRow as reason:
                raise InputError(f"environment: with what reset returned for {example.where}, {reason}.") from None
        return replace(group, environment_state=pickle.dumps(start))

    async def answer(self, episode: Episode, session: Session) -> bool:
        """Appends tool results or the environment's response to the model's last turn. Returns whether to go on."""
        turn = episode.parts[-1]
        seed = derive_seed(episode.seed, len(episode.parts))
        calls = self._calls(turn)
        episode.messages.append(self._as_message(turn, calls))
        if turn.stop == "nonfinite" or (calls and turn.stop == "length"):
            return False
        has_environment = episode.group.environment_state is not None
        if has_environment and len(episode.parts) == 1 and not await self._begin(episode, session):
            return False
        if calls:
            return self._observe(episode, calls, await self._use_tools(episode, session, calls, seed))
        if not has_environment:
            return False
        action = turn.text
        if turn.reply and _is_openenv(self.config):  # A server cannot know how the model marks its reasoning.
            action = turn.reply.answer
        outcome = await session.call("step", action, seed)
        return self._apply_step(episode, outcome) and self._observe(episode, calls, [outcome.observation])

    def _calls(self, turn: Trajectory) -> tuple[ToolCall, ...]:
        if self.config.tools and turn.reply:
            return turn.reply.calls[:MAX_CALLS]
        return ()

    def _as_message(self, turn: Trajectory, calls: Sequence[ToolCall]) -> Message:
        """Converts a sampled turn to a chat message. As in TRL, it is parsed only with tools; a bad call stays text."""
        message: Message = {"role": "assistant", "content": turn.text}
        if not (self.config.tools and turn.reply) or any(call.error for call in calls):
            return message
        message["content"] = turn.reply.answer.strip()
        if turn.reply.reasoning:
            message["reasoning_content"] = turn.reply.reasoning
        if calls:
            functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message

    async def _begin(self, episode: Episode, session: Session) -> bool:
        """Starts an episode's environment from the state saved at its prompt's reset. Returns whether that worked."""
        assert episode.group.environment_state
        start = pickle.loads(episode.group.environment_state)
        if isinstance(start, Failure):
            failure = start
        else:
            failure = await session.call("begin", episode.group.example.row, start)
        if failure:  # The environment has not read the reply yet.
            episode.score = replace(self._failed(failure), excused=True)
        return not failure

    async def _use_tools(self, episode: Episode, session: Session, calls: Sequence[ToolCall], seed: int) -> list[str]:
        observations = []
        for index, call in enumerate(calls):
            call_seed = seed
            if index:
                call_seed = derive_seed(seed, index)
            answer = call.error or await self._use_tool(session, call, call_seed)
            if isinstance(answer, Failure):
                episode.tool_failures += 1
                answer = self._as_text(answer)
            observations.append(answer)
        return observations

    async def _use_tool(self, session: Session, call: ToolCall, seed: int) -> str | Failure:
        if call.name in self.tools.servers:  # A server's start does not count against the call's time.
            failure = await session.call("connect", call.name, timeout=CONNECT_SECONDS, process=TOOLS)
            if failure:
                return Failure(failure.detail)
        return await session.call("use_tool", call.name, call.arguments, seed, process=TOOLS)

    def _observe(self, episode: Episode, calls: tuple[ToolCall, ...], observations: list[str]) -> bool:
        role = "tool" if calls else "user"
        observations = [self._shortened(episode, observation) for observation in observations]
        episode.outline.append(TurnOutline(calls, observations))
        template = self.encoder.template_for(episode.group.example)
        tokens, replaces_stop = episode.continuation(template)
        is_out_of_room = len(tokens) >= episode.tokens_left or episode.parts[-1].stop == "length"
        episode.truncated = is_out_of_room or len(episode.outline) >= self.config.turns.most
        if episode.truncated:
            return False
        if replaces_stop:
            episode.replaced_stops.add(len(episode.parts) - 1)
        episode.parts.append(Trajectory(tokens, np.zeros(len(tokens), bool)))
        episode.turns += [{"role": role, "content": observation} for observation in observations]
        names = [{"name": call.name} for call in calls] or [{}]
        episode.messages += [turn | name for turn, name in zip(episode.turns[-len(names) :], names, strict=True)]
        return True

    def _apply_step(self, episode: Episode, outcome: Outcome | Failure) -> bool:
        """Adds an environment step's reward or failure to the episode, and returns whether the environment goes on."""
        if isinstance(outcome, Failure):
            episode.score = self._failed(outcome)
            return False
        assert episode.score
        episode.score = Score((episode.score.value or 0.0) + outcome.reward)
        episode.step_rewards[len(episode.outline)] = outcome.reward
        episode.truncated = outcome.truncated
        return not outcome.done

    def _failed(self, failure: Failure) -> Score:
        detail = self._as_text(failure)
        return Score(None, "timeout" if failure.timed_out else "error", detail, excused=not failure.began)

    def _as_text(self, failure: Failure) -> str:
        if failure.timed_out:
            return f"Error: no result in {self.config.turns.timeout:g} s."
        return f"Error: {failure.detail}"

    def _shortened(self, episode: Episode, text: str) -> str:
        """Cuts the middle out of a tool's or environment's output that is longer than `turns.observation_tokens`."""
        template = self.encoder.template
        limit = self.config.turns.observation_tokens
        most_characters = 50 * limit  # So that no more than this is tokenised.
        kept = text
        if len(text) > 2 * most_characters:
            kept = text[:most_characters] + text[-most_characters:]
        tokens = template.observation_tokens(template.sanitized(kept))
        if len(tokens) <= limit and kept is text:
            return template.sanitized(text)
        episode.observations_cut += 1
        tail_length = min(limit, len(tokens)) // 2
        head = template.tokenizer.decode(tokens[: min(limit, len(tokens)) - tail_length])
        tail = template.tokenizer.decode(tokens[len(tokens) - tail_length :])
        return template.sanitized(f"{head}...{tail}")
