"""Baichuan-7B and Baichuan2-7B: Llama with q, k and v in one matrix. Baichuan2 normalises the rows of its head."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from surefoot.models.base_files import GENERATION_CONFIG, read_json
from surefoot.models.convert.base import Conversion, NamedTensors, Unmappable, split_attention
from surefoot.models.convert.tokenizer import tokenizer_from

_COPIED_FIELDS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act rms_norm_eps "
    "max_position_embeddings bos_token_id eos_token_id pad_token_id"
)


def convert(original: dict[str, Any], source: Path) -> Conversion:
    from transformers import LlamaConfig

    if "max_position_embeddings" not in original or original["hidden_size"] == 5120:
        raise Unmappable("the 13B Baichuan models use ALiBi where Llama has rotary positions")
    if original.get("quantization_config"):
        raise Unmappable("its weights are quantised; use the full checkpoint, with lora.base_bits=4 if need be")
    # The first generation spells its class BaiChuanForCausalLM.
    is_baichuan2 = original["vocab_size"] == 125_696 or "BaichuanForCausalLM" in original.get("architectures", ())
    sizes = {name: original[name] for name in _COPIED_FIELDS.split() if name in original}

    def tensors(name: str, tensor: Tensor) -> NamedTensors:
        if "W_pack" in name:
            return split_attention(name, "W_pack", tensor.chunk(3))
        if name == "lm_head.weight" and is_baichuan2:
            return [(name, normalize(tensor.float()).to(tensor.dtype))]
        if name.endswith("inv_freq"):
            return []
        return [(name, tensor)]

    config = LlamaConfig(**sizes, tie_word_embeddings=False, architectures=["LlamaForCausalLM"])
    return Conversion(config, _tokenizer(source), tensors)


def _tokenizer(source: Path) -> Any:
    settings = read_json(source / "tokenizer_config.json")
    generation = read_json(source / GENERATION_CONFIG)
    prefix = []
    if settings.get("add_bos_token"):
        prefix.append("<s>")
    tokenizer = tokenizer_from(source / "tokenizer.model", prefix=prefix)
    if "user_token_id" in generation:  # A chat model, which opens each turn with a reserved token.
        user, assistant = tokenizer.convert_ids_to_tokens(
            [generation["user_token_id"], generation["assistant_token_id"]]
        )
        tokenizer.add_tokens([user, assistant], special_tokens=True)
        tokenizer.chat_template = (
            f"{{% for m in messages %}}{{% if m.role == 'user' %}}{user}{{{{ m.content }}}}{assistant}"
            "{% else %}{{ m.content }}{% endif %}{% endfor %}"
        )
    return tokenizer
