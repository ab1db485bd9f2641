"""The workers of a run, as one of them sees them. With one process, every collective is the identity."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from surefoot.errors import InputError, RunError
from surefoot.internals import set_collective_timeout

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    mesh: DeviceMesh | None = None
    """The mesh of all workers, over which weights are sharded. None without a process group."""
    cp_mesh: DeviceMesh | None = None
    """The workers that share this one's micro-batches under context (sequence) parallelism, if there are others."""

    @classmethod
    def of_process_group(cls, device: torch.device, sequence: int, timeout: float) -> "World":
        size = dist.get_world_size()
        mesh = init_device_mesh(device.type, (size,), mesh_dim_names=("dp_cp",))
        cp_size = group_size(size, sequence)
        cp_mesh = None
        if cp_size > 1:
            cp_mesh = init_device_mesh(device.type, (size // cp_size, cp_size), mesh_dim_names=("dp", "cp"))["cp"]
            set_collective_timeout(cp_mesh.get_group(), timeout)
        return cls(device, dist.get_rank(), size, mesh, cp_mesh)

    def expert_mesh(self, asked: int, timeout: float) -> DeviceMesh | None:
        """Builds the (`replica`, `ep`) mesh, whose `ep` axis exchanges tokens. All workers call this together."""
        size = group_size(self.size, asked)
        if size == 1:
            return None
        mesh = init_device_mesh(self.device.type, (self.size // size, size), mesh_dim_names=("replica", "ep"))
        for group in mesh.get_all_groups():
            set_collective_timeout(group, timeout)
        return mesh

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cp_size(self) -> int:
        if self.cp_mesh is None:
            return 1
        return self.cp_mesh.size()

    @property
    def cp_rank(self) -> int:
        return self.rank % self.cp_size

    @property
    def dp_size(self) -> int:
        return self.size // self.cp_size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.cp_size

    def all_gather_object(self, item: T) -> list[T]:
        """Returns every worker's item, in rank order, on every worker."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def all_to_all(self, outgoing: list[T]) -> list[T]:
        """Sends `outgoing[r]` to rank r, and returns what each rank sent here. A worker's own item is not copied."""
        if self.size == 1:
            return outgoing
        payloads = [pickle.dumps(item if rank != self.rank else None) for rank, item in enumerate(outgoing)]
        sent_sizes = torch.tensor([len(payload) for payload in payloads], device="cpu")
        received_sizes = torch.empty_like(sent_sizes)
        dist.all_to_all_single(received_sizes, sent_sizes)
        sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8)
        received = sent.new_empty(int(received_sizes.sum()))
        dist.all_to_all_single(received, sent, received_sizes.tolist(), sent_sizes.tolist())
        incoming = [pickle.loads(part.numpy().data) for part in received.split(received_sizes.tolist())]
        incoming[self.rank] = outgoing[self.rank]
        return incoming

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_each(self, tensors: list[Tensor]) -> None:
        if self.size == 1:
            return
        reductions = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        for reduction in reductions:
            reduction.wait()

    def any(self, flag: bool) -> bool:
        return any(self.all_gather_object(flag))

    def local_range(self, count: int) -> range:
        """Returns the range of indices that is this worker's even share of `count` items."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def rank_of(self, item: int, count: int) -> int:
        """Returns the rank that gets index `item` when `count` items are split evenly and in order among workers."""
        return ((item + 1) * self.size - 1) // count

    def on_all(self, action: Callable[[], T]) -> list[T]:
        """Runs `action` on every worker. If one refuses, all raise its error, so that none is left waiting."""
        try:
            outcome: Any = action()
        except (InputError, RunError, OSError) as error:
            outcome = error
        outcomes = self.all_gather_object(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on the first worker, and gives its result or error to all."""
        outcomes: list[Any] = self.on_all(action if self.is_main else lambda: None)
        return outcomes[0]


def group_size(workers: int, asked: int) -> int:
    """Returns the smallest divisor of `workers` that is at least `asked`, so that no worker is left idle."""
    for size in range(asked, workers):
        if workers % size == 0:
            return size
    return workers


def check_collectives(world: World) -> None:
    """Checks each collective on known values, since broken peer-to-peer copies give wrong numbers and no error."""
    if world.size == 1:
        return
    count = world.size * (2**18 // world.size + 1)
    pattern = (torch.arange(count, device=world.device) % 251).float()
    ranks = torch.arange(world.size, device=world.device).float()
    own = pattern + world.rank
    total = pattern * world.size + ranks.sum()
    part = slice(world.rank * count // world.size, (world.rank + 1) * count // world.size)
    gathered = [torch.empty_like(own[part]) for _ in range(world.size)]
    dist.all_gather(gathered, own[part])
    scattered = torch.empty_like(own[part])
    dist.reduce_scatter(scattered, list(own.clone().chunk(world.size)))
    exchanged = torch.empty_like(own)
    dist.all_to_all_single(exchanged, own)
    results = {
        "all-reduce": (world.all_reduce(own.clone()), total),
        "all-gather": (torch.stack(gathered), pattern.view(world.size, -1) + ranks[:, None]),
        "reduce-scatter": (scattered, total[part]),
        "all-to-all": (exchanged.view(world.size, -1), pattern[part] + ranks[:, None]),
    }
    wrong = [name for name, (got, expected) in results.items() if not torch.equal(got, expected)]
    faults = [
        f"{', '.join(names)} on worker {rank}" for rank, names in enumerate(world.all_gather_object(wrong)) if names
    ]
    if faults:
        raise RunError(
            f"The workers cannot exchange tensors correctly: wrong values from {'; '.join(faults)}. Between GPUs this "
            "is usually broken peer-to-peer copying: try NCCL_P2P_DISABLE=1, and check the IOMMU and ACS settings. "
            "Between machines, check NCCL_SOCKET_IFNAME and the network."
        )
