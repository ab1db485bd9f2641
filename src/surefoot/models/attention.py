"""Plugs our attention into transformers' attention interface, and reads from a config what a probe cannot see."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from surefoot.ops.attention import Attend
from surefoot.ops.tiles import Rule

NAME = "surefoot"


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, surefoot_attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise NotImplementedError("attention sinks")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    rule = Rule(scale, _window(module, options), options.get("softcap"))
    # Under autocast a norm may leave queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    with torch.autocast(query.device.type, enabled=False):
        return surefoot_attend(module.layer_idx, query, key, value, rule).transpose(1, 2), None


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """Some families state their window only in the mask, which is not built for us."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = kinds[module.layer_idx] == "sliding_attention" if kinds else True
    return options.get("sliding_window") or (getattr(config, "sliding_window", None) if slides else None)


def obstacle(config: Any, longest: int) -> str | None:
    """Why sequences of up to `longest` tokens cannot be packed, as far as the config tells."""
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]:
        threshold = each.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
        if each.get("rope_type") in ("longrope", "dynamic") and longest > threshold:
            return f"its position encoding changes for every row of a batch once one passes {threshold} tokens"
    return None


AttentionInterface.register(NAME, _attention)
