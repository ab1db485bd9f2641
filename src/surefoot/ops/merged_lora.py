"""LoRA for sampling: three products for all layers that get the same input, in place of three for each."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from surefoot.ops.merged_linear import joined, layer_groups, redirect


def merge_lora_in_place(model: nn.Module, adapter: str, shared: Mapping[Tensor, Tensor]) -> None:
    """Fuses LoRA layers that get the same input, so that they always apply `adapter`.

    Their weights become views of the fused ones, which so follow updates. `shared` maps weights with no memory of their
    own to the trainer's frozen ones, which become the views instead, so that the base is never held twice.
    """

    def signature(layer: Any) -> Hashable | None:
        if not is_plain_lora(layer, adapter) or layer.lora_A[adapter].weight in shared:
            return None
        return layer.in_features, layer.base_layer.bias is None, layer.scaling[adapter]

    for layers in layer_groups(model, signature):
        redirect(layers, _merged_product(layers, adapter, shared))


def is_plain_lora(layer: Any, adapter: str) -> bool:
    """Returns whether a layer is a plain linear one, to which `adapter` adds a product of two matrices and no more."""
    from peft.tuners import lora

    if type(layer) is not lora.Linear or type(layer.base_layer) is not nn.Linear:
        return False
    return adapter in layer.lora_A and adapter not in layer.lora_variant and not layer.lora_bias[adapter]


def _merged_product(layers: Sequence[Any], adapter: str, shared: Mapping[Tensor, Tensor]) -> Callable[[Tensor], Tensor]:
    def merged(weights: list[Tensor]) -> Tensor:
        owners = [shared.get(weight, weight) for weight in weights]
        if len(owners) == 1:
            return owners[0]
        return joined(owners)

    bases = [layer.base_layer for layer in layers]
    weight = merged([base.weight for base in bases])  # [all outputs, inputs]
    bias = None
    if bases[0].bias is not None:
        bias = merged([base.bias for base in bases])
    lora_a = merged([layer.lora_A[adapter].weight for layer in layers])  # [all ranks, inputs]
    lora_b = _block_diagonal([layer.lora_B[adapter].weight for layer in layers])  # [all outputs, all ranks]
    scaling = layers[0].scaling[adapter]

    def product(inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)  # [tokens, inputs]
        outputs = linear(rows, weight, bias).addmm_(linear(rows, lora_a), lora_b.T, alpha=scaling)
        return outputs.unflatten(0, inputs.shape[:-1])

    return product


def _block_diagonal(weights: list[Tensor]) -> Tensor:
    """Returns the weights as one block-diagonal matrix, and makes each a view of its block."""
    whole = torch.block_diag(*(weight.detach() for weight in weights))
    row = 0
    column = 0
    for weight in weights:
        height, width = weight.shape
        weight.data = whole[row : row + height, column : column + width]
        row += height
        column += width
    return whole
