"""Runs small plain functions through `torch.compile`, with one kernel for every number of tokens."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

LOCK = threading.RLock()
"""Serialises compiled calls: compiling changes global state, which can break a call in another thread."""
RECOMPILE_LIMIT = 256
"""The most compiled variants of a function, one per width and precision. PyTorch's own limit is 8."""
TYPICAL_TOKENS = 8192
"""The token count that kernels are tuned for, whatever the size of the first call."""
INDUCTOR_OPTIONS = {
    # No autotuning: timing would synchronise, and could pick a kernel that rounds differently in the next run.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    # This optimisation recompiles whenever the number of tokens crosses one of its thresholds.
    "triton.mix_order_reduction": False,
    # These few kernels are not worth a pool of processes for each worker.
    "compile_threads": 1,
}


def run_per_token(function: Callable[..., Any], per_token: Sequence[Tensor], *others: Any) -> Any:
    """Runs `function(*per_token, *others)` compiled, with no gradient. Each of `per_token` is [tokens, ...].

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
    """Marks `dims` as dynamic, so that one compiled kernel serves every size from 2 up."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.mark_dynamic(tensor, dim, hint_override=typical_size)
    return tensor


def run(function: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    """Runs a function through `torch.compile`, with autocast off."""
    # The limit is set at each call, since PyTorch keeps its settings by thread.
    with (
        LOCK,
        torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT),
        torch.autocast(first.device.type, enabled=False),
    ):
        return _compile(function)(first, *others)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles with `fullgraph`, so that a graph break raises an error and does not silently run eagerly."""
    return torch.compile(function, fullgraph=True, dynamic=False, **_backend())


def _backend() -> dict[str, Any]:
    return {"backend": "inductor", "options": dict(INDUCTOR_OPTIONS)}
