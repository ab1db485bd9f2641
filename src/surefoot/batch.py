"""One forward pass: what goes in (`Batch`) and what comes out (`Scores`)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from surefoot.groups import Picture


class Span(NamedTuple):
    """Who attends to whom in a stretch of the flat row: a causal prompt, then tails that see it and themselves."""

    prompt: int
    tails: tuple[int, ...] = ()
    opening: int = 0
    """Its prompt begins with so many of the row's first tokens, which are not fed again or counted in `prompt`."""

    @property
    def size(self) -> int:
        return self.prompt + sum(self.tails)


class Placed(NamedTuple):
    """A picture in the flat row. It may move the positions of the tokens after it, up to `reach`."""

    picture: Picture
    start: int
    reach: int


@dataclass(frozen=True)
class Batch:
    """Groups packed into one row without padding. Only `parallel.pack` builds it.

    An action is a trained token. Completions are numbered in the order of `keys`.
    """

    tokens: Tensor
    positions: Tensor
    spans: tuple[Span, ...]
    sources: Tensor
    """Per action: the place in `tokens` whose output predicts it."""
    targets: Tensor
    """Per action: its id."""
    owners: Tensor
    """Per action: its completion."""
    columns: Mapping[str, Tensor]
    """Per action: the completions' columns."""
    lengths: Tensor
    """Per completion: its number of actions."""
    pairs: Tensor
    """Rows of (better, worse) completion, for algorithms that compare them."""
    keys: tuple[tuple[int, int], ...]
    """Per completion: (group, sibling). Empty for filler."""
    pictures: tuple[Placed, ...] = ()

    def sum_by_completion(self, per_action: Tensor) -> Tensor:
        return per_action.new_zeros(len(self.lengths)).index_add(0, self.owners, per_action)


class Scores(NamedTuple):
    values: Tensor
    """Per action: the log-prob from a language model, or the output of a scalar head."""
    entropy: Tensor
    """Per action; zero from a scalar head."""
    balance: Tensor | None = None
    """Per action, from a mixture of experts: its part of its completion's load-balancing loss."""
