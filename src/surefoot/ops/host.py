"""What makes PyTorch quick on a CPU: memory that is kept, and weights laid out for small batches."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from surefoot.device import has_fast_bf16

# Parameters of glibc's `mallopt`.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MIN_WEIGHTS_TO_PACK = 2**16
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def keep_freed_memory() -> None:
    """glibc returns freed blocks to the system at once, and each new tensor then pays for its page faults again.

    The largest are still returned. Kept, they are soon split by something small and lasting, and the heap grows.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Aligning a tensor leaves a sliver beside it. In a fast bin that never merges again, and the freed block is
        # then too short for the next tensor of its size.
        libc.mallopt(_M_MXFAST, 0)


@contextmanager
def prepacked(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Linear layers use a copy of their weights in oneDNN's own layout, which spares a repacking per token."""
    groups = []
    if torch.backends.mkldnn.is_available() and (dtype == torch.float32 or has_fast_bf16(torch.device("cpu"))):
        for parent in model.modules():
            groups += _linear_groups(parent)
    try:
        for group in groups:
            merged = _MergedLinear(group, dtype)
            for index, layer in enumerate(group):
                vars(layer)["forward"] = partial(merged.forward, index)
        yield
    finally:
        for layer in chain(*groups):
            vars(layer).pop("forward", None)


def _linear_groups(parent: nn.Module) -> list[list[nn.Linear]]:
    """The module's linear layers that are worth packing. Those that usually get the same input share a group."""
    ungrouped = {}
    for name, layer in parent.named_children():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= _MIN_WEIGHTS_TO_PACK:
            ungrouped[name] = layer
    groups = []
    for names in _SAME_INPUT:
        if not ungrouped.keys() >= set(names):
            continue
        signatures = {(ungrouped[name].in_features, ungrouped[name].bias is None) for name in names}
        if len(signatures) == 1:
            groups.append([ungrouped.pop(name) for name in names])
    for layer in ungrouped.values():
        groups.append([layer])
    return groups


class _MergedLinear:
    """One matrix product for several layers. It is computed again whenever the input changes."""

    def __init__(self, layers: list[nn.Linear], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.output_sizes = [layer.out_features for layer in layers]
        weights = [layer.weight.detach().to(dtype) for layer in layers]
        merged = weights[0]
        if len(weights) > 1:
            merged = torch.cat(weights)  # [sum(output_sizes), in_features]
        self.weight = torch.ops.mkldnn._reorder_linear_weight(merged, 64)
        self.bias = None
        if layers[0].bias is not None:
            self.bias = torch.cat([layer.bias.detach() for layer in layers]).to(dtype)
        self.inputs: Tensor | None = None
        self.unread_outputs: dict[int, Tensor] = {}

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        """The output of the layer at `index`."""
        if inputs is not self.inputs or index not in self.unread_outputs:
            cast = inputs
            if inputs.dtype != self.dtype:
                cast = inputs.to(self.dtype)
            outputs = torch.ops.mkldnn._linear_pointwise.default(cast, self.weight, self.bias, "none", [], "")
            if len(self.output_sizes) == 1:
                return outputs
            self.inputs = inputs
            self.unread_outputs = dict(enumerate(outputs.split_with_sizes(self.output_sizes, -1)))
        if len(self.unread_outputs) == 1:
            self.inputs = None
        return self.unread_outputs.pop(index)
