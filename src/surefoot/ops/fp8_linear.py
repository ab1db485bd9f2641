"""A linear layer for sampling on a GPU, in FP8 with a scale for each output and each token."""

import torch
from torch import Tensor

from surefoot.internals import scaled_product
from surefoot.ops.compiled import run_per_token

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
ALIGN = 16
"""Both sizes of a weight must be multiples of this."""


class Fp8Linear:
    """Computes `linear(inputs, weight, bias)` in bf16. Its tensors keep their addresses, for CUDA graphs."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.scales = _quantized(weight)  # [outputs, inputs], [outputs, 1]
        self.bias = None
        if bias is not None:
            self.bias = bias.to(torch.bfloat16, copy=True)

    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        for stored, new in zip((self.weight, self.scales), _quantized(weight), strict=True):
            stored.copy_(new)
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        rows, scales = run_per_token(_quantized, [inputs.flatten(0, -2)])
        return scaled_product(rows, self.weight.T, scales, self.scales.T, self.bias).unflatten(0, inputs.shape[:-1])


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-20) / LARGEST
    return (rows / scales).clamp(-LARGEST, LARGEST).to(FP8), scales
