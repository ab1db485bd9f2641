"""Runs the sampler's linear layers from packed weights: fused, with LoRA folded in, and maybe in 8 bits."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.device import has_matrix_unit, is_gpu
from surefoot.internals import onednn_linear
from surefoot.models.lora.own_weights import unwrapped
from surefoot.ops import fp8_linear
from surefoot.ops.merged_linear import layer_groups, redirect
from surefoot.ops.merged_lora import is_plain_lora

ROUTERS = ("gate", "router")
"""The names of layers that choose experts. They never get 8 bits, since a small error there changes a whole output."""
_DITHER_SIZE = 2**16


class PackedLayers:
    def __init__(self, lm: Any, adapter: str | None, dtype: torch.dtype) -> None:
        """Finds the linear layers to pack for sampling. They then serve only passes that apply `adapter`."""
        self.lm = lm
        self.adapter = adapter
        self.dtype = dtype
        self.routers = {layer for name, layer in lm.named_modules() if name.rpartition(".")[2] in ROUTERS}
        self.groups = layer_groups(lm, self._signature)
        self.on_gpu = is_gpu(lm.get_input_embeddings().weight.device)
        self.resident: dict[tuple[nn.Module, ...], Any] = {}
        """A GPU's products, which last for the run, since CUDA graphs hold their addresses."""

    @torch.no_grad()
    def load(self, in_8_bits: bool) -> None:
        """Packs the linear layers' current weights for sampling. A GPU gains by that only in 8 bits."""
        if self.on_gpu and not in_8_bits:
            return
        for layers in self.groups:
            is_rounded = in_8_bits and layers[0] not in self.routers
            weight = _joined([self._weight_of(layer, is_rounded) for layer in layers])  # [all outputs, inputs]
            bias = None
            if unwrapped(layers[0]).bias is not None:
                bias = _joined([unwrapped(layer).bias for layer in layers])
            if layers in self.resident:
                product = self.resident[layers]
                product.load(weight, bias)
            else:
                product = packed_product(weight, bias, self.dtype, is_rounded)
            if self.on_gpu:
                self.resident[layers] = product
            redirect(layers, product)

    def release(self) -> None:
        for layer in chain(*self.groups):
            vars(layer).pop("forward", None)

    def _signature(self, layer: Any) -> Hashable | None:
        base = layer
        if self.adapter and is_plain_lora(layer, self.adapter):
            base = layer.base_layer
        if type(base) is not nn.Linear or base.in_features % 2:
            return None
        if is_gpu(base.weight.device):
            is_aligned = not (base.in_features % fp8_linear.ALIGN or base.out_features % fp8_linear.ALIGN)
            if not is_aligned or layer in self.routers or base is unwrapped(self.lm.get_output_embeddings()):
                return None
        return base.in_features, base.bias is None

    def _weight_of(self, layer: Any, in_8_bits: bool) -> Tensor:
        weight = unwrapped(layer).weight
        if layer is unwrapped(layer):
            # Also before 8 bits, or the sampler would follow small updates that the trainer's passes round away.
            return weight.to(self.dtype)
        # The factors are rounded as the trainer's passes round them.
        factors = [matrices[self.adapter].weight.to(self.dtype).float() for matrices in (layer.lora_B, layer.lora_A)]
        merged = weight.to(torch.float32, copy=True).addmm_(*factors, alpha=layer.scaling[self.adapter])
        if in_8_bits or self.dtype == torch.float32:
            return merged
        return _rounded_without_bias(merged)


def packed_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, in_8_bits: bool) -> Any:
    """Returns a function that applies this weight and bias in the way that suits their device."""
    if is_gpu(weight.device):
        return fp8_linear.Fp8Linear(weight, bias)
    from surefoot.ops.cpu.linear import PackedLinear

    if in_8_bits or dtype != torch.bfloat16 or not has_matrix_unit():
        return PackedLinear(weight, bias, dtype, in_8_bits)
    pack, multiply = onednn_linear()
    if bias is not None:
        bias = bias.to(dtype)
    return partial(_onednn_product, multiply, pack(weight, 64), bias)


def _onednn_product(multiply: Callable[..., Tensor], weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return multiply(inputs.bfloat16(), weight, bias, "none", [], "")


def _joined(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors)


def _rounded_without_bias(weight: Tensor) -> Tensor:
    """Rounds to bf16, up or down by chance. Rounding to the nearest would drop every small update to a bf16 weight."""
    bits = weight.view(torch.int32).view(-1)
    dither = _dither()
    whole = len(bits) - len(bits) % len(dither)
    bits[:whole].view(-1, len(dither)).add_(dither)
    bits[whole:].add_(dither[: len(bits) - whole])
    bits.bitwise_and_(-(2**16))
    return weight.bfloat16()


@cache
def _dither() -> Tensor:
    """Returns a fixed random number of 16 bits for each of `_DITHER_SIZE` consecutive weights."""
    return torch.randperm(_DITHER_SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.int32, device="cpu")
