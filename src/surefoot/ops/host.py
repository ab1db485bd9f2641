"""What makes PyTorch quick on a CPU: memory that is kept, and weights laid out for small batches."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import psutil
import torch
from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _MADV_HUGEPAGE = -1, -4, 14
_WORTH_PACKING = 2**16


def has_fast_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


@cache
def keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, and each new tensor then pays for its page faults again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Asks for huge pages on the heap's next addresses. They take no memory until they are used.
    libc.malloc.restype, size = ctypes.c_void_p, psutil.virtual_memory().total // 4
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


@contextmanager
def prepacked(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Linear layers use a copy of their weights in oneDNN's own layout, which spares a repacking per token."""
    available = torch.backends.mkldnn.is_available() and (dtype == torch.float32 or has_fast_bf16())
    layers = [
        layer
        for layer in model.modules()
        if available and type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= _WORTH_PACKING
    ]
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), 64)
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            vars(layer)["forward"] = partial(_packed_linear, weight, bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, "none", [], "")
