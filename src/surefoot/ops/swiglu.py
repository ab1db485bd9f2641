"""SwiGLU, plain and as a compiled operation that keeps only its inputs for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from surefoot.ops.compiled import run_per_token


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def compiled_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Applies SwiGLU with one compiled kernel for the forward pass and one for the backward pass."""
    width = gate.shape[-1]
    functions = (lambda *inputs: run_per_token(_forward, inputs), lambda *inputs: run_per_token(_backward, inputs))
    return SavesInputs.apply(*functions, gate.reshape(-1, width), up.reshape(-1, width)).view(gate.shape)


def _forward(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate.float()) * up).to(gate.dtype)


def _backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate = torch.ops.aten.silu_backward(grad.float() * up, gate.float())
    grad_up = silu(gate.float()) * grad
    return grad_gate.to(gate.dtype), grad_up.to(up.dtype)


class SavesInputs(torch.autograd.Function):
    """An operation whose backward function gets the gradient and the inputs, and recomputes all else."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.backward_function = backward
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.backward_function(grad, *ctx.saved_tensors)
