"""SwiGLU as one operation, which keeps only its inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from surefoot.ops.compiled import run_per_token


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return _Swiglu.apply(gate, up)
    return silu(gate).mul_(up)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        grad_up = silu(gate).mul_(grad)
        return grad_gate, grad_up


def compiled_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Applies SwiGLU with one compiled kernel for the forward pass and one for the backward pass."""
    width = gate.shape[-1]
    return _CompiledSwiglu.apply(gate.reshape(-1, width), up.reshape(-1, width)).view(gate.shape)


def _forward(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate.float()) * up).to(gate.dtype)


def _backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate = torch.ops.aten.silu_backward(grad.float() * up, gate.float())
    grad_up = silu(gate.float()) * grad
    return grad_gate.to(gate.dtype), grad_up.to(up.dtype)


class _CompiledSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return run_per_token(_forward, [gate, up])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return run_per_token(_backward, [grad, *ctx.saved_tensors])
