"""What an algorithm is: pure functions of groups and tensors, with no device, rank, model or I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.groups import Group

Loss = tuple[Tensor, dict[str, Tensor]]
"""A micro-batch's summed loss, and metrics with one number per token or pair, which the learner averages."""


@dataclass(frozen=True)
class Term:
    """One part of an update's objective: `weight` x (`loss` summed over `groups`) / `count`."""

    name: str
    role: str
    groups: Sequence[Group]
    count: float
    loss: Callable[[Batch, Scores], Loss]
    weight: float = 1.0
    """0 only measures."""
    paired: bool = False
    """Whether the loss compares siblings, which then meet in one micro-batch as `batch.pairs`."""
    hits: bool = False
    """Score whether each target is the likeliest token, in place of its log-prob."""


class Algorithm:
    encoding = "prompt"
    """The method of `data.encode.Encoder` that makes a group of a row."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.columns: dict[str, str] = {}
        """The frozen columns that it needs, each with the role that scores it."""
        self.state: dict[str, float] = {}
        """What its controllers remember. Saved in checkpoints, and recorded with each step."""

    def advantages(self, groups: list[Group], step: int) -> tuple[list[Group], dict[str, float]]:
        """Sees a whole step's groups, with their frozen columns. Returns them ready for `terms`, and metrics."""
        return groups, {}

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        """The objective of one update."""
        raise NotImplementedError

    def evaluation_terms(self, groups: Sequence[Group]) -> list[Term]:
        """Terms that measure `accuracy` on held-out replies."""
        return self.terms(groups, 0)

    def has_gone_far_enough(self, metrics: Mapping[str, float]) -> bool:
        """Whether to drop the update that measured `metrics`, and the rest of its step."""
        return False

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Moves the controllers after a step."""
