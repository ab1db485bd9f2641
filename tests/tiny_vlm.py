"""Tiny random vision-language models, each with its family's own processor, and rows with images."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny import make_tokenizer

TEXT = {
    "vocab_size": 80,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.3}
LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2}
AREA = {"size": {"shortest_edge": 64, "longest_edge": 600}, "patch_size": 4}


def _rope(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}}


def _idefics3():
    config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER | LAYER | {"image_size": 16}}
    cutter = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    markers = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    markers += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return config | {"scale_factor": 2, "pad_token_id": 0}, cutter, markers, "<image>", {"image_seq_len": 4}


def _ovis2():
    tower = TOWER | LAYER | {"image_size": 16, "hidden_stride": 2, "vocab_size": 12}
    config = {
        "text_config": TEXT | {"model_type": "qwen2"},
        "vision_config": tower,
        "hidden_size": 24,
        "vocab_size": 80,
    }
    cutter = transformers.Ovis2ImageProcessorPil(size={"height": 16, "width": 16}, crop_to_patches=True, max_patches=4)
    markers = [f"<IMG_{name}>" for name in ("ATOM", "START", "GRID", "COL", "ROW", "END")]
    return (
        config | {"visual_indicator_token_ids": list(range(65, 70))},
        cutter,
        markers,
        "<image>",
        {"image_seq_length": 4},
    )


def _ovis2_5():
    roles = ("image", "video", "image_start", "image_end", "video_start", "video_end")
    tower = TOWER | LAYER | {"image_size": 16, "vocab_size": 12}
    config = {"text_config": TEXT | {"model_type": "qwen3", "head_dim": 8}, "vision_config": tower}
    config |= {f"{role}_token_id": 64 + number for number, role in enumerate(roles)}
    markers = {f"{role}_token": f"<|{role}|>" for role in roles}
    return config, transformers.Ovis2_5ImageProcessorPil(**AREA), markers, "<|image|>", {}


def _qwen2_5_vl():
    tower = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 24, "window_size": 16, "fullatt_block_indexes": []}
    config = {"text_config": TEXT | _rope([2, 2, 2]), "vision_config": tower}
    config |= {"video_token_id": 65, "vision_start_token_id": 66, "vision_end_token_id": 67}
    markers = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    return (
        config,
        transformers.Qwen2VLImageProcessorPil(**AREA),
        markers,
        "<|vision_start|><|image_pad|><|vision_end|>",
        {},
    )


def _glm4v():
    tower = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 24, "image_size": 16}
    config = {"text_config": TEXT | _rope([1, 1, 1], partial_rotary_factor=0.5), "vision_config": tower}
    roles = ("video", "image_start", "image_end", "video_start", "video_end")
    config |= {f"{role}_token_id": 65 + number for number, role in enumerate(roles)}
    markers = [
        "<|image|>",
        "<|video|>",
        *(f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")),
    ]
    return (
        config,
        transformers.Glm4vImageProcessorPil(**AREA),
        markers,
        "<|begin_of_image|><|image|><|end_of_image|>",
        {},
    )


VISION_FAMILIES = {make.__name__[1:]: make for make in (_idefics3, _ovis2, _ovis2_5, _qwen2_5_vl, _glm4v)}


def skip_unless_available(family):
    """transformers 5.17 lacks Ovis2.5, and two of its PIL processors ask for torchvision."""
    pytest.importorskip(f"transformers.models.{family}")
    try:
        VISION_FAMILIES[family]()
    except ImportError as error:
        if "torchvision" not in str(error).lower():
            raise
        pytest.skip(str(error).strip().partition(".")[0])


def save_vlm(folder, family, edit=None):
    skip_unless_available(family)
    config, cutter, markers, tag, options = VISION_FAMILIES[family]()
    tokenizer = make_tokenizer(
        "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}{% if part.type == 'image' %}"
        + tag
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    tokenizer.add_tokens(list(markers.values() if isinstance(markers, dict) else markers), special_tokens=True)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=False, **config | {"image_token_id": 64})
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        model.lm_head.weight.normal_(0, 0.2)
        if edit:
            edit(model)
    for part in (model, tokenizer, cutter):
        part.save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(options))
    if isinstance(markers, dict):
        settings = Path(folder, "tokenizer_config.json")
        settings.write_text(json.dumps(json.loads(settings.read_text()) | markers))
    return str(folder)


def noise(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def as_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def rows_with_images(algorithm="grpo"):
    """One image, none, and two of different shapes."""
    rows = [
        {"prompt": "<image>cd", "images": [as_bytes(noise(0))]},
        {"prompt": "efg"},
        {"prompt": "h<image>ij<image>k", "images": [as_bytes(noise(1, 16, 32)), as_bytes(noise(2, 16, 16))]},
    ]
    pair = {"chosen": "xx", "rejected": "yyy"}
    return [row | {"sft": {"completion": "xyz"}, "dpo": pair, "reward": pair}.get(algorithm, {}) for row in rows]


def load_plain_vlm(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def plain_vlm_logprobs(model, processor, groups, temperature=1.0, banned=()):
    """Each sequence alone through transformers, with the prompt made by its processor from the row itself."""
    found = []
    for group in groups:
        pieces = group.example.prompt.split("<image>")
        parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})][1:]
        chat = [{"role": "user", "content": parts}]
        text = processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        images = [Image.open(io.BytesIO(each)) for each in group.example.images] or None
        inputs = dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))
        assert inputs["input_ids"][0].tolist() == group.prompt.tolist()
        for each in group.trajectories:
            tail = torch.tensor(each.tokens)[None].long()
            more = {"input_ids": tail, "attention_mask": torch.ones_like(tail), "mm_token_type_ids": 0 * tail}
            longer = {name: torch.cat([inputs[name], value], 1) for name, value in more.items() if name in inputs}
            logits = model(**inputs | longer).logits[0, len(group.prompt) - 1 : -1] / temperature
            logprobs = logits.index_fill(1, torch.as_tensor(banned).long(), -torch.inf).log_softmax(1)
            found.append(logprobs.gather(1, tail.T)[:, 0][each.loss_mask])
    return found
