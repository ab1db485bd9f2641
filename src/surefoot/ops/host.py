"""What makes PyTorch quick on a CPU: memory that is kept, and weights laid out for small batches."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_WORTH_PACKING = 2**16
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def has_fast_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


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
    available = torch.backends.mkldnn.is_available() and (dtype == torch.float32 or has_fast_bf16())
    teams = [team for parent in model.modules() if available for team in _teams(parent)]
    try:
        for team in teams:
            product = _Product(team, dtype)
            for index, layer in enumerate(team):
                vars(layer)["forward"] = partial(product.part, index)
        yield
    finally:
        for layer in chain(*teams):
            vars(layer).pop("forward", None)


def _teams(parent: nn.Module) -> list[list[nn.Linear]]:
    """Its linear layers that are worth packing, with those together that usually get the same input."""
    alone = {
        name: layer
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= _WORTH_PACKING
    }
    together = []
    for names in _SAME_INPUT:
        shapes = {(alone[name].in_features, alone[name].bias is None) for name in names if name in alone}
        if alone.keys() >= set(names) and len(shapes) == 1:
            together.append([alone.pop(name) for name in names])
    return together + [[layer] for layer in alone.values()]


class _Product:
    """One matrix product for several layers. It is made again whenever the input is another."""

    def __init__(self, layers: list[nn.Linear], dtype: torch.dtype) -> None:
        self.dtype, self.sizes = dtype, [layer.out_features for layer in layers]
        weights = [layer.weight.detach().to(dtype) for layer in layers]
        self.weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights) if weights[1:] else weights[0], 64)
        self.bias = None if layers[0].bias is None else torch.cat([each.bias.detach() for each in layers]).to(dtype)
        self.inputs: Tensor | None = None
        self.unread: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self.inputs or index not in self.unread:
            cast = inputs if inputs.dtype == self.dtype else inputs.to(self.dtype)
            outputs = torch.ops.mkldnn._linear_pointwise.default(cast, self.weight, self.bias, "none", [], "")
            if len(self.sizes) == 1:
                return outputs
            self.inputs, self.unread = inputs, dict(enumerate(outputs.split_with_sizes(self.sizes, -1)))
        if len(self.unread) == 1:
            self.inputs = None
        return self.unread.pop(index)
