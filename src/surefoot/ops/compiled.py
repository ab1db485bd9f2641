"""Runs small plain functions through `torch.compile`, with one kernel for every number of tokens."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

LOCK = threading.RLock()
"""Compiling changes state that all threads share, and a compiled function that is called meanwhile can fail."""
RECOMPILE_LIMIT = 256
"""Each width and precision is a variant, and PyTorch's own limit is 8. Past this one, a call raises an error."""
TYPICAL_TOKENS = 8192
"""Kernels are laid out for this many, and not for the few of the call that happens to come first."""
INDUCTOR_OPTIONS = {
    # Nothing is chosen by timing it, which would synchronise, and could round otherwise in the next run.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    # It compiles again as the number of tokens crosses its thresholds.
    "triton.mix_order_reduction": False,
    # These few kernels are not worth a pool of processes for each worker.
    "compile_threads": 1,
}


def run_per_token(function: Callable[..., Any], per_token: Sequence[Tensor], *others: Any) -> Any:
    """`function(*per_token, *others)`, compiled and with no gradient. Each of `per_token` is [tokens, ...].

    Callers bring their own backward function. So a pass rounds alike with and without a gradient, and keeps the same
    tensors when it is recomputed.
    """
    arguments: list[Any] = []
    for tensor in per_token:
        # PyTorch compiles again for another stride or offset, or for a view of a tensor of another size.
        tensor = tensor.detach()
        if tensor.storage_offset() or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        arguments.append(mark_dynamic(tensor, TYPICAL_TOKENS))
    for other in others:
        if isinstance(other, Tensor):
            other = other.detach()
        arguments.append(other)
    with torch.no_grad():
        if not len(per_token[0]):
            return function(*arguments)
        return run(function, *arguments)


def mark_dynamic(tensor: Tensor, typical_size: int, dims: Sequence[int] = (0,)) -> Tensor:
    """Any size from 2 up then takes the same kernel. Sizes that are not marked stay constants."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.mark_dynamic(tensor, dim, hint_override=typical_size)
    return tensor


def run(function: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    """`function(first, *others)`, compiled, in the precision of its arguments."""
    # The limit is set at each call, since PyTorch keeps its settings by thread.
    with (
        LOCK,
        torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT),
        torch.autocast(first.device.type, enabled=False),
    ):
        return _compile(function)(first, *others)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Without `fullgraph`, what cannot be compiled would silently run uncompiled."""
    return torch.compile(function, fullgraph=True, dynamic=False, **_backend())


def _backend() -> dict[str, Any]:
    return {"backend": "inductor", "options": dict(INDUCTOR_OPTIONS)}
