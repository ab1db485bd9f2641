"""ChatGLM2 and ChatGLM3: transformers' GLM under other names, with q, k and v in one matrix."""

from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot.models.convert.base import Conversion, NamedTensors, Unmappable, renamed, split_attention
from surefoot.models.convert.tokenizer import tokenizer_from

_RENAMES = {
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
_CHATGLM2_TEMPLATE = (
    "[gMASK]<sop>{% set count = namespace(rounds=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set count.rounds = count.rounds + 1 %}{{ '[Round ' ~ count.rounds ~ ']\n\n问：' ~ m.content ~ '\n\n答：' }}"
    "{% else %}{{ m.content ~ '\n\n' }}{% endif %}{% endfor %}"
)
_CHATGLM3_TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}{{ '<|' ~ m.role ~ '|>\n ' ~ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _check_supported(original: dict[str, Any]) -> None:
    if "padded_vocab_size" not in original:
        raise Unmappable("the first ChatGLM has two-dimensional positions and a prompt that attends both ways")
    if original["padded_vocab_size"] > 150_000:
        raise Unmappable("this is a GLM-4, whose makers publish native weights under the same name with -hf")
    for name, wanted in _REQUIRED.items():
        if bool(original.get(name, wanted)) != wanted:
            raise Unmappable(f"transformers' GLM has no form with {name}={original[name]}")


def _is_chatglm3(original: dict[str, Any], source: Path) -> bool:
    if "chatglm3" in original.get("_name_or_path", "").lower():
        return True
    for file in (source / "tokenizer_config.json", source / "tokenization_chatglm.py"):
        if file.exists():
            content = file.read_bytes()
            if b"<|user|>" in content or b"chat_template" in content:
                return True
    return False


def _rope_parameters(original: dict[str, Any], is_chatglm3: bool) -> dict[str, Any]:
    """Returns the RoPE parameters. For long contexts, ChatGLM3 raises the base and ChatGLM2 divides the positions."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 10_000.0}
    ratio = float(original.get("rope_ratio", 1))
    if ratio != 1:
        if is_chatglm3:
            rope["rope_theta"] = 10_000 * ratio
        else:
            rope.update(rope_type="linear", factor=ratio)
    rope["partial_rotary_factor"] = 0.5
    return rope


def convert(original: dict[str, Any], source: Path) -> Conversion:
    from transformers import GlmConfig

    _check_supported(original)
    is_chatglm3 = _is_chatglm3(original, source)
    if is_chatglm3:
        specials = _MARKERS + _ROLES
        template = _CHATGLM3_TEMPLATE
        turn_end_tokens = ["<|user|>", "<|observation|>"]
    else:
        specials = _MARKERS
        template = _CHATGLM2_TEMPLATE
        turn_end_tokens = []
    tokenizer = tokenizer_from(source / "tokenizer.model", specials, ["[gMASK]", "<sop>"], chat_template=template)
    rope = _rope_parameters(original, is_chatglm3)
    num_heads = original["num_attention_heads"]
    num_kv_heads = original["multi_query_group_num"]
    head_dim = original["kv_channels"]
    config = GlmConfig(
        vocab_size=original["padded_vocab_size"],
        hidden_size=original["hidden_size"],
        intermediate_size=original["ffn_hidden_size"],
        num_hidden_layers=original["num_layers"],
        num_attention_heads=num_heads,
        num_key_value_heads=num_kv_heads,
        head_dim=head_dim,
        max_position_embeddings=original["seq_length"],
        rms_norm_eps=original["layernorm_epsilon"],
        attention_bias=original.get("add_qkv_bias", False),
        rope_parameters=rope,
        pad_token_id=tokenizer.unk_token_id,
        eos_token_id=tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *turn_end_tokens]),
        architectures=["GlmForCausalLM"],
    )

    def tensors(name: str, tensor: Tensor) -> NamedTensors:
        name = renamed(name, _RENAMES)
        if "query_key_value" in name:
            kv_rows = num_kv_heads * head_dim
            return split_attention(name, "query_key_value", tensor.split([num_heads * head_dim, kv_rows, kv_rows]))
        if name.endswith("inv_freq"):
            return []
        return [(name, tensor)]

    return Conversion(config, tokenizer, tensors)
