"""Ulysses sequence parallelism: a team splits a row by tokens, and by heads for the length of each attention call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from surefoot.parallel.world import Team


class Slice:
    """One worker's part of a row of `tokens`, padded so that all parts are as long."""

    def __init__(self, team: Team, tokens: int) -> None:
        self.team, self.tokens = team, tokens
        self.size = -(-tokens // team.size)
        self.start = team.rank * self.size
        self.padding = self.size * team.size - tokens

    def cut(self, row: Tensor) -> Tensor:
        """Along the first dimension."""
        return pad(row, (0, 0) * (row.ndim - 1) + (0, self.padding))[self.start : self.start + self.size]

    def holds(self, places: Tensor) -> Tensor:
        return (places >= self.start) & (places < self.start + self.size)

    def join(self, own: Tensor, held: Tensor) -> Tensor:
        """The whole team's numbers. Each member goes on to compute the same loss, and follows only its own part."""
        spread = own.new_zeros(len(held)).masked_scatter(held, own)
        return torch.where(held, spread, self.sum(spread.detach().clone()))

    def sum(self, own: Tensor) -> Tensor:
        dist.all_reduce(own, group=self.team.group)
        return own

    def attend(
        self, attention: Callable[..., Tensor], layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Any
    ) -> Tensor:
        heads = query.shape[1]
        if key.shape[1] % self.team.size:
            key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in (key, value))
        output = attention(layer, *(self._to_heads(part)[:, :, : self.tokens] for part in (query, key, value)), rule)
        parts = pad(output[0], (0, 0, 0, self.padding)).unflatten(1, (self.team.size, -1)).transpose(0, 1)
        return _Exchange.apply(parts, self.team.group).flatten(0, 1)[None, :heads]

    def _to_heads(self, part: Tensor) -> Tensor:
        """From all heads of some tokens to some heads of all tokens. Heads of zeros make up an uneven count."""
        padded = pad(part[0], (0, 0, 0, 0, 0, -part.shape[1] % self.team.size))
        received = _Exchange.apply(padded.unflatten(0, (self.team.size, -1)), self.team.group)
        return received.transpose(0, 1).flatten(1, 2)[None]


class _Exchange(torch.autograd.Function):
    """All-to-all over the first dimension, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group), None
