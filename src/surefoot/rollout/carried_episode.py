"""An episode under `rollout.carry`: it draws a number of tokens in each step, and then waits for the next."""

import asyncio
import sys
import zlib
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from surefoot.groups import ImageSpan, Trajectory
from surefoot.ops.draw import derive_seed
from surefoot.sampling.base import Engine, Generation, SamplingParams

Play = Callable[[Engine], Coroutine[Any, Any, Trajectory]]
"""Plays and grades an episode from its start, with this engine."""


class CarriedEpisode(Engine):
    """The engine as one episode sees it. It records each reply, and plays it back if the episode is started again."""

    def __init__(self, engine: Engine, play: Play, settings: int, replies: Mapping[int, Generation]) -> None:
        """Prepares an episode. `settings` is a digest of how tokens are drawn, and `replies` are those recorded."""
        self.engine = engine
        self.play = play
        self.settings = settings
        self.replies = dict(replies)
        """What has been drawn so far, by a digest of the request."""
        self.task: asyncio.Task[Trajectory] | None = None
        self.step = 0
        self.allowance = 0
        """The tokens that a reply, with the turns before it, may draw in this step."""
        self._spent: dict[int, int] = {}
        """How much of the allowance has gone by the end of each reply, by the reply's seed."""
        self._to_play_back: set[int] = set()
        self._waiting: list[asyncio.Future[None]] = []
        self._drawing = 0
        self._changed = asyncio.Event()

    @property
    def has_ended(self) -> bool:
        return self.task is not None and self.task.done()

    @property
    def is_paused(self) -> bool:
        """Whether the episode is alive, and all its unanswered requests wait for the next step."""
        return not self._drawing and any(not future.done() for future in self._waiting)

    @property
    def is_active(self) -> bool:
        return self.task is not None and not self.task.done() and not self.is_paused

    def begin(self, step: int, allowance: int) -> None:
        """Lets the episode go on in a new step, and starts it if it is not alive."""
        self.step = step
        self._spent = {}
        self._allow(allowance)
        if self.task is None:
            self._to_play_back = set(self.replies)
            self.task = asyncio.create_task(self.play(self))
            self.task.add_done_callback(lambda _: self._changed.set())

    def _allow(self, allowance: int) -> None:
        self.allowance = allowance
        for future in self._waiting:
            if not future.done():
                future.set_result(None)
        self._waiting = []

    async def settle(self, quiet_seconds: float) -> None:
        """Returns once the episode has ended, or has been paused for this long. Raises what it has raised."""
        assert self.task
        await self._wait_for_pause(quiet_seconds)
        if self._to_play_back:
            # It has taken another course than before, and might do so at every start. So it ends in this step.
            self.replies = {key: reply for key, reply in self.replies.items() if key not in self._to_play_back}
            self._to_play_back = set()
            self._allow(sys.maxsize)
            await asyncio.wait([self.task])
        if self.task.done():
            self.task.result()

    async def _wait_for_pause(self, quiet_seconds: float) -> None:
        while not self.has_ended:
            self._changed.clear()
            try:
                async with asyncio.timeout(quiet_seconds if self.is_paused else None):
                    await self._changed.wait()
            except TimeoutError:
                return

    async def stop(self) -> None:
        """Ends the episode's processes. The next step starts it again, and plays its replies back."""
        task = self.task
        self.task = None
        self.allowance = 0
        if task:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def generate(
        self, prompt: np.ndarray, params: SamplingParams, images: Sequence[ImageSpan] = ()
    ) -> Generation:
        asked = (zlib.crc32(prompt.tobytes()), params.max_tokens, params.grammar and params.grammar.lark)
        key = derive_seed(params.seed, asked, self.settings)
        self._to_play_back.discard(key)
        while True:
            reply = self.replies.get(key)
            if reply and (reply.finish_reason != "length" or len(reply.tokens) == params.max_tokens):
                return reply
            spent = self._spent.get(params.seed, self._spent.get(params.follows, 0))
            if spent >= self.allowance:
                await self._pause()
                continue
            part = await self._draw(prompt, reply, params, images, self.allowance - spent)
            self._spent[params.seed] = spent + len(part.tokens)
            self.replies[key] = _joined(reply, part) if reply else part

    async def _pause(self) -> None:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(future)
        self._changed.set()
        await future

    async def _draw(
        self,
        prompt: np.ndarray,
        reply: Generation | None,
        params: SamplingParams,
        images: Sequence[ImageSpan],
        most_tokens: int,
    ) -> Generation:
        """Draws the next tokens of a reply, each marked with this step."""
        earlier = reply.tokens if reply else prompt[:0]
        if params.grammar and not self.engine.continues_grammars:
            most_tokens = params.max_tokens
        max_tokens = min(most_tokens, params.max_tokens - len(earlier))
        params = replace(params, max_tokens=max_tokens, earlier=tuple(earlier.tolist()))
        self._drawing += 1
        self._changed.set()
        try:
            part = await self.engine.generate(np.concatenate([prompt, earlier]), params, images)
        finally:
            self._drawing -= 1
            self._changed.set()
        return replace(part, steps=np.full(len(part.tokens), self.step, np.int32))


def _joined(first: Generation, second: Generation) -> Generation:
    arrays = {name: np.concatenate([array, getattr(second, name)]) for name, array in first.arrays().items()}
    prefilled = first.tokens_prefilled + second.tokens_prefilled
    return Generation(finish_reason=second.finish_reason, tokens_prefilled=prefilled, **arrays)
