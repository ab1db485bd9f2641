"""Tiny random models of the families whose configs need more than `tiny.save_model` gives."""

import torch
import transformers
from tiny import make_tokenizer, save_model

GROUPED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 1,
    "topk_group": 1,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    # So narrow a head is at times all but 0, and its norm then magnifies rounding. With the usual 1e-6, a change in
    # the weights' last bit moves transformers' own gradients by 1e-5.
    "rms_norm_eps": 1e-3,
}
TEXT = {
    "deepseek_v3": GROUPED_EXPERTS
    | {
        "first_k_dense_replace": 1,
        "num_key_value_heads": 3,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
    "glm4_moe": GROUPED_EXPERTS | {"first_k_dense_replace": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "nemotron_h": GROUPED_EXPERTS
    | {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "attention", "moe"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 4,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 8,
    },
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size_mlp": 32,
        "attention_chunk_size": 6,
        "no_rope_layers": [1, 0],
        "floor_scale": 4,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 6,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 4,
        "final_logit_softcapping": 3.0,
        "pad_token_id": 0,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 12,
        "mamba_d_head": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 8,
    },
    "gpt_oss": {
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4, "mamba_dt_rank": 4},
    "qwen3_next": LINEAR_ATTENTION | {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 8},
    "qwen3_5_text": LINEAR_ATTENTION,
    "qwen3_5_moe_text": LINEAR_ATTENTION
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
}
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid"]
"""Those that have layers with a state."""
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 24}
WRAPPED = {
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "llama4": _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
}
"""Multimodal checkpoints that train on text alone, with their towers' configs."""


def favour_two_experts(model):
    """An `edit` of gpt-oss, after which its other experts get no token."""
    for layer in model.model.layers:
        layer.mlp.router.bias[:2] = 10


def save_family(folder, family, **changes):
    if family not in WRAPPED:
        return save_model(folder, family, **TEXT.get(family, {}) | changes)
    text = transformers.AutoConfig.from_pretrained(save_family(folder / "text", f"{family}_text", **changes))
    config = transformers.AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=WRAPPED[family])
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder / "whole")
    make_tokenizer().save_pretrained(folder / "whole")
    return str(folder / "whole")
