"""Plays the agent's episodes, each in a process of its own and with a key of its own."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from surefoot.config import Config
from surefoot.data.encode import Encoder
from surefoot.errors import STOPPED, InputError, RunError
from surefoot.groups import Example, Group, Score, Trajectory
from surefoot.plugins import COMMAND
from surefoot.processes.calls import Failure
from surefoot.processes.sessions import SessionPool
from surefoot.rewards import AGENT, Sample
from surefoot.rewards.graders import Graders
from surefoot.rollout.agents.chat import EpisodeChat
from surefoot.rollout.agents.gold import without_gold
from surefoot.rollout.agents.transcript import transcript
from surefoot.rollout.agents.tree import trajectory_of
from surefoot.rollout.agents.worker import AgentWorker, Endpoint, columns_of
from surefoot.rollout.server.chat import Call, Notices
from surefoot.sampling.base import Engine, SamplingParams, run_to_completion

_DESCRIPTORS = 4
"""The file descriptors that an episode needs, for its process and a few connections."""
_POLL_SECONDS = 0.25


class AgentPool:
    """The pool of processes that play an agent's episodes, which lasts for the whole run."""

    def __init__(self, config: Config, encoder: Encoder, cores: int) -> None:
        from surefoot.rollout.server.listening import listen

        listen(config.endpoint).close()  # A wrong address is refused before the model loads.
        self.encoder = encoder
        self.turns = config.turns
        self.endpoint = config.endpoint
        self.notices = Notices()
        self.columns = config.columns
        self.withholds_gold = bool(config.rewards) and str(config.agent).startswith(COMMAND)
        worker = AgentWorker(config.agent, bool(config.rewards), config.turns.env, config.turns.most)
        memory_gb = config.grading.memory_gb
        self.sessions = SessionPool(worker, self.turns.concurrency, cores, self.turns.timeout, memory_gb, _DESCRIPTORS)
        self.sessions.ends_children = True
        if failure := self.sessions.start():
            self.sessions.close()
            raise InputError(failure.detail)

    def check_columns(self, examples: Sequence[Example]) -> None:
        columns = list(dict.fromkeys(name for example in examples for name in columns_of(example)))

        async def ask() -> str | Failure | None:
            async with self.sessions.session() as session:
                return await session.call("check_columns", columns)

        if examples and (problem := run_to_completion(ask())):
            raise InputError(f"agent: {problem}")

    @asynccontextmanager
    async def loop(self, engine: Engine, graders: Graders, cancelled: threading.Event) -> AsyncIterator["AgentLoop"]:
        """Runs the OpenAI-compatible server during a step, and yields the loop that plays its episodes."""
        from surefoot.rollout.server.app import ChatApi
        from surefoot.rollout.server.listening import listen, running

        chats: dict[str, EpisodeChat] = {}
        async with running(ChatApi(chats.get), listen(self.endpoint), self.endpoint) as base_url:
            yield AgentLoop(self, engine, graders, cancelled, base_url, chats)


@dataclass(frozen=True)
class AgentLoop:
    pool: AgentPool
    engine: Engine
    graders: Graders
    cancelled: threading.Event
    base_url: str
    chats: dict[str, EpisodeChat]
    """The chats of the running episodes, by API key."""

    async def run(self, group: Group, params: SamplingParams) -> Trajectory:
        """Runs and grades one episode of the user's agent. `params` has its seed, and each call's length limit."""
        pool = self.pool
        template = pool.encoder.template_for(group.example)
        chat = EpisodeChat(self.engine, pool.encoder, template, pool.notices, params, pool.turns.most)
        try:
            result = await self._play(group.example, chat)
            calls = chat.calls()
        finally:
            chat.cancel()
        trajectory = replace(trajectory_of(calls), turns=transcript(calls))
        if chat.reached_limit and trajectory.stop == "end":
            trajectory = replace(trajectory, stop="length")
        if trajectory.stop == "nonfinite":
            return trajectory
        if not calls and not isinstance(result, Failure):
            result = Failure("It got no reply from the model: give base_url and api_key to its client")
        if isinstance(result, Failure):
            is_excused = not calls and not chat.reached_limit  # The model played no part.
            return replace(trajectory, scores={AGENT: replace(self._failed(result), excused=is_excused)})
        return await self._graded(group.example, trajectory, result, calls, params.max_tokens)

    async def _play(self, example: Example, chat: EpisodeChat) -> str | float | Failure:
        key = secrets.token_urlsafe(24)
        if self.pool.withholds_gold:
            example = replace(example, row=without_gold(example.row, self.pool.columns), gold=None)

        async def play() -> str | float | Failure:
            async with self.pool.sessions.session() as session:
                endpoint = Endpoint(self.base_url, key, chat.model_name)
                return await session.call("play", example, endpoint, chat.params.seed, last_active=chat.last_active)

        self.chats[key] = chat
        playing = asyncio.create_task(play())
        try:
            while not playing.done():
                await asyncio.wait([playing], timeout=_POLL_SECONDS)
                if self.cancelled.is_set():
                    raise RunError(STOPPED)
                if chat.failure:
                    raise chat.failure
            return playing.result()
        finally:
            del self.chats[key]
            playing.cancel()
            await asyncio.wait([playing])  # Its place is free only once its process has ended.

    def _failed(self, failure: Failure) -> Score:
        if failure.timed_out:
            detail = f"It made no call and did not end in {self.pool.turns.timeout:g} s (turns.timeout)"
            return Score(None, "timeout", detail)
        return Score(None, "error", failure.detail)

    async def _graded(
        self, example: Example, trajectory: Trajectory, result: str | float, calls: Sequence[Call], max_tokens: int
    ) -> Trajectory:
        if isinstance(result, str):
            text = result
            score = Score(None)
        else:
            # Not the latest call, since which that is may depend on timing.
            deepest = max(calls, key=lambda call: (len(call.prompt.tokens), call.prompt.tokens.tobytes()))
            text = deepest.replies[0]["content"]
            score = Score(result)
        trajectory = replace(trajectory, text=text)
        scores = await asyncio.wrap_future(self.graders.submit(Sample.of(example, trajectory, max_tokens)))
        return replace(trajectory, scores={**scores, AGENT: score})
