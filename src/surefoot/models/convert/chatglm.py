"""ChatGLM2 and ChatGLM3: transformers' GLM under other names, with q, k and v in one matrix."""

from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot.models.convert.base import Conversion, Named, Unmappable, renamed, split_attention
from surefoot.models.convert.pieces import tokenizer_from

_NAMES = {
    r"^transformer\.embedding\.word_embeddings": "model.embed_tokens",
    r"^transformer\.encoder\.final_layernorm": "model.norm",
    r"^transformer\.encoder": "model",
    r"^transformer\.output_layer": "lm_head",
    r"self_attention\.dense": "self_attn.o_proj",
    "self_attention": "self_attn",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}
_REQUIRED = {
    "multi_query_attention": True,
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "quantization_bit": False,
    "pre_seq_len": False,
}
# The original calls two of these `sop` and `eop`, which would also be found inside "philosophy" and "people".
_MARKERS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_ROUNDS = (
    "[gMASK]<sop>{% set count = namespace(rounds=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set count.rounds = count.rounds + 1 %}{{ '[Round ' ~ count.rounds ~ ']\n\n问：' ~ m.content ~ '\n\n答：' }}"
    "{% else %}{{ m.content ~ '\n\n' }}{% endif %}{% endfor %}"
)
_TURNS = (
    "[gMASK]<sop>{% for m in messages %}{{ '<|' ~ m.role ~ '|>\n ' ~ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def convert(original: dict[str, Any], source: Path) -> Conversion:
    from transformers import GlmConfig

    if "padded_vocab_size" not in original:
        raise Unmappable("the first ChatGLM has two-dimensional positions and a prompt that attends both ways")
    if original["padded_vocab_size"] > 150_000:
        raise Unmappable("this is a GLM-4, whose makers publish native weights under the same name with -hf")
    if odd := [name for name, wanted in _REQUIRED.items() if bool(original.get(name, wanted)) != wanted]:
        raise Unmappable(f"transformers' GLM has no form with {odd[0]}={original[odd[0]]}")
    is_third = "chatglm3" in original.get("_name_or_path", "").lower() or any(
        b"<|user|>" in file.read_bytes() or b"chat_template" in file.read_bytes()
        for file in (source / "tokenizer_config.json", source / "tokenization_chatglm.py")
        if file.exists()
    )
    specials, template = (_MARKERS + _ROLES, _TURNS) if is_third else (_MARKERS, _ROUNDS)
    tokenizer = tokenizer_from(source / "tokenizer.model", specials, ["[gMASK]", "<sop>"], chat_template=template)
    # For long contexts, the third generation raises the base and the second divides the positions.
    ratio, rope = float(original.get("rope_ratio", 1)), {"rope_type": "default", "rope_theta": 10_000.0}
    if ratio != 1:
        rope |= {"rope_theta": 10_000 * ratio} if is_third else {"rope_type": "linear", "factor": ratio}
    heads, key_heads, size = (
        original[name] for name in ("num_attention_heads", "multi_query_group_num", "kv_channels")
    )
    ends = [tokenizer.eos_token, *(["<|user|>", "<|observation|>"] if is_third else [])]
    config = GlmConfig(
        vocab_size=original["padded_vocab_size"],
        hidden_size=original["hidden_size"],
        intermediate_size=original["ffn_hidden_size"],
        num_hidden_layers=original["num_layers"],
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=size,
        max_position_embeddings=original["seq_length"],
        rms_norm_eps=original["layernorm_epsilon"],
        attention_bias=original.get("add_qkv_bias", False),
        rope_parameters=rope | {"partial_rotary_factor": 0.5},
        pad_token_id=tokenizer.unk_token_id,
        eos_token_id=tokenizer.convert_tokens_to_ids(ends),
        architectures=["GlmForCausalLM"],
    )

    def tensors(name: str, tensor: Tensor) -> Named:
        name = renamed(name, _NAMES)
        if "query_key_value" in name:
            return split_attention(name, "query_key_value", tensor.split([heads * size, *[key_heads * size] * 2]))
        return [] if name.endswith("inv_freq") else [(name, tensor)]

    return Conversion(config, tokenizer, tensors)
