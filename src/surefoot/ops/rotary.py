"""Rotary position encoding as one operation: `x * cos + rotate_half(x) * sin`, for queries and keys together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surefoot.ops.compiled import run_per_token


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Applies RoPE to [rows, heads, tokens, head size]. Angles are [rows or 1, tokens, head size], with no gradient."""
    outputs = []
    for inputs in (query, key):
        first, second = inputs.chunk(2, -1)
        outputs.append(inputs * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None])
    return outputs[0], outputs[1]


def compiled_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Applies RoPE with a compiled kernel that reads each tensor once."""
    return Rotary.apply(_rotate_compiled, query, key, cos, sin)


def _rotate_compiled(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    rows, _, tokens, size = query.shape
    per_token = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key)]  # As the projections laid them out.
    per_token += [angles.expand(rows, tokens, size).flatten(0, 1) for angles in (cos, sin)]
    query, key = run_per_token(_rotate, per_token, backward)
    return query.unflatten(0, (rows, tokens)).transpose(1, 2), key.unflatten(0, (rows, tokens)).transpose(1, 2)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, ...]:
    """Rotates queries and keys [tokens, heads, head size] by angles [tokens, head size]."""
    signs = torch.arange(-1, 2, 2, device=sin.device)[:, None]  # [2, 1]
    # Dynamo cannot trace the method of this name under a function mode.
    cos = torch.unflatten(cos.float(), 1, (1, 2, -1))  # [tokens, 1, 2, half]
    sin = torch.unflatten(sin.float(), 1, (1, 2, -1)) * signs
    if backward:
        sin = sin.flip(2)
    outputs = []
    for inputs in (query, key):
        halves = torch.unflatten(inputs.float(), 2, (2, -1))  # [tokens, heads, 2, half]
        outputs.append((halves * cos + halves.flip(2) * sin).flatten(2).to(inputs.dtype))
    return tuple(outputs)


class Rotary(torch.autograd.Function):
    """RoPE that saves only the angles, since its backward pass is the transposed rotation."""

    @staticmethod
    def forward(
        ctx: Any, rotate: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.rotate = rotate
        ctx.save_for_backward(cos, sin)
        return rotate(query, key, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.rotate(grad_query, grad_key, *ctx.saved_tensors, backward=True), None, None
