"""The original Ovis2 and Ovis2.5 checkpoints. Their image markers have no tokens, so some are added."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.models.convert.base import Conversion, NamedTensors, Unmappable, renamed, split_attention

_TOWER_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size"
_OVIS2_RENAMES = {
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
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_DEFAULT_SYSTEM_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}"
    "{% endif %}"
)


class _TextParts(NamedTuple):
    config: Any
    tokenizer: Any
    marker_ids: list[int]


def _text_parts(original: dict[str, Any], source: Path, markers: list[str], **named_tokens: str) -> _TextParts:
    """Returns the config of an Ovis checkpoint's language model, and its tokenizer with the image `markers` added."""
    from transformers import AutoConfig, AutoTokenizer

    fields = dict(original["llm_config"])
    fields.pop("auto_map", None)
    config = AutoConfig.for_model(**fields)
    tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False, **named_tokens)
    tokenizer.add_tokens(markers, special_tokens=True)
    if len(tokenizer) > config.vocab_size:
        raise Unmappable("its embedding has no spare rows for the image markers")
    return _TextParts(config, tokenizer, tokenizer.convert_tokens_to_ids(markers))


def _ovis2_tensors(name: str, tensor: Tensor) -> NamedTensors:
    new_name = renamed(name, _OVIS2_RENAMES)
    if ".qkv." in name:
        return split_attention(new_name, "qkv", tensor.chunk(3))
    if "pos_embed" in name:
        return [(new_name, tensor[0])]
    if "post_trunk" in name:
        return [(new_name, torch.ones_like(tensor))]
    return [(new_name, tensor)]


def ovis2(original: dict[str, Any], source: Path) -> Conversion:
    from transformers import Ovis2Config, Ovis2ImageProcessorPil

    visual = original["visual_tokenizer_config"]
    if not visual["model_type"].startswith("aimv2") or visual.get("tokenize_function", "softmax") != "softmax":
        raise Unmappable(f"transformers' Ovis2 has an AIMv2 tower, and this one's is {visual['model_type']}")
    tower = visual["backbone_config"]
    stride = visual["hidden_stride"]
    markers = ["<IMG_ATOM>", "<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
    text, tokenizer, marker_ids = _text_parts(original, source, markers)
    tokenizer.chat_template = _DEFAULT_SYSTEM_TEMPLATE + _CHAT_TEMPLATE
    vision_config = {name: tower[name] for name in [*_TOWER_FIELDS.split(), "rms_norm_eps", "qkv_bias"]}
    vision_config["mlp_bias"] = tower.get("use_bias", False)
    vision_config["vocab_size"] = visual["vocab_size"]
    vision_config["hidden_stride"] = stride
    config = Ovis2Config(
        text_config=text,
        vision_config=vision_config,
        image_token_id=marker_ids[0],
        visual_indicator_token_ids=marker_ids[1:],
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        tie_word_embeddings=text.tie_word_embeddings,
        architectures=["Ovis2ForConditionalGeneration"],
        has_original_tower=True,  # It stays in the config of every model that is trained from this one.
    )

    side = tower["image_size"]
    image_processor = Ovis2ImageProcessorPil(size={"height": side, "width": side}, crop_to_patches=True, max_patches=9)
    tokens_per_side = -(-side // tower["patch_size"] // stride)  # Rounded up.
    files = {"processor_config.json": {"image_seq_length": tokens_per_side**2}}
    return Conversion(config, tokenizer, _ovis2_tensors, [image_processor], files, version=2)


def ovis2_5(original: dict[str, Any], source: Path) -> Conversion:
    """Converts an Ovis2.5 checkpoint's config and processor. transformers renames its weights itself."""
    from transformers import Ovis2_5Config, Ovis2_5ImageProcessorPil

    tower = original["vit_config"]
    has_usual_positions = tower.get("use_rope", True) and tower.get("preserve_original_pe", True)
    if tower.get("num_patches", -1) > 0 or not has_usual_positions:
        raise Unmappable("its tower places patches in another way than the published Ovis2.5 models")
    if tower.get("fullatt_block_indexes"):
        raise Unmappable("its tower attends by windows, which no published Ovis2.5 model does")
    named_tokens = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "image_start_token": "<|image_start|>",
        "image_end_token": "<|image_end|>",
        "video_start_token": "<|video_start|>",
        "video_end_token": "<|video_end|>",
    }
    text, tokenizer, marker_ids = _text_parts(original, source, list(named_tokens.values()), **named_tokens)
    template = tokenizer.chat_template or _CHAT_TEMPLATE
    tokenizer.chat_template = template.replace("<image>", named_tokens["image_token"])
    copied_fields = [*_TOWER_FIELDS.split(), "hidden_act", "layer_norm_eps", "temporal_patch_size"]
    vision_config = {name: tower[name] for name in copied_fields if name in tower}
    # No layer attends by windows. With more than one, transformers 5.27 would leave the patches in their order.
    vision_config["window_size"] = 2**15
    vision_config["spatial_merge_size"] = tower["hidden_stride"]
    vision_config["vocab_size"] = original["visual_vocab_size"]
    token_ids = {f"{name}_id": token_id for name, token_id in zip(named_tokens, marker_ids, strict=True)}
    config = Ovis2_5Config(
        text_config=text,
        vision_config=vision_config,
        **token_ids,
        tie_word_embeddings=text.tie_word_embeddings,
        architectures=["Ovis2_5ForConditionalGeneration"],
    )
    image_processor = Ovis2_5ImageProcessorPil(patch_size=tower["patch_size"], merge_size=tower["hidden_stride"])
    return Conversion(config, tokenizer, lambda name, tensor: [(name, tensor)], [image_processor])
