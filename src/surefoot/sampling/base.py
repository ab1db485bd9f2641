"""What every engine does: token ids in, token ids and their log-probs out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from torch import Tensor

from surefoot.groups import Completion, Picture
from surefoot.models.model import Model


class Request(NamedTuple):
    prompt: np.ndarray
    keys: Sequence[int]
    """One per completion. It fixes that completion's randomness."""
    max_tokens: int
    pictures: Sequence[Picture] = ()


Deliver = Callable[[int, int, Completion], None]
"""Takes (request, sibling, completion) as soon as each is finished, so that grading overlaps sampling."""


class Sampler:
    def serving(self, model: Model, instead: Mapping[str, Tensor] | None = None) -> AbstractContextManager[Model]:
        """Gets the model's weights, or some given `instead`, to where it samples. All workers enter together."""
        return model.unsharded(instead)

    def generate(self, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool = False) -> None:
        """Samples from a `model` that is being served, with its temperature and banned ids, and no other worker."""
        raise NotImplementedError

    def shrink(self) -> bool:
        """Uses less memory from now on, if it can."""
        return False

    def close(self) -> None:
        """Ends what it started."""


class Draft:
    """A completion while it grows."""

    def __init__(self, limit: int, stop_ids: frozenset[int]) -> None:
        self.limit, self.stop_ids = limit, stop_ids
        self.tokens: list[int] = []
        self.logprobs: list[float] = []

    def extend(self, token: int, logprob: float) -> Completion | None:
        """The finished completion, if this draw ends it."""
        finite = logprob > -1e29
        if finite:
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token not in self.stop_ids and len(self.tokens) < self.limit:
                return None
        return Completion(
            np.array(self.tokens, np.int32),
            np.ones(len(self.tokens), bool),
            "nonfinite" if not finite else "end" if token in self.stop_ids else "length",
            columns={"sampler": np.array(self.logprobs, np.float32)},
        )
