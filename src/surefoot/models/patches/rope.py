"""Position encodings that change with a sequence's length: Phi-3's LongRoPE, and dynamic NTK scaling."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _parameter_sets(config: Any) -> list[dict[str, Any]]:
    """Returns a config's RoPE parameters: one set for the model, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]


def long_rope_threshold(config: Any) -> int | None:
    """Returns the length above which a whole sequence gets LongRoPE's long factors, or None without LongRoPE."""
    for rope in _parameter_sets(config):
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return None


def length_threshold(config: Any) -> int | None:
    """Returns the length above which the position encoding depends on a sequence's length, or None."""
    for rope in _parameter_sets(config):
        if rope.get("rope_type") == "dynamic":
            return config.max_position_embeddings
    return long_rope_threshold(config)


def encode_rows_apart(decoder: nn.Module) -> None:
    """Makes each row pick its own RoPE frequencies, which transformers picks from a batch's longest row."""
    for module in decoder.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = partial(_row_by_row, module)


def _row_by_row(module: nn.Module, x: Tensor, position_ids: Tensor, *others: Any, **options: Any) -> Any:
    forward = partial(type(module).forward, module)
    if position_ids.ndim != 2 or len(position_ids) == 1:
        return forward(x, position_ids, *others, **options)
    rows = [forward(x, positions[None], *others, **options) for positions in position_ids]
    if isinstance(rows[0], Tensor):
        return torch.cat(rows)
    return tuple(torch.cat(parts) for parts in zip(*rows, strict=True))  # Cosines and sines.
