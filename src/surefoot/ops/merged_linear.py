"""Quicker linear layers for sampling: one product for those that get the same input, from weights laid out for it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from surefoot.device import has_bf16
from surefoot.internals import onednn_linear

_MIN_WEIGHTS_TO_PACK = 2**16
SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextmanager
def prepacked(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Runs CPU linear layers from a copy of their weights in oneDNN's layout, which spares a repacking per token."""
    groups = []
    if torch.backends.mkldnn.is_available() and (dtype == torch.float32 or has_bf16(torch.device("cpu"))):
        groups = _linear_groups(model, lambda weight: weight.is_cpu and weight.numel() >= _MIN_WEIGHTS_TO_PACK)
    try:
        for layers in groups:
            redirect(layers, _packed_product(layers, dtype))
        yield
    finally:
        for layer in chain(*groups):
            vars(layer).pop("forward", None)


def _packed_product(layers: list[nn.Linear], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    weights = [layer.weight.detach().to(dtype) for layer in layers]
    merged = weights[0]
    if len(weights) > 1:
        merged = torch.cat(weights)  # [all outputs, inputs]
    pack, multiply = onednn_linear()
    packed = pack(merged, 64)
    bias = None
    if layers[0].bias is not None:
        bias = torch.cat([layer.bias.detach() for layer in layers]).to(dtype)

    def product(inputs: Tensor) -> Tensor:
        if inputs.dtype != dtype:
            inputs = inputs.to(dtype)
        return multiply(inputs, packed, bias, "none", [], "")

    return product


def merge_in_place(model: nn.Module, movable: Collection[Tensor]) -> None:
    """Fuses linear layers with the same input. Their `movable` weights become views of one, which follows updates."""
    for layers in _linear_groups(model, lambda weight: weight in movable):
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


def _linear_groups(model: nn.Module, is_wanted: Callable[[Tensor], bool]) -> list[list[nn.Linear]]:
    """Returns the linear layers whose weight `is_wanted`, with those that usually get the same input in one group."""
    groups = []
    for parent in model.modules():
        ungrouped = {}
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and is_wanted(layer.weight):
                ungrouped[name] = layer
        for names in SAME_INPUT:
            if not ungrouped.keys() >= set(names):
                continue
            signatures = {(ungrouped[name].in_features, ungrouped[name].bias is None) for name in names}
            if len(signatures) == 1:
                groups.append([ungrouped.pop(name) for name in names])
        groups += [[layer] for layer in ungrouped.values()]
    return groups


def redirect(layers: list[nn.Linear], product: Callable[[Tensor], Tensor]) -> None:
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
