"""Ulysses sequence parallelism: workers split a row by tokens, and by heads for the length of each attention call."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from surefoot.parallel.collectives import all_to_all


class SequenceShard:
    """One worker's part of a row of `num_tokens`, padded so that all parts are as long."""

    def __init__(self, cp_mesh: DeviceMesh, num_tokens: int) -> None:
        self.group = cp_mesh.get_group()
        self.cp_size = cp_mesh.size()
        self.cp_rank = cp_mesh.get_local_rank()
        self.num_tokens = num_tokens
        self.length = math.ceil(num_tokens / self.cp_size)
        self.start = self.cp_rank * self.length
        self.padding = self.length * self.cp_size - num_tokens

    def slice(self, row: Tensor) -> Tensor:
        """Returns this worker's slice of a packed row, [tokens, ...], under sequence parallelism."""
        padded = pad(row, (0, 0) * (row.ndim - 1) + (0, self.padding))
        return padded[self.start : self.start + self.length]

    def contains(self, indices: Tensor) -> Tensor:
        return (indices >= self.start) & (indices < self.start + self.length)

    def all_gather(self, local: Tensor, is_local: Tensor) -> Tensor:
        """Gathers per-token values across sequence-parallel workers. Gradients flow only to this worker's own."""
        spread = local.new_zeros(len(is_local), *local.shape[1:]).index_put((is_local,), local)
        total = spread.detach().clone()
        dist.all_reduce(total, group=self.group)
        return torch.where(is_local.view(-1, *[1] * (local.ndim - 1)), spread, total)

    def attend(
        self, attention: Callable[..., Tensor], layer: int, query: Tensor, key: Tensor, value: Tensor, params: Any
    ) -> Tensor:
        """Runs Ulysses attention between two all-to-alls. Tensors are [1, heads, local tokens, head size]."""
        heads = query.shape[1]
        if key.shape[1] % self.cp_size:
            repeats = heads // key.shape[1]
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)
        if params.sinks is not None:
            sinks = pad(params.sinks, (0, -heads % self.cp_size)).view(self.cp_size, -1)  # [workers, some heads]
            params = params._replace(sinks=sinks[self.cp_rank])
        output = attention(layer, self._by_heads(query), self._by_heads(key), self._by_heads(value), params)
        output = pad(output[0], (0, 0, 0, self.padding))  # [some heads, padded tokens, head size]
        parts = output.unflatten(1, (self.cp_size, -1)).transpose(0, 1)  # [workers, some heads, tokens, head size]
        return all_to_all(parts, self.group).flatten(0, 1)[None, :heads]

    def _by_heads(self, tensor: Tensor) -> Tensor:
        """Does Ulysses' all-to-all, from all heads of some tokens to some heads of all tokens. Zero heads pad."""
        padded = pad(tensor[0], (0, 0, 0, 0, 0, -tensor.shape[1] % self.cp_size))
        received = all_to_all(padded.unflatten(0, (self.cp_size, -1)), self.group)
        return received.transpose(0, 1).flatten(1, 2)[None, :, : self.num_tokens]
