"""The workers of a run, as one of them sees them. With one process, every collective is the identity."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from surefoot.errors import InputError, RunError

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """The workers that share each micro-batch under sequence parallelism."""

    index: int = 0
    count: int = 1
    rank: int = 0
    size: int = 1
    smallest: int = 1
    group: Any = None


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    team: Team = Team()

    @classmethod
    def of_process_group(cls, device: torch.device, sequence: int, timeout: float) -> "World":
        """Workers left over by `sequence` join the teams, so that any number of them can be used."""
        rank, size = dist.get_rank(), dist.get_world_size()
        count = max(1, size // sequence)
        team = Team(rank, size)
        for index in range(count if count < size else 0):
            members = list(range(index * size // count, (index + 1) * size // count))
            group = dist.new_group(members, timedelta(seconds=timeout))
            if rank in members:
                team = Team(index, count, members.index(rank), len(members), size // count, group)
        return cls(device, rank, size, team)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, item: T) -> list[T]:
        """Every worker's item, in rank order, on every worker."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_each(self, tensors: list[Tensor]) -> None:
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors if self.size > 1]:
            pending.wait()

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def share(self, count: int) -> range:
        """This worker's part of `count` items."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def together(self, action: Callable[[], T]) -> list[T]:
        """Runs `action` on every worker. If one refuses, all raise its error, so that none is left waiting."""
        try:
            outcome: Any = action()
        except (InputError, RunError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return outcomes

    def on_leader(self, action: Callable[[], T]) -> T:
        """Runs `action` on the first worker, and gives its result or error to all."""
        outcomes: list[Any] = self.together(action if self.leads else lambda: None)
        return outcomes[0]


def check_collectives(world: World) -> None:
    """Broken peer-to-peer copies deliver wrong numbers without an error, so each kind of transfer is tried first."""
    if world.size == 1:
        return
    count = world.size * (2**18 // world.size + 1)
    pattern = (torch.arange(count, device=world.device) % 251).float()
    ranks = torch.arange(world.size, device=world.device).float()
    own, total = pattern + world.rank, pattern * world.size + ranks.sum()
    part = slice(world.rank * count // world.size, (world.rank + 1) * count // world.size)
    gathered = [torch.empty_like(own[part]) for _ in range(world.size)]
    dist.all_gather(gathered, own[part])
    scattered = torch.empty_like(own[part])
    dist.reduce_scatter(scattered, list(own.clone().chunk(world.size)))
    exchanged = torch.empty_like(own)
    dist.all_to_all_single(exchanged, own)
    results = {
        "all-reduce": (world.sum(own.clone()), total),
        "all-gather": (torch.stack(gathered), pattern.view(world.size, -1) + ranks[:, None]),
        "reduce-scatter": (scattered, total[part]),
        "all-to-all": (exchanged.view(world.size, -1), pattern[part] + ranks[:, None]),
    }
    wrong = [name for name, (got, expected) in results.items() if not torch.equal(got, expected)]
    faults = [f"{', '.join(names)} on worker {rank}" for rank, names in enumerate(world.gather(wrong)) if names]
    if faults:
        raise RunError(
            f"The workers cannot exchange tensors correctly: wrong values from {'; '.join(faults)}. Between GPUs this "
            "is usually broken peer-to-peer copying: try NCCL_P2P_DISABLE=1, and check the IOMMU and ACS settings. "
            "Between machines, check NCCL_SOCKET_IFNAME and the network."
        )
