"""The original Ovis2 and Ovis2.5 checkpoints. Their image markers have no tokens, so some are added."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.models.convert.base import Conversion, Named, Unmappable, renamed, split_attention

_TOWER = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size"
_OVIS2_NAMES = {
    r"^llm\.model": "model.language_model",
    r"^llm\.": "",
    r"^vte": "model.visual_embeddings_table",
    r"^visual_tokenizer\.head\.0": "model.vision_tower.head_linear",
    r"^visual_tokenizer\.head\.1": "model.vision_tower.head_norm",
    r"^visual_tokenizer\.backbone": "model.vision_tower.transformer",
    r"preprocessor\.patchifier\.proj": "embeddings.patch_embedding",
    r"preprocessor\.patchifier\.norm": "embeddings.rms_norm",
    r"preprocessor\.pos_embed": "embeddings.position_embedding.weight",
    r"trunk\.post_trunk_norm": "rms_norm",
    r"trunk\.blocks": "encoder.layers",
    r"\.norm_(\d)": r".rms_norm\1",
    r"\.attn\.proj": ".attention.out_proj",
    r"\.attn\.": ".attention.",
    r"mlp\.fc1": "ffn.gate_proj",
    r"mlp\.fc2": "ffn.down_proj",
    r"mlp\.fc3": "ffn.up_proj",
}
_TURNS = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SYSTEM = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}"
    "{% endif %}"
)


def _text_parts(original: dict[str, Any], source: Path, markers: list[str], **named: str) -> tuple[Any, Any, list[int]]:
    from transformers import AutoConfig, AutoTokenizer

    text = AutoConfig.for_model(**{key: value for key, value in original["llm_config"].items() if key != "auto_map"})
    tokenizer = AutoTokenizer.from_pretrained(source, config=text, trust_remote_code=False, **named)
    tokenizer.add_tokens(markers, special_tokens=True)
    if len(tokenizer) > text.vocab_size:
        raise Unmappable("its embedding has no spare rows for the image markers")
    return text, tokenizer, tokenizer.convert_tokens_to_ids(markers)


def ovis2(original: dict[str, Any], source: Path) -> Conversion:
    from transformers import Ovis2Config, Ovis2ImageProcessorPil

    visual = original["visual_tokenizer_config"]
    if not visual["model_type"].startswith("aimv2") or visual.get("tokenize_function", "softmax") != "softmax":
        raise Unmappable(f"transformers' Ovis2 has an AIMv2 tower, and this one's is {visual['model_type']}")
    tower, stride = visual["backbone_config"], visual["hidden_stride"]
    markers = [f"<IMG_{name}>" for name in ("ATOM", "START", "GRID", "COL", "ROW", "END")]
    text, tokenizer, (atom, *indicators) = _text_parts(original, source, markers)
    tokenizer.chat_template = _SYSTEM + _TURNS
    config = Ovis2Config(
        text_config=text,
        vision_config={name: tower[name] for name in [*_TOWER.split(), "rms_norm_eps", "qkv_bias"]}
        | {"mlp_bias": tower.get("use_bias", False), "vocab_size": visual["vocab_size"], "hidden_stride": stride},
        image_token_id=atom,
        visual_indicator_token_ids=indicators,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        tie_word_embeddings=text.tie_word_embeddings,
        architectures=["Ovis2ForConditionalGeneration"],
    )

    def tensors(name: str, tensor: Tensor) -> Named:
        new = renamed(name, _OVIS2_NAMES)
        if ".qkv." in name:
            return split_attention(new, "qkv", tensor.chunk(3))
        return [
            (new, tensor[0] if "pos_embed" in name else torch.ones_like(tensor) if "post_trunk" in name else tensor)
        ]

    side = tower["image_size"]
    cutter = Ovis2ImageProcessorPil(size={"height": side, "width": side}, crop_to_patches=True, max_patches=9)
    files = {"processor_config.json": {"image_seq_length": (-(-side // tower["patch_size"] // stride)) ** 2}}
    caveat = (
        "transformers' Ovis2 scales each patch to unit size after the tower, which the original does not, and it cuts "
        "images into tiles its own way. Text is exact; image features are close to the original's, not equal."
    )
    return Conversion(config, tokenizer, tensors, [cutter], files, caveat)


def ovis2_5(original: dict[str, Any], source: Path) -> Conversion:
    """transformers renames these weights itself, but reads neither the config nor the processor."""
    from transformers import Ovis2_5Config, Ovis2_5ImageProcessorPil

    tower = original["vit_config"]
    if tower.get("num_patches", -1) > 0 or not (
        tower.get("use_rope", True) and tower.get("preserve_original_pe", True)
    ):
        raise Unmappable("its tower places patches in another way than the published Ovis2.5 models")
    if tower.get("fullatt_block_indexes"):
        raise Unmappable("its tower attends by windows, which no published Ovis2.5 model does")
    roles = ("image", "video", "image_start", "image_end", "video_start", "video_end")
    named = {f"{role}_token": f"<|{role}|>" if "_" in role else f"<|{role}_pad|>" for role in roles}
    text, tokenizer, ids = _text_parts(original, source, list(named.values()), **named)
    tokenizer.chat_template = (tokenizer.chat_template or _TURNS).replace("<image>", named["image_token"])
    same = [*_TOWER.split(), "hidden_act", "layer_norm_eps", "temporal_patch_size"]
    # No layer attends by windows. With more than one, transformers 5.27 would leave the patches in their order.
    sizes = {
        "window_size": 2**15,
        "spatial_merge_size": tower["hidden_stride"],
        "vocab_size": original["visual_vocab_size"],
    }
    config = Ovis2_5Config(
        text_config=text,
        vision_config={name: tower[name] for name in same if name in tower} | sizes,
        **{f"{name}_id": number for name, number in zip(named, ids, strict=True)},
        tie_word_embeddings=text.tie_word_embeddings,
        architectures=["Ovis2_5ForConditionalGeneration"],
    )
    cutter = Ovis2_5ImageProcessorPil(patch_size=tower["patch_size"], merge_size=tower["hidden_stride"])
    return Conversion(config, tokenizer, lambda name, tensor: [(name, tensor)], [cutter])
