"""What every engine does: token ids in, token ids and their log-probs out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from surefoot.groups import ImageSpan, Trajectory
from surefoot.models.model import Model


class GenerationRequest(NamedTuple):
    prompt: np.ndarray
    seeds: Sequence[int]
    """One per completion. It fixes that completion's randomness."""
    max_tokens: int
    images: Sequence[ImageSpan] = ()


OnFinished = Callable[[int, int, Trajectory], None]
"""Takes (request, sibling, completion) as soon as each is finished, so that grading overlaps sampling."""


class Engine:
    def serving(
        self, model: Model, weight_overrides: Mapping[str, Tensor] | None = None
    ) -> AbstractContextManager[Model]:
        """Gets the model's weights, or their overrides, to where it samples. All workers enter together."""
        return model.unsharded(weight_overrides)

    def generate(
        self, model: Model, requests: Sequence[GenerationRequest], on_finished: OnFinished, greedy: bool = False
    ) -> None:
        """Samples from a `model` that is being served, with its temperature and banned ids, and no other worker."""
        raise NotImplementedError

    def shrink(self) -> bool:
        """Uses less memory from now on, if it can."""
        return False

    def close(self) -> None:
        """Ends what it started."""


class SequenceState:
    """A completion while it grows."""

    def __init__(self, limit: int, stop_ids: frozenset[int]) -> None:
        self.limit = limit
        self.stop_ids = stop_ids
        self.tokens: list[int] = []
        self.logprobs: list[float] = []

    def extend(self, token: int, logprob: float) -> Trajectory | None:
        """The finished completion, if this draw ends it."""
        is_finite = logprob > -1e29
        if not is_finite:
            return self._finish("nonfinite")
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.stop_ids:
            return self._finish("end")
        if len(self.tokens) >= self.limit:
            return self._finish("length")
        return None

    def _finish(self, stop: Literal["end", "length", "nonfinite"]) -> Trajectory:
        tokens = np.array(self.tokens, np.int32)
        columns = {"sampler": np.array(self.logprobs, np.float32)}
        return Trajectory(tokens, np.ones(len(tokens), bool), stop, columns=columns)
