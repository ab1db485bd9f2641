"""Credits what an evaluation's passes measure to the rows that it came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from surefoot.algorithms import Term
from surefoot.algorithms.base import Loss
from surefoot.batch import Batch, Scores
from surefoot.groups import Group
from surefoot.parallel.world import World
from surefoot.runs.row_scores import Measure

_FIGURES = {"accuracy": "score", "token_loss": "loss", "teacher_kl": "teacher_kl", "margin": "margin"}
"""The per-row figure that each metric of a loss term is reported as."""


@dataclass
class RowTally:
    """Accumulates an evaluation's metrics by row index. A pass that is run twice, or by two workers, counts once."""

    indices: dict[int, int]
    """Each row's index, by the `id` of its example on this worker."""
    sums: dict[tuple[int, str, Any], tuple[float, int]] = field(default_factory=dict)
    """A total and a count, by row, figure, and the reply or pair within the row."""
    misses: dict[int, list[int]] = field(default_factory=dict)
    """By row: the places among its trained tokens at which another token is likelier."""

    @classmethod
    def of(cls, groups: Sequence[Group]) -> Self:
        return cls({id(group.example): index for index, group in enumerate(groups)})

    def watching(self, term: Term) -> Term:
        def loss(batch: Batch, scores: Scores) -> Loss:
            value, metrics = term.loss(batch, scores)
            for name, figure in _FIGURES.items():
                if name in metrics:
                    self._add(term, batch, figure, metrics[name])
            return value, metrics

        return replace(term, loss=loss, weight=0.0)

    def _add(self, term: Term, batch: Batch, figure: str, values: Tensor) -> None:
        rows = [self.indices.get(id(term.groups[index].example), -1) for index, _ in batch.keys]
        parts: Sequence[Tensor]
        if term.paired and len(values) == len(batch.pairs):
            for (better, worse), value in zip(batch.pairs.tolist(), values.tolist(), strict=True):
                self.sums[rows[better], figure, (batch.keys[better], batch.keys[worse])] = (value, 1)
            return
        if len(values) == len(batch.keys):
            parts = values.cpu().split(1)
        elif len(values) == len(batch.targets):
            parts = values.cpu().split(batch.lengths.tolist())
        else:
            return  # A class of the user's counts something else.
        for row, key, part in zip(rows, batch.keys, parts, strict=True):
            self.sums[row, figure, key] = (part.double().sum().item(), len(part))
            if term.hits:
                self.misses[row] = (part == 0).nonzero()[:, 0].tolist()

    def gather(self, world: World) -> None:
        for other in world.all_gather_object(self):
            self.sums |= other.sums
            self.misses |= other.misses

    def figures_by_row(self) -> dict[int, dict[str, Measure]]:
        totals: dict[tuple[int, str], tuple[float, int]] = {}
        for (row, figure, _), (total, count) in self.sums.items():
            earlier_total, earlier_count = totals.get((row, figure), (0.0, 0))
            totals[row, figure] = (earlier_total + total, earlier_count + count)
        figures: dict[int, dict[str, Measure]] = {}
        for (row, figure), (total, count) in totals.items():
            if count and math.isfinite(total):
                figures.setdefault(row, {})[figure] = Measure(total / count, count)
        return figures
