"""Puts a model's weights where they belong: on the device, in their precision, and sharded by FSDP2 if asked."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from surefoot.device import is_gpu
from surefoot.parallel.world import World


@dataclass(frozen=True)
class Placement:
    world: World
    dtype: torch.dtype = torch.float32
    """The precision of the computation and of frozen weights. Trained weights are fp32."""
    shard: str = "none"
    offload: bool = False
    expert_mesh: DeviceMesh | None = None
    """The mesh for expert parallelism, under which a sharded model's experts stay divided while they run."""

    def shards(self, model: nn.Module) -> bool:
        trained = any(weight.requires_grad for weight in model.parameters())
        return self.shard == "full" or self.offload or (self.shard == "optimizer" and trained)

    def place(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        in_fp32: Collection[str] = (),
        experts: Collection[str] = (),
    ) -> None:
        """Moves, casts and shards the weights block by block, so that a worker holds one whole block at a time."""
        sharded = self.shards(model)
        divided = set()
        if sharded and self.expert_mesh:
            divided = {self._divide(model, name) for name in experts}
        wide = {weight for name, weight in model.named_parameters() if weight.requires_grad or name in in_fp32}
        for unit in (*blocks, model):
            for weight in unit.parameters():
                if not is_sharded(weight) and weight.is_floating_point():
                    dtype = torch.float32 if weight in wide else self.dtype
                    weight.data = weight.data.to(self.world.device, dtype, copy=True)
            if sharded:
                self._shard(unit, divided)

    def _divide(self, model: nn.Module, name: str) -> nn.Parameter:
        """Shards an expert weight by rows as FSDP would, so that FSDP can be told to ignore it."""
        from torch.distributed.tensor import DTensor, Shard

        weight = model.get_parameter(name)
        dtype = torch.float32 if weight.requires_grad else self.dtype
        local = own_rows(weight.detach(), self.world.mesh).to(self.world.device, dtype, copy=True).contiguous()
        stride = torch.empty(weight.shape, device="meta").stride()
        sharded = DTensor.from_local(local, self.world.mesh, [Shard(0)], shape=weight.shape, stride=stride)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(sharded, weight.requires_grad))
        return model.get_parameter(name)

    def _shard(self, unit: Any, ignored: set[nn.Parameter]) -> None:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        offload_policy = OffloadPolicy()
        if self.offload:
            offload_policy = CPUOffloadPolicy(pin_memory=is_gpu(self.world.device))
        fully_shard(
            unit,
            mesh=self.world.mesh,
            reshard_after_forward=self.shard == "full",
            mp_policy=MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=offload_policy,
            ignored_params=ignored,
        )
        # Losses are already divided by a global count, so gradients are summed. Every unit needs both calls.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_tensor(tensor: Any) -> Tensor:
    """Returns this worker's shard of a tensor, as a view."""
    if is_sharded(tensor):
        return tensor.detach().to_local()
    return tensor.detach()


def swap_values(first: Tensor, second: Tensor) -> None:
    """Swaps the values in this worker's shards of two tensors."""
    kept = local_tensor(first).clone()
    local_tensor(first).copy_(local_tensor(second))
    local_tensor(second).copy_(kept)


def full_tensor(tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the whole tensor, gathering it if it is sharded. All workers must then call this together."""
    tensor = tensor.detach().to(dtype or tensor.dtype)
    if is_sharded(tensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor


def shard_like(full: Tensor, sharded: Any) -> Tensor:
    """Returns the rows of `full` that this worker holds of `sharded`, a tensor of the same shape."""
    if not is_sharded(sharded):
        return full
    return own_rows(full, sharded.device_mesh).to(local_tensor(sharded).device)


def own_rows(full: Tensor, mesh: Any) -> Tensor:
    rows = math.ceil(len(full) / mesh.size())
    start = mesh.get_local_rank() * rows
    return full[start : start + rows]
