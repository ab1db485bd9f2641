"""Makes one product of the linear layers that get the same input."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def merge_in_place(model: nn.Module, movable: Collection[Tensor]) -> None:
    """Fuses linear layers with the same input. Their `movable` weights become views of one, which follows updates."""

    def signature(layer: Any) -> Hashable | None:
        if type(layer) is not nn.Linear or layer.weight not in movable:
            return None
        return layer.in_features, layer.bias is None

    for layers in layer_groups(model, signature):
        if len(layers) == 1:
            continue
        bias = None
        if layers[0].bias is not None:
            bias = joined([layer.bias for layer in layers])
        redirect(layers, partial(linear, weight=joined([layer.weight for layer in layers]), bias=bias))


def joined(weights: list[Tensor]) -> Tensor:
    """Concatenates the weights, and makes each a view of the result."""
    whole = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, whole.split([len(weight) for weight in weights]), strict=True):
        weight.data = part
    return whole


def layer_groups(parent: nn.Module, signature: Callable[[Any], Hashable | None]) -> list[tuple[Any, ...]]:
    """Returns the layers that have a `signature`. Those with the same one and usually the same input are one group."""
    groups = []
    ungrouped = {}
    for name, child in parent.named_children():
        if signature(child) is None:
            groups += layer_groups(child, signature)
        else:
            ungrouped[name] = child
    for names in SAME_INPUT:
        if ungrouped.keys() >= set(names) and len({signature(ungrouped[name]) for name in names}) == 1:
            groups.append(tuple(ungrouped.pop(name) for name in names))
    return list(dict.fromkeys([*groups, *((layer,) for layer in ungrouped.values())]))


def redirect(layers: Sequence[Any], product: Callable[[Tensor], Tensor]) -> None:
    """Replaces the layers' `forward`, so that each returns its slice of `product`'s output."""
    if len(layers) == 1:
        vars(layers[0])["forward"] = product
        return
    merged = _MergedLinear(product, [layer.out_features for layer in layers])
    for index, layer in enumerate(layers):
        vars(layer)["forward"] = partial(merged.forward, index)


class _MergedLinear:
    """One fused matrix product for several linear layers, which is recomputed whenever the input changes."""

    def __init__(self, product: Callable[[Tensor], Tensor], output_sizes: list[int]) -> None:
        self.product = product
        self.output_sizes = output_sizes
        self.inputs: Tensor | None = None
        self.unread_outputs: dict[int, Tensor] = {}

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        """Returns the output of the layer at `index`."""
        if inputs is not self.inputs or index not in self.unread_outputs:
            self.inputs = inputs
            self.unread_outputs = dict(enumerate(self.product(inputs).split_with_sizes(self.output_sizes, -1)))
        if len(self.unread_outputs) == 1:
            self.inputs = None
        return self.unread_outputs.pop(index)
