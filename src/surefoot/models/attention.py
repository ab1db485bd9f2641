"""Plugs our attention into transformers' attention interface, and reads from a config what a probe cannot see."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from surefoot.models.rope import length_threshold
from surefoot.models.shapes import layer_config
from surefoot.ops.attention import AttentionFunction
from surefoot.ops.tiles import AttentionParams

NAME = "surefoot"


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    surefoot_attend: AttentionFunction,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    params = AttentionParams(scale, _window(module, options), options.get("softcap"), options.get("s_aux"))
    # Under autocast a norm may leave queries and keys in fp32.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    with torch.autocast(query.device.type, enabled=False):
        return surefoot_attend(module.layer_idx, query, key, value, params).transpose(1, 2), None


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """Some families state their window only in the mask, which is not built for us."""
    if "sliding_window" in options and getattr(getattr(module, "config", None), "is_heterogeneous", False):
        return options["sliding_window"]  # Spares making a layer's config at every call.
    config = layer_config(getattr(module, "config", None), module.layer_idx)
    kinds = getattr(config, "layer_types", None)
    if options.get("sliding_window"):
        return options["sliding_window"]
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


def obstacle(config: Any, longest: int) -> str | None:
    """Why sequences of up to `longest` tokens cannot be packed, as far as the config tells."""
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    threshold = length_threshold(config)
    if threshold is not None and longest > threshold:
        return f"its position encoding changes for the whole of a sequence that passes {threshold} tokens"
    return None


AttentionInterface.register(NAME, _attention)
