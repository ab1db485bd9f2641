"""RMS normalisation as one operation, which keeps only its input for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from surefoot.ops.compiled import run_per_token


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Applies RMSNorm in fp32, and returns the result in `dtype`."""
    inputs = inputs.float()  # [..., hidden]
    weight = weight.float()  # [hidden]
    if not inputs.is_cpu:  # On a GPU PyTorch has a fused kernel.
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
        inverse_rms = _inverse_rms(inputs, eps)
        ctx.save_for_backward(inputs, weight, inverse_rms)
        return (inputs * inverse_rms).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, inverse_rms = ctx.saved_tensors
        grad = grad.to(torch.float32, copy=True).mul_(inverse_rms)
        products = (grad * inputs).reshape(-1, len(weight))  # [tokens, hidden]
        # The gradient's component along the input, which normalising removes: [..., 1]
        projection = (products @ weight).view_as(inverse_rms) * inverse_rms.square() / len(weight)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = products.sum(0)
        grad_inputs = grad.mul_(weight).addcmul_(inputs, projection, value=-1)
        return grad_inputs, grad_weight, None, None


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
