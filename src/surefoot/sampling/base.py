"""What every engine does: token ids in, token ids and their log-probs out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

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


class Sampler(Protocol):
    def generate(self, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool = False) -> None:
        """Samples from the unsharded `model`, with its temperature and banned ids."""

    def shrink(self) -> bool:
        """Uses less memory from now on, if it can."""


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
