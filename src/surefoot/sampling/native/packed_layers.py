"""Runs the sampler's linear layers from packed weights: fused, with LoRA built in, and maybe in 8 bits.

On a CPU, LoRA is folded into the weights in fp32 and int8. In bf16 its update is added to the base's rounded output, as
the trainer does, since any more exact sum nearly triples the log-prob gap. On a GPU, query, key and value are one
product, and so are gate and up, unless the base has 4 bits. With LoRA the base stays in the trainer's memory.
"""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from surefoot.device import has_matrix_unit, is_gpu
from surefoot.internals import onednn_linear
from surefoot.models.lora.own_weights import unwrapped
from surefoot.ops import fp8_linear
from surefoot.ops.merged_linear import layer_groups, redirect
from surefoot.ops.merged_lora import is_plain_lora

ROUTERS = ("gate", "router")
"""The names of layers that choose experts. They never get 8 bits, since a small error there changes a whole output."""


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
            # In bf16, LoRA that is folded into a weight would round otherwise than in the trainer.
            folds = is_rounded or self.dtype == torch.float32
            weight = _joined([self._weight_of(layer, folds) for layer in layers])  # [all outputs, inputs]
            bias = None
            if unwrapped(layers[0]).bias is not None:
                bias = _joined([unwrapped(layer).bias for layer in layers])
            if layers in self.resident:
                product = self.resident[layers]
                product.load(weight, bias)
            elif not folds and any(layer is not unwrapped(layer) for layer in layers):
                product = self._beside_adapter(layers, weight, bias)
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

    def _weight_of(self, layer: Any, folds: bool) -> Tensor:
        weight = unwrapped(layer).weight
        if layer is unwrapped(layer) or not folds:
            # Also before 8 bits, or the sampler would follow small updates that the trainer's passes round away.
            return weight.to(self.dtype)
        return weight.to(torch.float32, copy=True).addmm_(*(factor.float() for factor in self._factors_of(layer)))

    def _factors_of(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Returns a layer's scaled LoRA matrices, [outputs, rank] and [rank, inputs]. A plain layer has rank 0."""
        if layer is unwrapped(layer):
            return layer.weight[:, :0].to(self.dtype), layer.weight[:0].to(self.dtype)
        expand = layer.lora_B[self.adapter].weight.to(self.dtype) * layer.scaling[self.adapter]
        return expand, layer.lora_A[self.adapter].weight.to(self.dtype)

    def _beside_adapter(self, layers: tuple[Any, ...], weight: Tensor, bias: Tensor | None) -> Callable[..., Tensor]:
        """Returns the product of LoRA layers whose update is added to the base's rounded output, as in training."""
        from surefoot.ops.cpu.linear import PackedLinear

        expands, reduces = zip(*map(self._factors_of, layers), strict=True)
        padding = sum(map(len, reduces)) % 2
        reduce = PackedLinear(pad(torch.cat(reduces), (0, 0, 0, padding)), None, self.dtype)
        expand = PackedLinear(pad(torch.block_diag(*expands), (0, padding)), None, self.dtype)
        base = packed_product(weight, bias, self.dtype, in_8_bits=False)
        return lambda inputs: expand(reduce(inputs), add_to=base(inputs))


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
