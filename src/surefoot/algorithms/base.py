"""What an algorithm is: pure functions of groups and tensors, with no device, rank, model or I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from surefoot.batch import Batch, Scores
from surefoot.config import Config
from surefoot.groups import Group

Loss = tuple[Tensor, dict[str, Tensor]]
"""A micro-batch's summed loss, and metrics with one number per token or pair, which the learner averages."""
Forward = Callable[[Sequence[Group], Mapping[str, str]], list[Group]]
"""Adds columns to groups, each with the log-probs or values of the role that it names."""


@dataclass(frozen=True)
class Term:
    """One part of an update's objective: `weight` x (`loss` summed over `groups`) / `count`."""

    name: str
    """The name of the metric under which the term's loss is logged."""
    role: str
    """The model that the term trains: `policy`, `critic`, or `student` (the policy, scored against a teacher)."""
    groups: Sequence[Group]
    count: float
    """The loss's divisor, counted over all of `groups` so that micro-batches and workers do not change the result."""
    loss: Callable[[Batch, Scores], Loss]
    """Gives a micro-batch's summed loss, and metrics with one number per token or pair."""
    weight: float = 1.0
    """The term's weight in the objective. With 0, the term is measured and not trained."""
    paired: bool = False
    """Whether the loss compares siblings, which then meet in one micro-batch as `batch.pairs`.

    It must be a sum over those pairs, since a reply comes once for each of its pairs if its group is too large.
    """
    hits: bool = False
    """Whether the scores say if each target is the likeliest token, in place of its log-prob."""
    per_token: bool = False
    """Whether the loss looks at each token alone, so that the parts of a large tree need not be scored twice."""


class Algorithm:
    """Turns a step's groups into an objective. Subclass it, and name your class in `algorithm_class`."""

    encoding = "prompt"
    """The method of `data.encode.Encoder` that makes a group of a row."""
    context: int | None = None
    """The most tokens that a sequence may have. It is set once the model is known."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.columns: dict[str, str] = {}
        """The columns that the algorithm needs without a gradient, each mapped to the role that scores it."""
        self.state: dict[str, float] = {}
        """The state of the adaptive KL and entropy controllers. It is saved in checkpoints and logged each step."""

    def add_columns(self, groups: list[Group], forward: Forward) -> list[Group]:
        """Adds the log-prob and value columns to a step's groups, before anything else is done with them."""
        return forward(groups, self.columns)

    def advantages(self, groups: list[Group], step: int) -> tuple[list[Group], dict[str, float]]:
        """Adds columns to a step's groups, and returns metrics. Trajectories that `is_remote` are left to their owner.

        A class from `algorithm_class` always gets every trajectory in full.
        """
        return groups, {}

    def normalize(self, groups: list[Group]) -> tuple[list[Group], dict[str, float]]:
        """Normalises advantages over the whole step. By then every worker has each trajectory's `summary`."""
        return groups, {}

    def terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        """Returns the loss terms that make up one optimizer update's objective."""
        raise NotImplementedError

    def evaluation_terms(self, groups: Sequence[Group]) -> list[Term]:
        """Returns the terms that measure `accuracy` on held-out replies."""
        return self.terms(groups, 0)

    def should_stop_updates(self, metrics: Mapping[str, float]) -> bool:
        """Whether to drop the optimizer update that measured `metrics`, and the training step's later updates."""
        return False

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Updates the adaptive controllers from a step's metrics."""
