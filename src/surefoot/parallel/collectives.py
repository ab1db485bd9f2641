"""Collectives that gradients flow back through."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(rows: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Exchanges rows between all workers: in equal parts, or in the numbers given by `sent` and `received`."""
    return _AllToAll.apply(rows, group, sent, received)


def all_gather(rows: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
    """Concatenates all workers' rows. They are sent in `dtype`, and their gradients are summed in their own dtype."""
    return _AllGather.apply(rows, group, dtype)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.way_back = (group, received, sent)
        count = len(rows) if received is None else sum(received)
        output = rows.new_empty(count, *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group=group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, *ctx.way_back), None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
        ctx.group = group
        ctx.dtype = rows.dtype
        output = rows.new_empty(group.size() * len(rows), *rows.shape[1:], dtype=dtype)
        dist.all_gather_into_tensor(output, rows.to(dtype).contiguous(), group=group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = grad.new_empty(len(grad) // ctx.group.size(), *grad.shape[1:], dtype=ctx.dtype)
        dist.reduce_scatter_tensor(own, grad.to(ctx.dtype).contiguous(), group=ctx.group)
        return own, None, None
