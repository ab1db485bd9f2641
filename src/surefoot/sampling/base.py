"""The interface of every sampling engine: token ids in, token ids and their log-probs out."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from torch import Tensor

from surefoot.groups import ImageSpan
from surefoot.models.model import Model
from surefoot.sampling.grammar import Grammar

T = TypeVar("T")

FinishReason = Literal["stop_token", "stop_string", "length", "nonfinite", "grammar"]
"""Why a completion ended. With `grammar`, its parser has met a limit, and the reply counts as cut off."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    seed: int
    """The seed that, with a token's position, fixes that token's draw."""
    max_tokens: int
    temperature: float = 1.0
    """The sampling temperature. 0 takes the likeliest token, and gives its log-prob at temperature 1."""
    top_k: int = 0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    group: int = 0
    """An id shared by requests that are likely to be alike, such as siblings. It changes speed, never the sample."""
    on_tokens: Callable[[list[int]], None] | None = None
    """A callback that gets the completion's tokens whenever it has grown and has not ended."""
    earlier: tuple[int, ...] = ()
    """The prompt's last tokens, if they begin this reply. Positions count them, and a stop string may start there."""
    grammar: Grammar | None = None
    follows: int = 0
    """The seed of the reply that this one follows in its conversation. Under `rollout.carry` they share a limit."""

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


@dataclass(frozen=True, slots=True)
class Generation:
    tokens: np.ndarray
    """The sampled ids, including the stop token or the token in which a stop string ends."""
    logprobs: np.ndarray
    finish_reason: FinishReason
    num_kept: np.ndarray | None = None
    """How many tokens top-k or top-p kept at each draw, if the engine reports it."""
    tokens_prefilled: int = 0
    """How many tokens the engine prefilled for this request, not counting prefix cache hits."""
    experts: np.ndarray | None = None  # [tokens, routers, k]
    """The experts chosen in the forward pass that sampled each token, if they were recorded."""
    steps: np.ndarray | None = None
    """The training step that drew each token, under `rollout.carry`."""
    allowed: np.ndarray | None = None
    """Under a grammar, the `Mask` of each draw."""

    def arrays(self) -> dict[str, Any]:
        """Returns the fields that have an entry for each token."""
        names = ("tokens", "logprobs", "num_kept", "experts", "steps", "allowed")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def columns(self) -> dict[str, np.ndarray]:
        """Returns a completion's per-token arrays besides its ids, by their names in `Trajectory.columns`."""
        columns = {"sampler": self.logprobs, "num_kept": self.num_kept, "experts": self.experts, "step": self.steps}
        columns["allowed"] = self.allowed
        return {name: column for name, column in columns.items() if column is not None}


class Engine:
    """A sampling engine that lasts for the run. While `serving`, it takes requests at any time, on one event loop."""

    continues_grammars = True
    """Whether a reply under a grammar can go on from `earlier` tokens."""
    decode_passes = 0
    """How many passes of the model the engine has run, or 0 if it cannot tell."""

    def update_weights(self, model: Model, weight_overrides: Mapping[str, Tensor] | None = None) -> None:
        """Syncs the model's weights, or their overrides, to the sampling engine. All workers call this together."""
        raise NotImplementedError

    async def generate(
        self, prompt: np.ndarray, params: SamplingParams, images: Sequence[ImageSpan] = ()
    ) -> Generation:
        """Samples one completion, never with the model's banned ids. It needs no other worker."""
        raise NotImplementedError

    def sleep(self) -> None:
        """Frees the engine's memory for the trainer until the next weight update. All workers call this together."""
        raise NotImplementedError

    def close(self) -> None:
        """Stops any processes and threads that the engine started."""

    @contextmanager
    def serving(self, model: Model, weight_overrides: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        self.update_weights(model, weight_overrides)
        yield
        self.sleep()  # Not after an error, since the other workers would not join it.


class EventLoop:
    """An event loop that runs only when asked, so that its tasks can wait from one call to the next."""

    def __init__(self) -> None:
        # With a factory, the thread's own loop stays set, which `asyncio.run` would unset.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine in this thread, or in a new one if this thread has a running loop, as in a notebook."""
        if not _has_running_loop():
            return self._runner.run(coroutine)
        loop = self._runner.get_loop()
        task = loop.create_task(coroutine)
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            except KeyboardInterrupt:
                loop.call_soon_threadsafe(task.cancel)
                raise

    def close(self) -> None:
        if not _has_running_loop():
            self._runner.close()
            return
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._runner.close).result()


def run_to_completion(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on an event loop of its own."""
    with closing(EventLoop()) as loop:
        return loop.run(coroutine)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
