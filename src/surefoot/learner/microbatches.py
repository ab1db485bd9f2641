"""Plans a model's passes over some groups, and gives this worker its micro-batches."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from surefoot import device
from surefoot.batch import Batch, ModelInput, Scores
from surefoot.errors import RunError, first_line, log
from surefoot.groups import Group, Key
from surefoot.models.model import Model
from surefoot.packing.pack import dummy_input, pack
from surefoot.packing.planner import GroupShape, Plan, num_passes, plan_micro_batches
from surefoot.packing.tree import shared_prompt_len
from surefoot.parallel import exchange
from surefoot.parallel.world import World

T = TypeVar("T")
R = TypeVar("R")


class OutOfMemoryInCollective(RuntimeError):
    """An out-of-memory error while other workers wait in a collective. The run must restart with a smaller budget."""

    def __init__(self, budget: int, cause: str) -> None:
        super().__init__(f"it ran out of memory ({cause}); batch.tokens is halved to {budget}")
        self.budget = budget


@dataclass(frozen=True)
class MicrobatchSchedule:
    """The plan of one model's micro-batches over some groups. This worker holds the tokens of its own part."""

    groups: Sequence[Group]
    plan: Plan
    world: World
    paired: bool
    lockstep: bool

    def batches(self) -> Iterator[Batch]:
        for micro_batch in self.plan[self.world.dp_rank]:
            yield pack(self.groups, micro_batch, self.world.device, self.paired)

    @property
    def num_passes(self) -> int:
        """The number of forward passes on this worker, dummies included."""
        counts = [sum(map(num_passes, micro_batches)) for micro_batches in self.plan]
        if self.lockstep:
            return max(counts)
        return counts[self.world.dp_rank]

    def dummy_inputs(self) -> Iterator[ModelInput]:
        """Yields the dummy inputs that this worker runs after its batches, to join the others' collectives."""
        for _ in range(self.num_passes - sum(map(num_passes, self.plan[self.world.dp_rank]))):
            yield dummy_input(self.world.device)

    def split_only(self) -> "MicrobatchSchedule":
        """Returns the schedule with only the micro-batches that take several forward passes."""
        plan = []
        for micro_batches in self.plan:
            plan.append([micro_batch for micro_batch in micro_batches if num_passes(micro_batch) > 1])
        return replace(self, plan=plan)

    def forward(self, model: Model, hits: bool = False, router: bool = False) -> Iterator[tuple[Batch, Scores]]:
        """Runs the model on this worker's micro-batches without a gradient, and yields each with its scores."""
        for batch in self.batches():
            with torch.no_grad():
                parts = [model.score(model_input, hits, router) for model_input in batch.inputs]
            yield batch, batch.join(parts)
        for model_input in self.dummy_inputs():
            with torch.no_grad():
                model.score(model_input, hits, router)
        model.backbone.drop_gathered()


@dataclass
class MicrobatchRunner:
    world: World
    budget: int
    """The most tokens in one forward pass on one worker."""
    longest: int
    """The length of the longest sequence or pair. No smaller budget saves memory."""
    lockstep: bool
    """Whether passes contain collectives, under sharding or sequence parallelism."""

    def schedule(self, groups: Sequence[Group], packed: bool, paired: bool = False) -> MicrobatchSchedule:
        """Plans the micro-batches, and fetches this worker's trajectories. All workers call this together."""
        world = self.world
        plan = plan_micro_batches(
            [GroupShape.of(group) for group in groups],
            world.dp_size,
            self.budget * world.cp_size,
            paired=paired,
            packed=packed,
            prefix_len=shared_prompt_len(groups),
        )
        wanted = []
        for micro_batches in plan:
            keys: set[Key] = set()
            for micro_batch in micro_batches:
                for item in micro_batch:
                    keys.update((item.group, sibling) for sibling in item.siblings)
            wanted += [keys] * world.cp_size
        return MicrobatchSchedule(exchange.fetch(world, groups, wanted), plan, world, paired, self.lockstep)

    def run_within_memory(self, plan: Callable[[], T], work: Callable[[T], R]) -> R:
        """Does `work(plan())`, from the start with half the token budget whenever a worker runs out of memory.

        Only `plan` may contain collectives of its own, since a worker may leave `work` at any point.
        """
        while True:
            planned = plan()
            results = []
            failure = None
            try:
                results.append(work(planned))
            except Exception as error:
                if not device.is_out_of_memory(error):
                    raise
                failure = first_line(error)
            if failure and self.lockstep:
                raise OutOfMemoryInCollective(self._halved_budget(failure), failure)
            failure = next(filter(None, self.world.all_gather_object(failure)), None)
            if failure is None:
                return results[0]
            self.budget = self._halved_budget(failure)
            log.warning(f"Out of memory: doing the pass again with batch.tokens={self.budget}. The result is the same.")
            gc.collect()
            device.empty_cache()

    def add_column(self, groups: Sequence[Group], name: str, model: Model) -> list[Group]:
        """Adds a column with the model's log-prob or value for each loss token, on the workers that hold the group."""

        def score(schedule: MicrobatchSchedule) -> dict[Key, torch.Tensor]:
            values: dict[Key, torch.Tensor] = {}
            for batch, scores in schedule.forward(model):
                parts = scores.values.cpu().split(batch.lengths.tolist())
                values.update(zip(batch.keys, parts, strict=True))
            return values

        values = self.run_within_memory(lambda: self.schedule(groups, model.is_packed), score)
        if self.world.cp_rank > 0:  # All that share a micro-batch have the same values.
            values = {}
        columns = exchange.send_to_owners(self.world, groups, {key: part.numpy() for key, part in values.items()})
        scored = []
        for index, group in enumerate(groups):
            if exchange.is_held(self.world, group):
                trajectories = []
                for sibling, trajectory in enumerate(group.trajectories):
                    trajectories.append(trajectory.with_columns(**{name: columns[index, sibling]}))
                group = group.with_trajectories(trajectories)
            scored.append(group)
        return scored

    def _halved_budget(self, failure: str) -> int:
        if self.budget * self.world.cp_size <= self.longest // 2:
            raise RunError(
                f"Out of memory with batch.tokens={self.budget}, where long sequences already run alone. Try "
                f"batch.recompute=true, lora.rank=16, parallel.shard=full or parallel.sequence=2. ({failure})"
            )
        return max(1, self.budget // 2)
