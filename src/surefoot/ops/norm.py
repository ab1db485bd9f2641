"""RMS normalisation as one operation, which keeps only its input for the backward pass."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Computed in fp32, and returned in `dtype`."""
    inputs, weight = inputs.float(), weight.float()
    if not inputs.is_cpu:  # There PyTorch has a fused kernel.
        return torch.rms_norm(inputs, weight.shape, weight, eps).to(dtype)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(inputs, weight, eps, dtype)
    # The same steps as with a gradient, so that the reference rounds as the policy does.
    return (inputs * _inverse_rms(inputs, eps)).mul_(weight).to(dtype)


def _inverse_rms(inputs: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_().div_(inputs.shape[-1]).add_(eps).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        factor = _inverse_rms(inputs, eps)
        ctx.save_for_backward(inputs, weight, factor)
        return (inputs * factor).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, factor = ctx.saved_tensors
        grad = grad.to(torch.float32, copy=True).mul_(factor)
        products = (grad * inputs).reshape(-1, len(weight))
        along = (products @ weight).view_as(factor) * factor.square() / len(weight)
        grad_weight = products.sum(0) if ctx.needs_input_grad[1] else None
        return grad.mul_(weight).addcmul_(inputs, along, value=-1), grad_weight, None, None
