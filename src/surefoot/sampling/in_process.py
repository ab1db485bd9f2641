"""The base of the engines that run in the training process, and step between the event loop's other work."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from surefoot.groups import ImageSpan
from surefoot.sampling.base import Engine, Generation, SamplingParams
from surefoot.sampling.completion import Completion, StopRules

_LOOP_TURNS = 8
"""Event loop turns to yield before a step, so that a result can pass through its futures to the next request."""


@dataclass(eq=False)
class Request:
    prompt: np.ndarray
    images: Sequence[ImageSpan]
    completion: Completion
    future: asyncio.Future[Generation]
    """The request's result, which is cancelled if the caller has given up."""

    @property
    def params(self) -> SamplingParams:
        return self.completion.params

    def finish(self, tokens_prefilled: int) -> None:
        self.future.set_result(self.completion.generation(tokens_prefilled))


class InProcessEngine(Engine):
    """An engine that steps in the event loop's thread, so requests made together are always batched together."""

    def __init__(self, stop_rules: StopRules) -> None:
        self.stop_rules = stop_rules
        self._unanswered: set[Request] = set()
        self._stepping: asyncio.Task[None] | None = None

    def add(self, request: Request) -> None:
        raise NotImplementedError

    def step(self) -> None:
        """Runs one step of the sampling engine, which advances some generation requests and drops cancelled ones."""
        raise NotImplementedError

    async def generate(
        self, prompt: np.ndarray, params: SamplingParams, images: Sequence[ImageSpan] = ()
    ) -> Generation:
        loop = asyncio.get_running_loop()
        request = Request(prompt, images, Completion(params, self.stop_rules), loop.create_future())
        self.add(request)
        self._unanswered.add(request)
        # Under `rollout.carry`, an earlier task may lie on a loop that stands still.
        if self._stepping is None or self._stepping.done() or self._stepping.get_loop() is not loop:
            self._stepping = loop.create_task(self._step_until_idle())
        try:
            return await request.future
        finally:
            self._unanswered.remove(request)

    async def _step_until_idle(self) -> None:
        while True:
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)
            if not self._unanswered or self._stepping is not asyncio.current_task():
                return
            try:
                with torch.no_grad():
                    self.step()
            except Exception as error:
                for request in self._unanswered:
                    if not request.future.done():
                        request.future.set_exception(error)
