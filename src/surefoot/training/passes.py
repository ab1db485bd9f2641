"""Runs a model over groups, in the micro-batches that the planner gives this worker."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from surefoot.batch import Batch
from surefoot.errors import RunError, first_line, log
from surefoot.groups import Group, common_opening
from surefoot.models.model import Model
from surefoot.parallel.pack import pack, shape_of
from surefoot.parallel.plan import plan
from surefoot.parallel.world import World

T = TypeVar("T")


class OutOfMemoryInCollective(RuntimeError):
    """The other workers are waiting inside a collective, so only a restart can go on, with this smaller budget."""

    def __init__(self, budget: int) -> None:
        super().__init__(f"it ran out of memory; batch.tokens is halved to {budget}")
        self.budget = budget


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@dataclass
class Passes:
    world: World
    budget: int
    longest: int
    """Tokens of the longest sequence or pair. No smaller budget saves memory."""
    lockstep: bool
    """Whether passes contain collectives, under sharding or sequence parallelism."""

    def batches(self, groups: Sequence[Group], model: Model, paired: bool = False) -> Iterator[Batch]:
        team = self.world.team
        shapes = [shape_of(group) for group in groups]
        opening = min((common_opening(groups[0], group) for group in groups), default=0)
        budget = self.budget * team.smallest
        own = plan(shapes, team.count, budget, paired=paired, packed=model.network.packed, opening=opening)
        return (pack(groups, pieces, self.world.device, paired) for pieces in own[team.index])

    def add_columns(self, groups: list[Group], models: Mapping[str, Model]) -> list[Group]:
        for name, model in models.items():
            columns = self.column(groups, model)
            groups = [
                group.with_completions(
                    each.with_columns(**{name: columns[index, sibling]})
                    for sibling, each in enumerate(group.completions)
                )
                for index, group in enumerate(groups)
            ]
        return groups

    @torch.no_grad()
    def column(self, groups: Sequence[Group], model: Model) -> dict[tuple[int, int], np.ndarray]:
        """The model's value for each trained token, by (group, sibling), on every worker."""

        def score() -> dict[tuple[int, int], np.ndarray]:
            found = {}
            for batch in self.batches(groups, model):
                values = model.score(batch).values.cpu().split(batch.lengths.tolist() or [0])
                found.update({key: part.numpy() for key, part in zip(batch.keys, values, strict=False)})
            return found

        own = self.within_memory(score)
        model.network.release()
        return {key: part for found in self.world.gather(own) for key, part in found.items()}

    def within_memory(self, work: Callable[[], T]) -> T:
        """Does `work`, from its start again with half the budget whenever a worker runs out of memory."""
        while True:
            results, failure = [], None
            try:
                results.append(work())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failure = first_line(error)
            if failure and self.lockstep:
                raise OutOfMemoryInCollective(self._halved(failure))
            failure = next(filter(None, self.world.gather(failure)), None)
            if failure is None:
                return results[0]
            self.budget = self._halved(failure)
            log.warning(f"Out of memory: doing the pass again with batch.tokens={self.budget}. The result is the same.")
            gc.collect()
            torch.cuda.empty_cache()

    def _halved(self, failure: str) -> int:
        if self.budget * self.world.team.smallest <= self.longest // 2:
            raise RunError(
                f"Out of memory with batch.tokens={self.budget}, where long sequences already run alone. Try "
                f"batch.recompute=true, lora.rank=16, parallel.shard=full or parallel.sequence=2. ({failure})"
            )
        return self.budget // 2 or 1
