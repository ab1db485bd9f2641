"""Reads sizes from a config whose layers may differ from one another, as Gemma 4's do."""

from typing import Any

from torch import nn

ATTENDING_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "hybrid"}
OTHER_LAYERS = {"linear_attention", "conv", "moe", "mlp"}
"""The `layer_types` without attention that the fast path knows."""


def layer_kind(config: Any, layer: int) -> str | None:
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return None
    return kinds[layer]


def layer_config(config: Any, layer: int) -> Any:
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config[layer]
    return config


def layer_configs(config: Any) -> list[Any]:
    return [layer_config(config, layer) for layer in range(config.num_hidden_layers)]


def cached_width(config: Any) -> int:
    """Returns the width of one token's keys, summed over all attention layers."""
    return sum(map(key_width, _attention_layers(config)))


def attending_width(config: Any) -> int:
    """Returns the width of one token's queries, summed over all attention layers."""
    return sum(map(query_width, _attention_layers(config)))


def _attention_layers(config: Any) -> list[Any]:
    layers = enumerate(layer_configs(config))
    return [layer for index, layer in layers if layer_kind(config, index) not in OTHER_LAYERS]


def query_width(layer: Any) -> int:
    """Returns the width of one token's queries, given one layer's config."""
    return getattr(layer, "num_attention_heads", 1) * head_size(layer)


def key_width(layer: Any) -> int:
    """Returns the width of one token's keys, given one layer's config."""
    heads = getattr(layer, "num_key_value_heads", None) or getattr(layer, "num_attention_heads", 1)
    return heads * head_size(layer)


def head_size(layer: Any) -> int:
    if getattr(layer, "kv_lora_rank", None):  # Latent attention, whose `head_dim` is only the rotary part.
        return layer.qk_nope_head_dim + layer.qk_rope_head_dim
    return getattr(layer, "head_dim", None) or layer.hidden_size // getattr(layer, "num_attention_heads", 1)


def experts_per_token(layer: Any) -> int:
    """Returns how many experts each token is routed to, or 0 if the config names no such number."""
    return getattr(layer, "num_experts_per_tok", None) or getattr(layer, "top_k_experts", None) or 0


def is_fused_experts(module: nn.Module) -> bool:
    return "Experts" in type(module).__name__


def fused_expert_weights(lm: nn.Module) -> int:
    """Counts the weights in stacks of experts' matrices, [experts, rows, columns], which are in no linear layer."""
    count = 0
    for module in lm.modules():
        if is_fused_experts(module):
            count += sum(weight.numel() for weight in module.parameters(recurse=False))
    return count
