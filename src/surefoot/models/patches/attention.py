"""Plugs our attention into transformers' attention interface, and reads from a config what a probe cannot see."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from surefoot.models.patches.rope import length_threshold
from surefoot.models.shapes import ATTENDING_LAYERS, OTHER_LAYERS, layer_config, layer_kind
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
    surefoot_positions: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    params = AttentionParams(scale, _window(module, options), options.get("softcap"), options.get("s_aux"))
    if layer_kind(getattr(module, "config", None), module.layer_idx) == "chunked_attention":
        params = params._replace(window=module.config.attention_chunk_size, chunked=True)
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = query * _temperature_correction(module, surefoot_positions)[:, None]
    # Under autocast a norm may leave queries and keys in fp32.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    value_size = value.shape[3]
    if value_size < key.shape[3]:  # In latent attention, keys have a rotary part that values lack.
        value = pad(value, (0, key.shape[3] - value_size))
    with torch.autocast(query.device.type, enabled=False):
        output = surefoot_attend(module.layer_idx, query, key, value, params).transpose(1, 2)
    if value_size < key.shape[3]:
        output = output[..., :value_size]
    return output, None


def _temperature_correction(module: Any, positions: Tensor) -> Tensor:
    """Returns the factor that corrects Llama 4's query scale from the place in the row to the sequence position."""
    places = torch.arange(len(positions), device=positions.device)
    steps = ((torch.stack([positions, places]).float() + 1) / module.floor_scale).floor()
    wanted, applied = 1 + module.attn_scale * steps.log1p()
    return wanted / applied


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """Returns a layer's sliding window. Some families state it only in the mask, which is not built for us."""
    if "sliding_window" in options and getattr(getattr(module, "config", None), "is_heterogeneous", False):
        return options["sliding_window"]  # Spares making a layer's config at every call.
    config = layer_config(getattr(module, "config", None), module.layer_idx)
    if options.get("sliding_window"):
        return options["sliding_window"]
    if layer_kind(config, module.layer_idx) not in (None, "sliding_attention"):
        return None
    return getattr(config, "sliding_window", None)


def obstacle(config: Any, longest: int) -> str | None:
    """Returns why sequences of up to `longest` tokens cannot be packed, if the config shows a reason."""
    if others := set(getattr(config, "layer_types", None) or ()) - ATTENDING_LAYERS - OTHER_LAYERS:
        return f"it has {' and '.join(sorted(others))} layers"
    threshold = length_threshold(config)
    if threshold is not None and longest > threshold:
        return f"its position encoding changes for the whole of a sequence that passes {threshold} tokens"
    return None


AttentionInterface.register(NAME, _attention)
