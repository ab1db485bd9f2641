"""Attention in which every token sees every other, as in a vision tower, for passes without a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from surefoot.ops.cpu.tree import attend_both_ways


class EncoderAttention(TorchFunctionMode):
    """Within this, our kernel takes plain bf16 calls of PyTorch's attention, which is slow without a matrix unit."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and _is_plain(*args, **options):
            scale = options.get("scale") or args[0].shape[3] ** -0.5
            return torch.stack(
                [attend_both_ways(query, key, value, scale) for query, key, value in zip(*args, strict=True)]
            )
        return func(*args, **options)


def _is_plain(
    query: Tensor, key: Tensor, value: Tensor, scale: Any = None, attn_mask: Any = None, **others: Any
) -> bool:
    has_no_options = attn_mask is None and not any(others.values()) and not torch.is_grad_enabled()
    is_bf16 = query.dtype == key.dtype == value.dtype == torch.bfloat16
    return has_no_options and is_bf16 and query.ndim == 4 and query.shape == key.shape == value.shape
