"""RMS normalisation, plain and as a compiled operation that keeps only its input for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from surefoot.ops.compiled import run_per_token


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Applies RMSNorm in fp32, and returns the result in `dtype`."""
    return torch.rms_norm(inputs.float(), weight.shape, weight.float(), eps).to(dtype)


def compiled_rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Applies RMSNorm in one compiled kernel. `torch.rms_norm` would need a cast on each side."""
    return _CompiledRmsNorm.apply(inputs.reshape(-1, len(weight)), weight, eps, dtype).view(inputs.shape)


def _forward(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    wide = inputs.float()  # [tokens, hidden]
    inverse_rms = (wide.square().mean(1, keepdim=True) + eps).rsqrt()  # [tokens, 1]
    return (wide * inverse_rms * weight.float()).to(dtype), inverse_rms


def _backward(
    grad: Tensor, inputs: Tensor, inverse_rms: Tensor, weight: Tensor, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    normalized = inputs.float() * inverse_rms  # [tokens, hidden]
    grad_normalized = grad.float() * weight.float()
    projection = (grad_normalized * normalized).mean(1, keepdim=True)  # [tokens, 1]
    grad_inputs = (grad_normalized - normalized * projection) * inverse_rms
    grad_weight = None
    if trains_weight:
        grad_weight = (grad.float() * normalized).sum(0).to(weight.dtype)
    return grad_inputs.to(inputs.dtype), grad_weight


class _CompiledRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        output, inverse_rms = run_per_token(_forward, [inputs], weight, eps, dtype)
        ctx.save_for_backward(inputs, inverse_rms, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, inverse_rms, weight = ctx.saved_tensors
        grads = run_per_token(_backward, [grad, inputs, inverse_rms], weight, ctx.needs_input_grad[1])
        return *grads, None, None
