"""What the engines that run in the training process share: they take steps between the event loop's other work."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from surefoot.groups import ImageSpan
from surefoot.sampling.base import Engine, Generation, SamplingParams
from surefoot.sampling.completion import Completion, StopRules

_LOOP_TURNS = 8
"""A result passes through a few futures before it leads to the next request, and each takes one turn of the loop."""


@dataclass(eq=False)
class Request:
    prompt: np.ndarray
    images: Sequence[ImageSpan]
    completion: Completion
    future: asyncio.Future[Generation]
    """Cancelled if its caller has given up."""

    @property
    def params(self) -> SamplingParams:
        return self.completion.params

    def finish(self, tokens_prefilled: int) -> None:
        self.future.set_result(self.completion.generation(tokens_prefilled))


class InProcessEngine(Engine):
    """Steps run in the loop's own thread. Requests that are made together are so always batched together."""

    def __init__(self, stop_rules: StopRules) -> None:
        self.stop_rules = stop_rules
        self._unanswered: set[Request] = set()
        self._stepping: asyncio.Task[None] | None = None

    def add(self, request: Request) -> None:
        raise NotImplementedError

    def step(self) -> None:
        """Brings some requests closer to their end, and drops those that are cancelled."""
        raise NotImplementedError

    async def generate(
        self, prompt: np.ndarray, params: SamplingParams, images: Sequence[ImageSpan] = ()
    ) -> Generation:
        loop = asyncio.get_running_loop()
        request = Request(prompt, images, Completion(params, self.stop_rules), loop.create_future())
        self.add(request)
        self._unanswered.add(request)
        if self._stepping is None or self._stepping.done():
            self._stepping = loop.create_task(self._step_until_idle())
        try:
            return await request.future
        finally:
            self._unanswered.remove(request)

    async def _step_until_idle(self) -> None:
        while True:
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)
            if not self._unanswered:
                return
            try:
                with torch.no_grad():
                    self.step()
            except Exception as error:
                for request in self._unanswered:
                    if not request.future.done():
                        request.future.set_exception(error)
